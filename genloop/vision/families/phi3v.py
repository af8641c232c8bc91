"""Phi-3-vision and Phi-3.5-vision: an overview, then the image on a grid of tiles. Image k's tokens have the id -k."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from genloop.errors import InputError, ModelError
from genloop.vision.encoder import PIXELS, SIZES
from genloop.vision.families.base import Encode, Family, Ids, PlacedImage, TiledImage, count_mismatch, pop_pixels
from genloop.vision.images import as_array
from genloop.vision.messages import ImageOptions

SIDE = 336  # of a tile, in pixels
_FEATURE_SIDE = 12  # a tile's features are a square grid of this side
_TILES_OF_2024_EXPORTS = 17
_MAX_CROPS = 64


class Phi3Vision(Family):
    token = "<|image|>"
    after_image = "\n"

    def _find_token(self) -> int:
        """Features replace the token's embedding, so any id will do. A control token stays out of decoded text."""
        if SIZES not in self.encoder.stage.inputs:
            raise ModelError(
                f"The vision stage takes no {SIZES}, so it does not join an image's tiles. "
                "Use an export made for onnxruntime-genai, such as Microsoft's own."
            )
        token = self.tokenizer.backend.token_to_id(self.token)
        return min(self.tokenizer.control, default=0) if token is None else int(token)

    def preprocess(self, image: Image.Image, options: ImageOptions) -> TiledImage:
        if options.max_tiles == 1:
            raise InputError("max_tiles must be at least 2 for this model, which sees an overview beside its tiles.")
        # Crops are the tiles of the grid, without the overview.
        wanted_crops = options.max_tiles - 1 if options.max_tiles else self.settings.count("num_crops", 16)
        max_crops = self.encoder.fixed_tiles - 1 if self.encoder.fixed_tiles else _MAX_CROPS
        crops = min(wanted_crops, max_crops)
        whole = self.normalized([_fitted_to_grid(image, crops, options.resolution)])[0]  # [3, height, width]
        rows = whole.shape[1] // SIDE
        columns = whole.shape[2] // SIDE
        padded_crops = rows * columns if options.resolution else crops
        pixels = np.zeros((1 + padded_crops, 3, SIDE, SIDE), np.float32)
        pixels[0] = _bicubic_to_tile(_bicubic_to_tile(whole, 2), 1)
        tiles = whole.reshape(3, rows, SIDE, columns, SIDE).transpose(1, 3, 0, 2, 4)  # [rows, columns, 3, SIDE, SIDE]
        pixels[1 : 1 + rows * columns] = tiles.reshape(-1, 3, SIDE, SIDE)
        return TiledImage(pixels, (rows, columns))

    def image_tokens(self, image: TiledImage) -> int:
        return _token_count(*image.grid)

    def input_ids(self, texts: list[str], images: list[TiledImage], encode: Encode, continuation: bool) -> Ids:
        """As in the published processor, the text after an image starts anew, with BOS."""
        ids = encode(texts[0], continuation)
        for number, (image, text) in enumerate(zip(images, texts[1:], strict=True), 1):
            ids += [-number] * self.image_tokens(image) + encode(text, False)
        return np.array(ids, np.int64)

    def tensors(self, images: list[TiledImage], ids: Ids) -> dict[str, NDArray[Any]]:
        pixels = np.zeros((len(images), max(len(image.pixels) for image in images), 3, SIDE, SIDE), np.float32)
        for image, padded in zip(images, pixels, strict=True):
            padded[: len(image.pixels)] = image.pixels
        return {PIXELS: pixels, SIZES: np.array([image.grid for image in images], np.int64) * SIDE}

    def extract_images(self, inputs: dict[str, Any], ids: NDArray[Any]) -> list[PlacedImage]:
        pixels = pop_pixels(inputs)
        sizes = _pop_sizes(inputs, pixels)
        counts = [_token_count(*grid) for grid in (sizes // SIDE).tolist()]
        is_image_token = ids < 0
        if is_image_token.sum() != sum(counts):
            raise count_mismatch(
                int(is_image_token.sum()), sum(counts), f"negative ids stand for the {len(counts)} image(s)"
            )
        images = []
        for number, (tiles, size, count) in enumerate(zip(pixels, sizes, counts, strict=True), 1):
            positions = np.flatnonzero(ids == -number)
            if len(positions) != count:
                raise count_mismatch(len(positions), count, f"that is for image {number}, whose id is -{number}")
            unpadded = tiles[: 1 + math.prod(size // SIDE)]
            feeds = {PIXELS: self._repadded(unpadded), SIZES: size[None]}
            images.append(PlacedImage(feeds, positions))
        ids[is_image_token] = self.token_id
        return sorted(images, key=lambda image: image.positions[0])

    def _repadded(self, tiles: NDArray[np.float32]) -> NDArray[np.float32]:
        """A padding tile costs as much time as a real one, so only graphs that may need a fixed count get any."""
        wanted = self.encoder.fixed_tiles
        if not wanted and self.encoder.output == "visual_features":  # the output's name in exports from 2024
            wanted = _TILES_OF_2024_EXPORTS
        if wanted <= len(tiles):
            return tiles
        return np.pad(tiles, [(0, wanted - len(tiles)), (0, 0), (0, 0), (0, 0)])


def _fitted_to_grid(image: Image.Image, crops: int, resolution: int | None) -> Image.Image:
    """The image scaled to the largest grid of at most `crops` tiles, and padded with white on its shorter side."""
    is_portrait = image.width < image.height
    if is_portrait:
        image = image.transpose(Image.Transpose.TRANSPOSE)
    ratio = image.width / image.height
    max_columns = min(math.ceil(resolution / SIDE), crops) if resolution else crops
    columns = max(count for count in range(1, max_columns + 1) if count * math.ceil(count / ratio) <= crops)
    width = columns * SIDE
    height = max(int(width / ratio), 1)
    page = Image.new("RGB", (width, math.ceil(height / SIDE) * SIDE), "white")
    page.paste(image.resize((width, height), Image.Resampling.BILINEAR), (0, (page.height - height) // 2))
    return page.transpose(Image.Transpose.TRANSPOSE) if is_portrait else page


def _token_count(rows: int, columns: int) -> int:
    """The grid and the overview, each with a line end after every row, and a separator between them."""
    grid = _FEATURE_SIDE * rows * (_FEATURE_SIDE * columns + 1)
    overview = _FEATURE_SIDE * (_FEATURE_SIDE + 1)
    return grid + 1 + overview


def _pop_sizes(inputs: dict[str, Any], pixels: NDArray[Any]) -> Ids:
    """`[images, 2]`: the checked height and width of each image's grid, in pixels."""
    value = inputs.pop(SIZES, None)
    inputs.pop("num_img_tokens", None)  # follows from the sizes
    if not len(pixels):
        return np.empty((0, 2), np.int64)
    if pixels.ndim != 5 or value is None:
        raise InputError(f"This model needs {PIXELS} [images, tiles, 3, {SIDE}, {SIDE}] and {SIZES} [images, 2].")
    sizes = as_array(SIZES, value)
    tiles = pixels.shape[1]
    if sizes.shape != (len(pixels), 2) or not all(
        min(height, width) > 0 and height % SIDE == width % SIDE == 0 and height * width < tiles * SIDE**2
        for height, width in sizes.tolist()
    ):
        raise InputError(
            f"{SIZES} is {sizes.tolist()}. It must give a height and a width for each of {len(pixels)} image(s), in "
            f"multiples of {SIDE} that make at most {tiles - 1} tiles."
        )
    return sizes.astype(np.int64)


def _bicubic_to_tile(pixels: NDArray[np.float32], axis: int) -> NDArray[np.float32]:
    """Shrinks an axis to one tile by cubic convolution with a = -0.75, with no smoothing first, as torch does."""
    length = pixels.shape[axis]
    centres = (np.arange(SIDE) + 0.5) * length / SIDE - 0.5
    taps = np.floor(centres).astype(np.int64) + np.arange(-1, 3)[:, None]  # [4, SIDE]
    gap = np.abs(taps - centres)
    weights = np.where(gap <= 1, (1.25 * gap - 2.25) * gap**2 + 1, -0.75 * (gap - 1) * (gap - 2) ** 2)
    near = np.moveaxis(pixels, axis, -1)[..., taps.clip(0, length - 1)]  # [..., 4, SIDE]
    sampled: NDArray[np.float32] = (near * weights.astype(np.float32)).sum(-2)
    return np.moveaxis(sampled, -1, axis)
