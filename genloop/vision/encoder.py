"""Runs the vision stage: an image's tensors in, its features out, checked and cached."""

import math
import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from genloop.errors import InputError, ModelError, NumericsError
from genloop.executor.conditioning import array_digest
from genloop.runtime.device import Buffer
from genloop.runtime.stage import Stage

if TYPE_CHECKING:
    from genloop.graph.file import GraphFile

PIXELS = "pixel_values"
PIXEL_MASK = "pixel_attention_mask"
SIZES = "image_sizes"
FEATURE_BYTES = 256 << 20  # of features, cached for images that may come again
_FEATURE_OUTPUTS = ("image_features", "visual_features")

Feeds = Mapping[str, NDArray[Any]]  # of one image: [tiles, 3, height, width], and perhaps its mask or its size
T = TypeVar("T")


def feature_rows(file: "GraphFile") -> None:
    """A graph edit that leaves the features as the only output, flattened to `[rows, hidden]`."""
    import onnx_ir as ir

    graph = file.model.graph
    features = next((value for value in graph.outputs if value.name in _FEATURE_OUTPUTS), graph.outputs[0])
    width = features.shape[-1] if features.shape else "hidden"
    rows = ir.val(features.name, features.dtype, ir.Shape(["feature_rows", width]))
    features.name = f"{features.name}/tiles"
    graph.append(ir.node("Flatten", [features], {"axis": -1}, outputs=[rows]))
    graph.outputs.clear()
    graph.outputs.append(rows)


class ImageEncoder:
    """The vision stage, with a cache of its results by the content of its inputs."""

    def __init__(self, stage: Stage) -> None:
        self.stage = stage
        self.output = next(iter(stage.outputs))
        shape = stage.inputs[PIXELS].shape if PIXELS in stage.inputs else ()
        if len(shape) not in (4, 5) or stage.inputs.keys() - {PIXELS, PIXEL_MASK, SIZES}:
            raise ModelError(
                f"The vision stage takes {', '.join(f'{name} {spec}' for name, spec in stage.inputs.items())}. Use an "
                f"export that takes tiles as {PIXELS}, and besides them at most {PIXEL_MASK} or {SIZES}."
            )
        self._has_batch_axis = len(shape) == 5  # before [tiles, 3, height, width]
        # What the graph requires, or 0 where the axis is dynamic.
        self.fixed_tiles = shape[-4] if isinstance(shape[-4], int) else 0
        self.tile_side = shape[-1] if isinstance(shape[-1], int) else 0
        self._features = LruCache[Buffer](FEATURE_BYTES, lambda features: 4 * math.prod(features.shape))

    def encode(self, feeds: Feeds) -> tuple[str, Buffer]:
        """The image's key, and its float32 `[rows, hidden]` features on the device, which are never written."""
        key = array_digest(feeds)
        return key, self._features.get(key, lambda: self._compute(feeds))

    def forget_images(self) -> None:
        self._features.clear()

    def count_rows(self, tile: NDArray[np.float32]) -> int:
        """How many rows of features one tile gives, found by running it."""
        return len(self.stage.run(self._as_declared({PIXELS: tile}))[self.output])

    def _compute(self, feeds: Feeds) -> Buffer:
        stage = self.stage
        tiles = len(feeds[PIXELS])
        if not all(np.isfinite(tile).all() for tile in feeds[PIXELS]):
            raise InputError(f"{PIXELS} holds NaN or infinite values. Check how it was normalized.")
        if PIXEL_MASK in feeds and PIXEL_MASK not in stage.inputs:
            raise InputError(
                f"{PIXEL_MASK} has zeros, but this vision stage takes no mask and would see every pixel. "
                "Crop the image instead, or use an export that takes one."
            )
        are_tiles_independent = SIZES not in feeds  # a graph that is told the size joins the tiles itself
        runs_tile_by_tile = are_tiles_independent and (not stage.device.gains_from_batching or self.fixed_tiles == 1)
        if not runs_tile_by_tile:
            features = stage.run_held(self._as_declared(feeds))[self.output]
            self._check(stage.device.download(features), tiles if are_tiles_independent else 1)
            return features
        rows = []
        for tile in range(tiles):  # one at a time bounds the memory, and lets Ctrl-C in
            single = {name: array[tile : tile + 1] for name, array in feeds.items()}
            rows.append(stage.run(self._as_declared(single))[self.output])
            self._check(rows[-1], 1)
        return stage.device.upload(np.concatenate(rows))

    def _as_declared(self, feeds: Feeds) -> Feeds:
        """The feeds with the batch axis and the mask, if the graph takes those."""
        given = dict(feeds)
        if PIXEL_MASK in self.stage.inputs and PIXEL_MASK not in given:
            given[PIXEL_MASK] = np.ones(feeds[PIXELS][:, 0].shape, np.bool_)
        return {name: array[None] if self._has_batch_axis and name != SIZES else array for name, array in given.items()}

    def _check(self, features: NDArray[Any], tiles: int) -> None:
        if not np.isfinite(features).all():
            fault = "NaN" if np.isnan(features).any() else "infinite"
        elif not all(part.any() for part in np.array_split(features, tiles)):
            fault = "all-zero"
        else:
            return
        raise NumericsError(
            f"The {self.stage.name} stage gave {fault} features. Check the scale of {PIXELS}, or load that stage "
            f"at a wider precision, with precision={{{self.stage.name!r}: 'fp32'}}."
        )


class LruCache(Generic[T]):
    """A cache of at most `limit` bytes, but the newest value is kept whatever its size. Threads may share it."""

    def __init__(self, limit: int, size: Callable[[T], int]) -> None:
        self.limit = limit
        self._size = size
        self._values: OrderedDict[str, T] = OrderedDict()
        self._lock = threading.Lock()  # guards `_values`
        self._making = threading.Lock()  # is held while a value is made

    def get(self, key: str, make: Callable[[], T]) -> T:
        """Values are made one at a time, so that none is made twice. A cache hit does not wait for that."""
        value = self._find(key)
        if value is not None:
            return value
        with self._making:
            value = self._find(key)  # another thread may have made it meanwhile
            if value is None:
                value = make()
                self._keep(key, value)
        return value

    def clear(self) -> None:
        with self._lock:
            self._values.clear()

    def _find(self, key: str) -> T | None:
        with self._lock:
            if key in self._values:
                self._values.move_to_end(key)
            return self._values.get(key)

    def _keep(self, key: str, value: T) -> None:
        with self._lock:
            self._values[key] = value
            held = sum(map(self._size, self._values.values()))
            while held > self.limit and len(self._values) > 1:
                _, oldest = self._values.popitem(last=False)
                held -= self._size(oldest)
