"""LLaVA: one tile, which is the middle of the image, or all of it stretched or padded."""

import math

import numpy as np
from PIL import Image

from genloop.vision.families.base import Family, TiledImage
from genloop.vision.messages import ImageOptions

_MAX_INTERMEDIATE_PIXELS = 1 << 25  # resizing or padding a long strip would make a huge image before the crop


class Llava(Family):
    after_image = "\n"

    def preprocess(self, image: Image.Image, options: ImageOptions) -> TiledImage:
        settings = self.settings
        resampling = settings.resampling(Image.Resampling.BICUBIC)
        # The config resizes either to a fixed size, or to a length of the shorter side. A centre crop may follow.
        fixed_size = self._size_setting("size") if settings.get("size.height") else None
        shortest_name = "size" if isinstance(settings.get("size"), int) else "size.shortest_edge"
        shortest = settings.count(shortest_name, self.encoder.tile_side or 224)
        crop_size = self._size_setting("crop_size") if settings.get("do_center_crop", not fixed_size) else None
        width, height = crop_size or fixed_size or (shortest, shortest)
        self.refuse_resolution(options, width, height)
        if settings.get("do_pad") and settings.text("image_processor_type", "Llava").startswith("Llava"):
            image = self._padded_to_square(image)
        size = image.size
        if settings.get("do_resize", True):
            size = fixed_size or (int(shortest * size[0] / min(size)), int(shortest * size[1] / min(size)))
        left, top = (size[0] - width) // 2, (size[1] - height) // 2
        box = (left, top, left + width, top + height)
        if size[0] * size[1] > _MAX_INTERMEDIATE_PIXELS and min(left, top) >= 0:
            # Resize only the part of the image that the crop would keep.
            scale_x = image.width / size[0]
            scale_y = image.height / size[1]
            right = min(box[2] * scale_x, image.width)
            bottom = min(box[3] * scale_y, image.height)
            middle = (left * scale_x, top * scale_y, right, bottom)
            return TiledImage(self.normalized([image.resize((width, height), resampling, middle)]))
        return TiledImage(self.normalized([image.resize(size, resampling).crop(box)]))

    def _size_setting(self, name: str) -> tuple[int, int] | None:
        """Width and height. Older configs give one number."""
        names = (name, name) if isinstance(self.settings.get(name), int) else (f"{name}.width", f"{name}.height")
        width, height = map(self.settings.count, names)
        return (width, height) if width and height else None

    def _padded_to_square(self, image: Image.Image) -> Image.Image:
        """The image in the middle of a square of the mean colour."""
        if max(image.size) ** 2 > _MAX_INTERMEDIATE_PIXELS:
            image = image.reduce(math.ceil(max(image.size) / 4096))
        side = max(image.size)
        mean = np.broadcast_to(self.settings.get("image_mean", self.mean), 3)
        square = Image.new("RGB", (side, side), tuple(int(level * 255) for level in mean))
        square.paste(image, ((side - image.width) // 2, (side - image.height) // 2))
        return square

    def stated_tile_tokens(self) -> int:
        """The processor's own settings are often absent, so this goes by the model's."""
        settings = self.settings
        side = settings.count("vision_config.image_size")
        patch = settings.count("vision_config.patch_size")
        if not side or not patch:
            return 0
        has_class_token = settings.text("vision_config.model_type", "clip").startswith("clip")
        drops_first = settings.text("vision_feature_select_strategy", "default") == "default"
        return int((side // patch) ** 2 + has_class_token - drops_first)
