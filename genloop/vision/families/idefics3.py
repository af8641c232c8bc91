"""Idefics3 and SmolVLM: an image is stretched to a grid of square tiles, which an overview of it follows."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from genloop.errors import InputError
from genloop.vision.arrays import as_array
from genloop.vision.encoder import PIXEL_MASK, PIXELS
from genloop.vision.families.base import Family, Ids, Placed, Tiled, grid_of
from genloop.vision.options import MAX_RESOLUTION, ImageOptions

_AROUND, _OVERVIEW = "<fake_token_around_image>", "<global-img>"
Size = tuple[int, int]  # width and height


class Idefics3(Family):
    mean = std = (0.5, 0.5, 0.5)

    def cut(self, image: Image.Image, options: ImageOptions) -> Tiled:
        settings = self.settings
        side = settings.count("max_image_size.longest_edge", self.encoder.tile_side or 364)
        resampling = settings.resampling(Image.Resampling.LANCZOS)
        usual = settings.count("size.longest_edge", 4 * side) if settings.get("do_resize", True) else 0
        edge = options.resolution or usual
        size = _fitted(image.size, edge) if edge else _capped(image.size)
        most = options.max_tiles or (math.inf if settings.get("do_image_splitting", True) else 1)
        for shorter in range(max(_grid(size, side)) - 1, 0, -1):
            if 1 < most < math.prod(_grid(size, side)) + 1:
                size = _fitted(image.size, shorter * side)
        columns, rows = _grid(size, side) if most > 1 else (1, 1)
        image = image.resize(size, resampling).resize((columns * side, rows * side), resampling)
        if rows * columns == 1:
            return Tiled(self.normalized([image]))
        return Tiled(self.normalized([*grid_of(image, side), image.resize((side, side), resampling)]), (rows, columns))

    def stated_tile_tokens(self) -> int:
        return self.settings.count("image_seq_len")

    def spelled(self, image: Tiled) -> str:
        rows, columns = (range(1, count + 1) for count in image.grid)
        lines = ["".join(f"{_AROUND}<row_{row}_col_{column}>{self.token}" for column in columns) for row in rows]
        return ("\n".join(lines) + "\n\n" if lines else "") + f"{_AROUND}{_OVERVIEW}{self.token}{_AROUND}"

    def tensors(self, images: list[Tiled], ids: Ids) -> dict[str, NDArray[Any]]:
        pixels = np.concatenate([image.pixels for image in images])[None]
        return {PIXELS: pixels, PIXEL_MASK: np.ones(pixels[:, :, 0].shape, np.int64)}

    def take(self, inputs: dict[str, Any], ids: NDArray[Any]) -> list[Placed]:
        """A tile of zeros is padding. The tiles up to each overview are one image."""
        tiles = self.take_tiles(inputs)
        mask = _take_mask(inputs, tiles)
        real = np.flatnonzero([tile[0, 0, 0] != 0 or tile.any() for tile in tiles])
        runs, tag = self.runs(ids, len(real)), self.tokenizer.encode(_OVERVIEW, continuation=True)
        images, start = [], 0
        for end, run in enumerate(runs, 1):
            if end == len(runs) or ids[: run[0]][-len(tag) :].tolist() == tag:
                chosen: Any = slice(start, end) if len(real) == len(tiles) else real[start:end]
                feeds: dict[str, NDArray[Any]] = {PIXELS: tiles[chosen]}
                if mask is not None and not mask[chosen].all():
                    feeds[PIXEL_MASK] = mask[chosen] != 0
                images.append(Placed(feeds, runs[start:end].ravel()))
                start = end
        return images


def _take_mask(inputs: dict[str, Any], tiles: NDArray[Any]) -> NDArray[Any] | None:
    if (value := inputs.pop(PIXEL_MASK, None)) is None or not len(tiles):
        return None
    mask, wanted = as_array(PIXEL_MASK, value), tiles[:, 0].shape
    if mask.shape not in (wanted, (1, *wanted)):
        raise InputError(
            f"{PIXEL_MASK} is {list(mask.shape)}, but {PIXELS} needs {[1, *wanted]}. Edit both, or remove the mask."
        )
    return mask.reshape(wanted)


def _fitted(size: Size, edge: int) -> Size:
    """With `edge` as the longer side, and the shorter one rounded up to an even number."""
    shorter = _shorter_side(size, edge)
    return _capped(_oriented(size, edge, max(shorter + shorter % 2, 1)))


def _capped(size: Size) -> Size:
    if max(size) <= MAX_RESOLUTION:
        return size
    return _oriented(size, MAX_RESOLUTION, max(_shorter_side(size, MAX_RESOLUTION), 1))


def _grid(size: Size, side: int) -> Size:
    """Columns and rows."""
    longer = math.ceil(max(size) / side)
    return _oriented(size, longer, max(math.ceil(_shorter_side(size, longer * side) / side), 1))


def _shorter_side(size: Size, longer: int) -> int:
    """Through a float ratio, whose rounding can decide the number of tiles, so it has to be that of transformers."""
    ratio = size[0] / size[1]
    return int(longer / ratio if ratio >= 1 else longer * ratio)


def _oriented(size: Size, longer: int, shorter: int) -> Size:
    return (longer, shorter) if size[0] >= size[1] else (shorter, longer)
