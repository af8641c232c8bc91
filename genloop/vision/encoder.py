"""The vision stage: an image's tensors in, its features out, computed once and checked."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from genloop.errors import InputError, ModelError, NumericsError
from genloop.executor.conditioning import array_digest
from genloop.runtime.device import Buffer
from genloop.runtime.stage import Stage
from genloop.vision.recent import Recent

if TYPE_CHECKING:
    from genloop.graph.file import GraphFile

PIXELS, PIXEL_MASK, SIZES = "pixel_values", "pixel_attention_mask", "image_sizes"
FEATURE_BYTES = 256 << 20  # kept for images that may come again
_OUTPUTS = ("image_features", "visual_features")

Feeds = Mapping[str, NDArray[Any]]  # of one image: [tiles, 3, height, width], and perhaps its mask or its size


def feature_rows(file: "GraphFile") -> None:
    """Leaves the features as the only output, flattened to `[rows, hidden]`."""
    import onnx_ir as ir

    graph = file.model.graph
    features = next((value for value in graph.outputs if value.name in _OUTPUTS), graph.outputs[0])
    width = features.shape[-1] if features.shape else "hidden"
    rows = ir.val(features.name, features.dtype, ir.Shape(["feature_rows", width]))
    features.name = f"{features.name}/tiles"
    graph.append(ir.node("Flatten", [features], {"axis": -1}, outputs=[rows]))
    graph.outputs.clear()
    graph.outputs.append(rows)


class Encoder:
    def __init__(self, stage: Stage) -> None:
        self.stage, self.output = stage, next(iter(stage.outputs))
        shape = stage.inputs[PIXELS].shape if PIXELS in stage.inputs else ()
        if len(shape) not in (4, 5) or stage.inputs.keys() - {PIXELS, PIXEL_MASK, SIZES}:
            raise ModelError(
                f"The vision stage takes {', '.join(f'{name} {spec}' for name, spec in stage.inputs.items())}. Use an "
                f"export that takes tiles as {PIXELS}, and besides them at most {PIXEL_MASK} or {SIZES}."
            )
        self._batched = len(shape) == 5
        self.fixed_tiles, self.tile_side = (axis if isinstance(axis, int) else 0 for axis in (shape[-4], shape[-1]))
        self._features = Recent[Buffer](FEATURE_BYTES, lambda features: 4 * math.prod(features.shape))

    def encode(self, feeds: Feeds) -> tuple[str, Buffer]:
        """The image's key, and its float32 `[rows, hidden]` features on the device, which are never written."""
        key = array_digest(feeds)
        return key, self._features.get(key, lambda: self._compute(feeds))

    def count_rows(self, tile: NDArray[np.float32]) -> int:
        """Of one tile's features, found by running it."""
        return len(self.stage.run(self._declared({PIXELS: tile}))[self.output])

    def _compute(self, feeds: Feeds) -> Buffer:
        stage, tiles = self.stage, len(feeds[PIXELS])
        if not all(np.isfinite(tile).all() for tile in feeds[PIXELS]):
            raise InputError(f"{PIXELS} holds NaN or infinite values. Check how it was normalized.")
        if PIXEL_MASK in feeds and PIXEL_MASK not in stage.inputs:
            raise InputError(
                f"{PIXEL_MASK} has zeros, but this vision stage takes no mask and would see every pixel. "
                "Crop the image instead, or use an export that takes one."
            )
        apart = SIZES not in feeds  # a graph that is told the size joins the tiles itself
        if not (apart and (not stage.device.gains_from_batching or self.fixed_tiles == 1)):
            features = stage.run_held(self._declared(feeds))[self.output]
            self._check(stage.device.download(features), tiles if apart else 1)
            return features
        rows = []
        for tile in range(tiles):  # one at a time bounds the memory, and lets Ctrl-C in
            single = {name: array[tile : tile + 1] for name, array in feeds.items()}
            rows.append(stage.run(self._declared(single))[self.output])
            self._check(rows[-1], 1)
        return stage.device.upload(np.concatenate(rows))

    def _declared(self, feeds: Feeds) -> Feeds:
        """With the axes and the mask that the graph has."""
        given = dict(feeds)
        if PIXEL_MASK in self.stage.inputs and PIXEL_MASK not in given:
            given[PIXEL_MASK] = np.ones(feeds[PIXELS][:, 0].shape, np.bool_)
        return {name: array[None] if self._batched and name != SIZES else array for name, array in given.items()}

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
