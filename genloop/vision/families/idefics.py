"""Idefics: an image is one tile and one token. The decoder attends to its features where a mask says so."""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from genloop.executor.conditioning import IMAGE_MASK
from genloop.vision.encoder import PIXELS
from genloop.vision.families.base import Family, Ids, Placed, Tiled
from genloop.vision.options import ImageOptions

_AROUND = "<fake_token_around_image>"


class Idefics(Family):
    cross_attends = True

    def cut(self, image: Image.Image, options: ImageOptions) -> Tiled:
        side = self.settings.count("image_size") or self.settings.count("size.height", self.encoder.tile_side or 224)
        self.refuse_resolution(options, side, side)
        return Tiled(self.normalized([image.resize((side, side), self.settings.resampling(Image.Resampling.BICUBIC))]))

    def stated_tile_tokens(self) -> int:
        return 1

    def spelled(self, image: Tiled) -> str:
        return f"{_AROUND}{self.token}{_AROUND}"

    def joined(self, texts: list[str], images: list[Tiled]) -> str:
        """Neighbouring images share the token between them."""
        return re.sub(f"({_AROUND})+", _AROUND, super().joined(texts, images))

    def tensors(self, images: list[Tiled], ids: Ids) -> dict[str, NDArray[Any]]:
        """A token sees the latest image."""
        mask = np.cumsum(ids == self.token_id)[:, None] == np.arange(1, len(images) + 1)
        return {PIXELS: np.stack([image.pixels for image in images], 1), IMAGE_MASK: mask[None].astype(np.int64)}

    def take(self, inputs: dict[str, Any], ids: NDArray[Any]) -> list[Placed]:
        """transformers pads with images of zeros, also a prompt that has none."""
        tiles, count = self.take_tiles(inputs), int((ids == self.token_id).sum())
        if len(tiles) > count and not tiles[count:].any():
            tiles = tiles[:count]
        return super().take({PIXELS: tiles}, ids)
