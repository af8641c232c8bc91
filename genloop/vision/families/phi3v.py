"""Phi-3-vision and Phi-3.5-vision: an overview, then the image on a grid of tiles. Image k's tokens have the id -k."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from genloop.errors import InputError, ModelError
from genloop.vision.arrays import as_array
from genloop.vision.encoder import PIXELS, SIZES
from genloop.vision.families.base import Encode, Family, Ids, Placed, Tiled, miscount, take_pixels
from genloop.vision.options import ImageOptions

SIDE = 336
_ROWS = 12  # of a tile's features, with as many in each row
_MOST_CROPS = 64


class Phi3Vision(Family):
    token = "<|image|>"
    after_image = "\n"

    def _find_token(self) -> int:
        """Features replace its embedding, so any id will do, and a control token stays out of decoded text."""
        if SIZES not in self.encoder.stage.inputs:
            raise ModelError(
                f"The vision stage takes no {SIZES}, so it does not join an image's tiles. "
                "Use an export made for onnxruntime-genai, such as Microsoft's own."
            )
        token = self.tokenizer.backend.token_to_id(self.token)
        return min(self.tokenizer.control, default=0) if token is None else int(token)

    def cut(self, image: Image.Image, options: ImageOptions) -> Tiled:
        if options.max_tiles == 1:
            raise InputError("max_tiles must be at least 2 for this model, which sees an overview beside its tiles.")
        room = (self.encoder.fixed_tiles or _MOST_CROPS + 1) - 1
        crops = min(options.max_tiles - 1 if options.max_tiles else self.settings.count("num_crops", 16), room)
        upright = image.width < image.height
        image = image.transpose(Image.Transpose.TRANSPOSE) if upright else image
        ratio = image.width / image.height
        widest = min(math.ceil(options.resolution / SIDE), crops) if options.resolution else crops
        columns = max(count for count in range(1, widest + 1) if count * math.ceil(count / ratio) <= crops)
        width, height = columns * SIDE, max(int(columns * SIDE / ratio), 1)
        page = Image.new("RGB", (width, math.ceil(height / SIDE) * SIDE), "white")
        page.paste(image.resize((width, height), Image.Resampling.BILINEAR), (0, (page.height - height) // 2))
        whole = self.normalized([page.transpose(Image.Transpose.TRANSPOSE) if upright else page])[0]
        rows, columns = whole.shape[1] // SIDE, whole.shape[2] // SIDE
        pixels = np.zeros((1 + (rows * columns if options.resolution else crops), 3, SIDE, SIDE), np.float32)
        pixels[0] = _sampled(_sampled(whole, 2), 1)
        tiles = whole.reshape(3, rows, SIDE, columns, SIDE).transpose(1, 3, 0, 2, 4)
        pixels[1 : 1 + rows * columns] = tiles.reshape(-1, 3, SIDE, SIDE)
        return Tiled(pixels, (rows, columns))

    def image_tokens(self, image: Tiled) -> int:
        return _count(*image.grid)

    def ids(self, texts: list[str], images: list[Tiled], encode: Encode, continuation: bool) -> Ids:
        """As in the published processor, the text after an image starts anew, with BOS."""
        ids = encode(texts[0], continuation)
        for number, (image, text) in enumerate(zip(images, texts[1:], strict=True), 1):
            ids += [-number] * self.image_tokens(image) + encode(text, False)
        return np.array(ids, np.int64)

    def tensors(self, images: list[Tiled], ids: Ids) -> dict[str, NDArray[Any]]:
        pixels = np.zeros((len(images), max(len(image.pixels) for image in images), 3, SIDE, SIDE), np.float32)
        for image, padded in zip(images, pixels, strict=True):
            padded[: len(image.pixels)] = image.pixels
        return {PIXELS: pixels, SIZES: np.array([image.grid for image in images], np.int64) * SIDE}

    def take(self, inputs: dict[str, Any], ids: NDArray[Any]) -> list[Placed]:
        pixels = take_pixels(inputs)
        sizes = _take_sizes(inputs, pixels)
        counts, marked = [_count(*grid) for grid in (sizes // SIDE).tolist()], ids < 0
        if marked.sum() != sum(counts):
            raise miscount(int(marked.sum()), sum(counts), f"negative ids stand for the {len(counts)} image(s)")
        images = []
        for number, (tiles, size, count) in enumerate(zip(pixels, sizes, counts, strict=True), 1):
            if len(positions := np.flatnonzero(ids == -number)) != count:
                raise miscount(len(positions), count, f"that is for image {number}, whose id is -{number}")
            feeds = {PIXELS: self._repadded(tiles[: 1 + math.prod(size // SIDE)]), SIZES: size[None]}
            images.append(Placed(feeds, positions))
        ids[marked] = self.token_id
        return sorted(images, key=lambda image: image.positions[0])

    def _repadded(self, tiles: NDArray[np.float32]) -> NDArray[np.float32]:
        """Padding costs as much as a tile, so only graphs that may need it get any: those from 2024 always had 17."""
        wanted = self.encoder.fixed_tiles or (17 if self.encoder.output == "visual_features" else 0)
        return np.pad(tiles, [(0, wanted - len(tiles)), (0, 0), (0, 0), (0, 0)]) if wanted > len(tiles) else tiles


def _count(rows: int, columns: int) -> int:
    """The grid and the overview, each with a line end after every row, and a separator between them."""
    return _ROWS * rows * (_ROWS * columns + 1) + 1 + _ROWS * (_ROWS + 1)


def _take_sizes(inputs: dict[str, Any], pixels: NDArray[Any]) -> Ids:
    value = inputs.pop(SIZES, None)
    inputs.pop("num_img_tokens", None)  # follows from the sizes
    if not len(pixels):
        return np.empty((0, 2), np.int64)
    if pixels.ndim != 5 or value is None:
        raise InputError(f"This model needs {PIXELS} [images, tiles, 3, {SIDE}, {SIDE}] and {SIZES} [images, 2].")
    sizes, tiles = as_array(SIZES, value), pixels.shape[1]
    if sizes.shape != (len(pixels), 2) or not all(
        min(height, width) > 0 and height % SIDE == width % SIDE == 0 and height * width < tiles * SIDE**2
        for height, width in sizes.tolist()
    ):
        raise InputError(
            f"{SIZES} is {sizes.tolist()}. It must give a height and a width for each of {len(pixels)} image(s), in "
            f"multiples of {SIDE} that make at most {tiles - 1} tiles."
        )
    return sizes.astype(np.int64)


def _sampled(pixels: NDArray[np.float32], axis: int) -> NDArray[np.float32]:
    """Shrinks an axis to one tile by cubic convolution with a = -0.75, with no smoothing first, as torch does."""
    length = pixels.shape[axis]
    centres = (np.arange(SIDE) + 0.5) * length / SIDE - 0.5
    taps = np.floor(centres).astype(np.int64) + np.arange(-1, 3)[:, None]  # [4, SIDE]
    gap = np.abs(taps - centres)
    weights = np.where(gap <= 1, (1.25 * gap - 2.25) * gap**2 + 1, -0.75 * (gap - 1) * (gap - 2) ** 2)
    near = np.moveaxis(pixels, axis, -1)[..., taps.clip(0, length - 1)]
    sampled: NDArray[np.float32] = (near * weights.astype(np.float32)).sum(-2)
    return np.moveaxis(sampled, -1, axis)
