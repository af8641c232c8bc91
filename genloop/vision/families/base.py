"""The base of each family's image processor. By default an image is some tiles, and each a run of image tokens."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from genloop.errors import InputError, ModelError
from genloop.text.tokenizer import Tokenizer
from genloop.vision.encoder import PIXELS, Feeds, ImageEncoder
from genloop.vision.images import as_array
from genloop.vision.messages import ImageOptions
from genloop.vision.settings import CLIP_MEAN, CLIP_STD, ImageSettings

Ids = NDArray[np.int64]
Encode = Callable[[str, bool], list[int]]  # rendered text, and whether it continues other text


@dataclass(frozen=True)
class TiledImage:
    """An image that has been resized, cut into tiles and normalized."""

    pixels: NDArray[np.float32]  # [tiles, 3, height, width]
    grid: tuple[int, int] = (0, 0)  # the rows and columns that it was cut into


@dataclass(frozen=True)
class PlacedImage:
    """An image that was found in some inputs."""

    feeds: Feeds
    positions: Ids  # of its image tokens in the input ids


class Family(ABC):
    """Makes a model's inputs from images, as its processor in transformers does, and finds the images in inputs."""

    mean: tuple[float, ...] = CLIP_MEAN
    std: tuple[float, ...] = CLIP_STD
    token = "<image>"  # the usual spelling of the image token
    after_image = ""  # the text after an image, if the chat template does not place images itself
    cross_attends = False  # the decoder attends to the features, which then replace no embeddings

    def __init__(self, settings: ImageSettings, tokenizer: Tokenizer, encoder: ImageEncoder) -> None:
        self.settings = settings
        self.tokenizer = tokenizer
        self.encoder = encoder
        self._normalization_table = settings.normalization_table(self.mean, self.std)
        self.token_id = self._find_token()
        self.token = tokenizer.backend.id_to_token(self.token_id) or self.token

    def _find_token(self) -> int:
        token = self.settings.get("image_token_id", self.settings.get("image_token_index"))
        if type(token) is not int or not 0 <= token < self.tokenizer.backend.get_vocab_size():
            token = self.tokenizer.backend.token_to_id(self.token)
        if token not in self.tokenizer.backend.get_added_tokens_decoder():
            raise ModelError(
                f"The tokenizer has no image token {self.token}. Copy tokenizer.json from the original model."
            )
        return int(token)

    # From an image to inputs.

    @abstractmethod
    def preprocess(self, image: Image.Image, options: ImageOptions) -> TiledImage:
        """Resizes an RGB image, cuts it into tiles, and normalizes them."""

    def normalized(self, tiles: list[Image.Image]) -> NDArray[np.float32]:
        """`[tiles, 3, height, width]`, from RGB tiles of one size."""
        pixels = np.empty((len(tiles), 3, tiles[0].height, tiles[0].width), np.float32)
        for tile, planes in zip(tiles, pixels, strict=True):
            for band, levels, plane in zip(tile.split(), self._normalization_table, planes, strict=True):
                levels.take(np.asarray(band), out=plane, mode="clip")
        return pixels

    def refuse_resolution(self, options: ImageOptions, width: int, height: int) -> None:
        if options.resolution is not None:
            raise InputError(f"This model sees every image as one tile of {width} x {height}. Leave out resolution.")

    @functools.cached_property
    def tile_tokens(self) -> int:
        """How many image tokens one tile takes. If the configs do not say, the vision stage is run to find out."""
        if stated := self.stated_tile_tokens():
            return stated
        blank = self.preprocess(Image.new("RGB", (1, 1)), ImageOptions(max_tiles=1))
        return self.encoder.count_rows(blank.pixels)

    def stated_tile_tokens(self) -> int:
        """0 if the configs do not say."""
        return 0

    def image_tokens(self, image: TiledImage) -> int:
        return len(image.pixels) * self.tile_tokens

    def placeholder(self, image: TiledImage) -> str:
        """The text that stands for an image, with one image token for each tile."""
        return self.token

    def with_placeholders(self, texts: list[str], images: list[TiledImage]) -> str:
        return texts[0] + "".join(self.placeholder(image) + text for image, text in zip(images, texts[1:], strict=True))

    def input_ids(self, texts: list[str], images: list[TiledImage], encode: Encode, continuation: bool) -> Ids:
        """`texts` lie before, between and after the images."""
        ids = np.array(encode(self.with_placeholders(texts, images), continuation), np.int64)
        if not images:
            return ids
        repeats = np.where(ids == self.token_id, self.tile_tokens, 1)  # a placeholder has one image token per tile
        return np.repeat(ids, repeats)

    def tensors(self, images: list[TiledImage], ids: Ids) -> dict[str, NDArray[Any]]:
        """The inputs besides the ids, in new arrays. There is at least one image."""
        return {PIXELS: np.concatenate([image.pixels for image in images])}

    # From inputs to images.

    def extract_images(self, inputs: dict[str, Any], ids: NDArray[Any]) -> list[PlacedImage]:
        """Removes the images' tensors from `inputs`. An image token outside the vocabulary is replaced in `ids`."""
        tiles = self.pop_tiles(inputs)
        runs = self.token_positions(ids, len(tiles))
        return [PlacedImage({PIXELS: tile[None]}, run) for tile, run in zip(tiles, runs, strict=True)]

    def pop_tiles(self, inputs: dict[str, Any]) -> NDArray[np.float32]:
        """`[tiles, 3, height, width]`, also from a batch of one."""
        pixels = pop_pixels(inputs)
        if pixels.ndim == 5 and len(pixels) != 1:
            raise InputError(f"{PIXELS} is a batch of {len(pixels)} prompts. Use a sequence for each.")
        return pixels[0] if pixels.ndim == 5 else pixels

    def token_positions(self, ids: NDArray[Any], tiles: int) -> Ids:
        """`[tiles, tokens]`: the positions of each tile's image tokens."""
        positions = np.flatnonzero(ids == self.token_id)
        per_tile = self.tile_tokens if tiles else 0
        if len(positions) != tiles * per_tile:
            raise count_mismatch(len(positions), tiles * per_tile, f"{PIXELS} has {tiles} tile(s)")
        return positions.reshape(tiles, per_tile)


def pop_pixels(inputs: dict[str, Any]) -> NDArray[np.float32]:
    """The checked pixel_values as float32, with 4 or 5 axes. There are no tiles if `inputs` has none."""
    value = inputs.pop(PIXELS, None)
    if value is None:
        return np.empty((0, 3, 1, 1), np.float32)
    pixels = as_array(PIXELS, value)
    if pixels.dtype.kind != "f" or pixels.ndim not in (4, 5) or pixels.shape[-3] != 3 or 0 in pixels.shape[-2:]:
        raise InputError(
            f"{PIXELS} must be normalized floats that end in [3, height, width], after one or two other axes, not "
            f"{pixels.dtype} {list(pixels.shape)}. model.prepare(messages, images=...) makes them."
        )
    with np.errstate(over="ignore"):  # the encoder refuses what becomes infinite
        return pixels.astype(np.float32, copy=False)


def count_mismatch(tokens: int, features: int, cause: str) -> InputError:
    return InputError(
        f"The input_ids hold {tokens} image tokens, but there are {features} image features: {cause}. "
        "Keep the ids and the pixels that were prepared together."
    )


def crop_tiles(image: Image.Image, side: int) -> list[Image.Image]:
    """Square tiles, row by row."""
    corners = [(left, top) for top in range(0, image.height, side) for left in range(0, image.width, side)]
    return [image.crop((left, top, left + side, top + side)) for left, top in corners]
