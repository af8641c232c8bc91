"""Idefics: an image is one tile and one token. The decoder attends to its features where a mask says so."""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from genloop.executor.conditioning import IMAGE_MASK
from genloop.vision.encoder import PIXELS
from genloop.vision.families.base import Family, Ids, PlacedImage, TiledImage
from genloop.vision.messages import ImageOptions

_BOUNDARY_TOKEN = "<fake_token_around_image>"


class Idefics(Family):
    cross_attends = True

    def preprocess(self, image: Image.Image, options: ImageOptions) -> TiledImage:
        side = self.settings.count("image_size") or self.settings.count("size.height", self.encoder.tile_side or 224)
        self.refuse_resolution(options, side, side)
        resampling = self.settings.resampling(Image.Resampling.BICUBIC)
        return TiledImage(self.normalized([image.resize((side, side), resampling)]))

    def stated_tile_tokens(self) -> int:
        return 1

    def placeholder(self, image: TiledImage) -> str:
        return f"{_BOUNDARY_TOKEN}{self.token}{_BOUNDARY_TOKEN}"

    def with_placeholders(self, texts: list[str], images: list[TiledImage]) -> str:
        """Neighbouring images share the token between them."""
        return re.sub(f"({_BOUNDARY_TOKEN})+", _BOUNDARY_TOKEN, super().with_placeholders(texts, images))

    def tensors(self, images: list[TiledImage], ids: Ids) -> dict[str, NDArray[Any]]:
        """The mask lets each token attend to the latest image before it."""
        images_so_far = np.cumsum(ids == self.token_id)  # [tokens]
        mask = images_so_far[:, None] == np.arange(1, len(images) + 1)  # [tokens, images]
        pixels = np.stack([image.pixels for image in images], 1)  # [1, images, 3, height, width]
        return {PIXELS: pixels, IMAGE_MASK: mask[None].astype(np.int64)}

    def extract_images(self, inputs: dict[str, Any], ids: NDArray[Any]) -> list[PlacedImage]:
        """Drops the all-zero images with which transformers pads a prompt, even one that has no image."""
        tiles = self.pop_tiles(inputs)
        count = int((ids == self.token_id).sum())
        if len(tiles) > count and not tiles[count:].any():
            tiles = tiles[:count]
        return super().extract_images({PIXELS: tiles}, ids)
