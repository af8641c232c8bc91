"""Idefics3 and SmolVLM: an image is stretched to a grid of square tiles, and a one-tile overview follows them."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from genloop.errors import InputError
from genloop.vision.encoder import PIXEL_MASK, PIXELS
from genloop.vision.families.base import Family, Ids, PlacedImage, TiledImage, crop_tiles
from genloop.vision.images import as_array
from genloop.vision.messages import MAX_RESOLUTION, ImageOptions

_BOUNDARY_TOKEN = "<fake_token_around_image>"
_OVERVIEW_TOKEN = "<global-img>"
Size = tuple[int, int]  # width and height


class Idefics3(Family):
    mean = (0.5, 0.5, 0.5)
    std = (0.5, 0.5, 0.5)

    def preprocess(self, image: Image.Image, options: ImageOptions) -> TiledImage:
        settings = self.settings
        side = settings.count("max_image_size.longest_edge", self.encoder.tile_side or 364)
        resampling = settings.resampling(Image.Resampling.LANCZOS)
        default_edge = settings.count("size.longest_edge", 4 * side) if settings.get("do_resize", True) else 0
        edge = options.resolution or default_edge
        size = _fitted(image.size, edge) if edge else _capped(image.size)
        default_max_tiles = math.inf if settings.get("do_image_splitting", True) else 1
        max_tiles = options.max_tiles or default_max_tiles
        columns, rows = 1, 1
        if max_tiles > 1:
            # Take one tile after another off the longer side, until the grid and the overview fit in max_tiles.
            for longer_tiles in range(max(_grid(size, side)) - 1, 0, -1):
                if math.prod(_grid(size, side)) + 1 > max_tiles:
                    size = _fitted(image.size, longer_tiles * side)
            columns, rows = _grid(size, side)
        image = image.resize(size, resampling).resize((columns * side, rows * side), resampling)
        if rows * columns == 1:
            return TiledImage(self.normalized([image]))
        overview = image.resize((side, side), resampling)
        return TiledImage(self.normalized([*crop_tiles(image, side), overview]), (rows, columns))

    def stated_tile_tokens(self) -> int:
        return self.settings.count("image_seq_len")

    def placeholder(self, image: TiledImage) -> str:
        rows, columns = image.grid
        text = ""
        for row in range(1, rows + 1):
            for column in range(1, columns + 1):
                text += f"{_BOUNDARY_TOKEN}<row_{row}_col_{column}>{self.token}"
            text += "\n"
        if rows:
            text += "\n"
        return text + f"{_BOUNDARY_TOKEN}{_OVERVIEW_TOKEN}{self.token}{_BOUNDARY_TOKEN}"

    def tensors(self, images: list[TiledImage], ids: Ids) -> dict[str, NDArray[Any]]:
        pixels = np.concatenate([image.pixels for image in images])[None]  # [1, tiles, 3, height, width]
        return {PIXELS: pixels, PIXEL_MASK: np.ones(pixels[:, :, 0].shape, np.int64)}

    def extract_images(self, inputs: dict[str, Any], ids: NDArray[Any]) -> list[PlacedImage]:
        """A tile of zeros is padding. The tiles up to each overview are one image."""
        tiles = self.pop_tiles(inputs)
        mask = _pop_mask(inputs, tiles)
        real = np.flatnonzero([tile[0, 0, 0] != 0 or tile.any() for tile in tiles])  # one pixel mostly settles it
        runs = self.token_positions(ids, len(real))  # [real tiles, tokens]
        overview_ids = self.tokenizer.encode(_OVERVIEW_TOKEN, continuation=True)
        images = []
        start = 0
        for end, run in enumerate(runs, 1):
            ids_before = ids[: run[0]]
            is_overview = ids_before[-len(overview_ids) :].tolist() == overview_ids
            if is_overview or end == len(runs):
                # Without padding, a slice spares a copy of the tiles.
                chosen: Any = slice(start, end) if len(real) == len(tiles) else real[start:end]
                feeds: dict[str, NDArray[Any]] = {PIXELS: tiles[chosen]}
                if mask is not None and not mask[chosen].all():
                    feeds[PIXEL_MASK] = mask[chosen] != 0
                images.append(PlacedImage(feeds, runs[start:end].ravel()))
                start = end
        return images


def _pop_mask(inputs: dict[str, Any], tiles: NDArray[Any]) -> NDArray[Any] | None:
    """`[tiles, height, width]`, or None."""
    value = inputs.pop(PIXEL_MASK, None)
    if value is None or not len(tiles):
        return None
    mask = as_array(PIXEL_MASK, value)
    wanted = tiles[:, 0].shape
    if mask.shape not in (wanted, (1, *wanted)):
        raise InputError(
            f"{PIXEL_MASK} is {list(mask.shape)}, but {PIXELS} needs {[1, *wanted]}. Edit both, or remove the mask."
        )
    return mask.reshape(wanted)


def _fitted(size: Size, edge: int) -> Size:
    """The size scaled to `edge` as the longer side, and the shorter one rounded up to an even number."""
    shorter = _shorter_side(size, edge)
    return _capped(_oriented(size, edge, max(shorter + shorter % 2, 1)))


def _capped(size: Size) -> Size:
    if max(size) <= MAX_RESOLUTION:
        return size
    return _oriented(size, MAX_RESOLUTION, max(_shorter_side(size, MAX_RESOLUTION), 1))


def _grid(size: Size, side: int) -> Size:
    """The columns and rows of tiles that cover an image of this size."""
    longer = math.ceil(max(size) / side)
    return _oriented(size, longer, max(math.ceil(_shorter_side(size, longer * side) / side), 1))


def _shorter_side(size: Size, longer: int) -> int:
    """Rounds through a float ratio exactly as transformers does, since that can decide the number of tiles."""
    ratio = size[0] / size[1]
    return int(longer / ratio if ratio >= 1 else longer * ratio)


def _oriented(size: Size, longer: int, shorter: int) -> Size:
    return (longer, shorter) if size[0] >= size[1] else (shorter, longer)
