"""LLaVA: one tile, which is the middle of the image, or all of it stretched or padded."""

import numpy as np
from PIL import Image

from genloop.vision.families.base import Family, Tiled
from genloop.vision.options import ImageOptions

_MOST_PIXELS = 1 << 25  # of an image in between, which a long strip would make huge


class Llava(Family):
    after_image = "\n"

    def cut(self, image: Image.Image, options: ImageOptions) -> Tiled:
        settings, side = self.settings, self.encoder.tile_side or 224
        resampling = settings.resampling(Image.Resampling.BICUBIC)
        stretched = self._size("size") if settings.get("size.height") else None
        crops = settings.get("do_center_crop", not stretched)
        shortest = settings.count("size" if isinstance(settings.get("size"), int) else "size.shortest_edge", side)
        width, height = (crops and self._size("crop_size")) or stretched or (shortest, shortest)
        self.refuse_resolution(options, width, height)
        if settings.get("do_pad") and settings.text("image_processor_type", "Llava").startswith("Llava"):
            image = self._squared(image)
        size = image.size
        if settings.get("do_resize", True):
            size = stretched or (int(shortest * size[0] / min(size)), int(shortest * size[1] / min(size)))
        left, top = (size[0] - width) // 2, (size[1] - height) // 2
        box = (left, top, left + width, top + height)
        if size[0] * size[1] > _MOST_PIXELS and min(left, top) >= 0:
            x, y = image.width / size[0], image.height / size[1]
            middle = (box[0] * x, box[1] * y, min(box[2] * x, image.width), min(box[3] * y, image.height))
            return Tiled(self.normalized([image.resize((width, height), resampling, middle)]))
        return Tiled(self.normalized([image.resize(size, resampling).crop(box)]))

    def _size(self, name: str) -> tuple[int, int] | None:
        """Width and height. Older configs give one number."""
        names = (name, name) if isinstance(self.settings.get(name), int) else (f"{name}.width", f"{name}.height")
        width, height = map(self.settings.count, names)
        return (width, height) if width and height else None

    def _squared(self, image: Image.Image) -> Image.Image:
        """In the middle of a square of the mean colour."""
        if max(image.size) ** 2 > _MOST_PIXELS:
            image = image.reduce(-(-max(image.size) // 4096))
        side, mean = max(image.size), np.broadcast_to(self.settings.get("image_mean", self.mean), 3)
        square = Image.new("RGB", (side, side), tuple(int(level * 255) for level in mean))
        square.paste(image, ((side - image.width) // 2, (side - image.height) // 2))
        return square

    def stated_tile_tokens(self) -> int:
        """The processor's own settings are often absent, so this goes by the model's."""
        settings = self.settings
        side, patch = settings.count("vision_config.image_size"), settings.count("vision_config.patch_size")
        if not side or not patch:
            return 0
        has_class_token = settings.text("vision_config.model_type", "clip").startswith("clip")
        drops_first = settings.text("vision_feature_select_strategy", "default") == "default"
        return int((side // patch) ** 2 + has_class_token - drops_first)
