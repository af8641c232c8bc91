"""A decoder with its weights taken out, which is small and quick whatever the model's size.

Each projection gives noise in place of its product, the same noise for the same weight and token. Two graphs that then
hand the same inputs to every projection, and give the same presents, compute the same with any weights.
"""

import zlib
from collections import Counter
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from genloop.graph.nodes import (
    attribute,
    before_transpose,
    constant,
    downstream,
    given,
    input_at,
    projection_of,
    required_inputs,
)
from genloop.graph.normalize.evaluate import Arrays, Piece
from genloop.graph.normalize.mismatch import Mismatch
from genloop.graph.surgery import Writer, add_input, remove_dead_nodes, substitute, writer_at
from genloop.manifest import Manifest

_NOISE, _FIRST_ROW = "genloop.noise", "genloop.first_row"
_OFFSETS = 65521
_VOCABULARY = 16
_FRAMES = 6  # the size of a free axis that counts neither rows nor tokens
_TOLERANCE = 2e-4  # of an array's largest value


class Sizes(NamedTuple):
    batch: int
    tokens: int
    past: int


class Hollow:
    """`run` gives the presents and each projection's input or, with `everything`, every value by its name."""

    def __init__(self, model: ir.Model, graph: ir.Graph, manifest: Manifest, *, everything: bool = False) -> None:
        if any(node.op_type in ("If", "Loop", "Scan") for node in graph):
            raise Mismatch("it has branches or loops")
        if any(node.op_type == "DynamicQuantizeLinear" for node in graph):
            raise Mismatch("it rounds the activations of all tokens on one scale")
        graph, self._names, self._manifest, self._widest = graph.clone(), manifest.names, manifest, 0
        inputs = required_inputs(graph)
        self._tokens = inputs.get(self._names.ids) or inputs[self._names.embeds]
        self._float = inputs[self._names.cache[0][0]].dtype or ir.DataType.FLOAT
        per_token = downstream(graph, [self._tokens])
        watched = {value.name or "": value for value in graph.outputs}
        if everything:
            watched = {v.name: v for node in graph for v in node.outputs if v.name and (v.uses() or v.name in watched)}
            watched = {name: value for name, value in watched.items() if not _is_weight(value)}
        self._noise = add_input(graph, _NOISE, ir.DataType.FLOAT, "noise")
        self._first_row = add_input(graph, _FIRST_ROW, ir.DataType.INT64, 1)
        while graph.outputs:
            graph.outputs.pop()
        taps, seen = Writer(graph, "genloop.taps"), Counter[str]()
        tapped = {label: taps.op("Identity", value) for label, value in watched.items()}
        for node in list(graph):
            if node.op_type in ("Gather", "GatherBlockQuantized") and node.inputs[1] in per_token:
                _shorten_tables(node)
            elif (projection := projection_of(node)) and node.inputs[0] in per_token:
                weight = given(node)[1].name or ""
                seen[weight] += 1
                tapped[f"the input of {weight} ({seen[weight]})"] = taps.op("Identity", node.inputs[0])
                offset = zlib.crc32(weight.encode()) % _OFFSETS
                substitute(node.outputs[0], self._stand_in(node, projection.columns, offset))
        graph.outputs.extend(tapped.values())
        remove_dead_nodes(graph)
        self._labels = {value.name: label for label, value in tapped.items()}
        self._piece = Piece(graph, model)
        self.is_widened = self._piece.is_widened

    def run(self, sizes: Sizes, *, loudness: float = 1.0, carried: Arrays | None = None) -> Arrays:
        """Pasts are random, unless they are `carried` over from the results of the run before."""
        pairs = self._names.cache + self._names.states
        pasts = {past: carried[present] for past, present in pairs if carried and present in carried}
        feeds = self.feeds(sizes, loudness, pasts)
        first = sizes.past if sizes.past < _VOCABULARY else 0
        count = _OFFSETS + self._widest * (first + sizes.batch * sizes.tokens)
        feeds[_NOISE] = np.random.default_rng(0).standard_normal(count, np.float32) * np.float32(loudness)
        feeds[_FIRST_ROW] = np.array([first])
        return {self._labels[name]: array for name, array in self._piece.run(feeds).items()}

    def feeds(self, sizes: Sizes, loudness: float = 1.0, pasts: Arrays | None = None) -> Arrays:
        names, (batch, tokens, past) = self._names, sizes
        feeds = index_feeds(self._manifest, sizes) | (pasts or {})
        feeds[names.ids] = feeds[names.positions] % _VOCABULARY
        token_axis = self._tokens.shape[1] if self._tokens.shape else None
        for name, value in self._piece.inputs.items():
            if name in (*feeds, _NOISE, _FIRST_ROW):
                continue
            free = [batch, *(tokens if size == token_axis else _FRAMES for size in list(value.shape or ())[1:])]
            if name in dict(names.cache):
                free = [batch, self._manifest.kv_heads, past, self._manifest.head_dim]
            elif name.startswith("cross."):
                free = [batch, self._manifest.kv_heads, _FRAMES, self._manifest.head_dim]
            shape = [size if isinstance(size, int) else free[axis] for axis, size in enumerate(value.shape or ())]
            dtype, random = value.dtype or ir.DataType.FLOAT, np.random.default_rng(zlib.crc32(name.encode()))
            if name == names.embeds:
                array = random.standard_normal((_VOCABULARY, shape[-1]))[feeds[names.ids]]
            elif name in dict(names.states) and not past:
                array = np.zeros(shape)
            else:
                array = random.standard_normal(shape) * loudness if dtype.is_floating_point() else np.ones(shape)
            feeds[name] = array.astype(dtype.numpy())
        return feeds

    def _stand_in(self, node: ir.Node, width: int, offset: int) -> ir.Value:
        self._widest, new = max(self._widest, width), writer_at(node, "hollow")
        rows = new.op("Slice", new.op("Shape", node.inputs[0]), new.integers(0), new.integers(-1))
        shape = new.op("Concat", rows, new.integers(width), axis=0)
        start = new.op("Add", new.op("Mul", self._first_row, new.integers(width)), new.integers(offset))
        end = new.op("Add", start, new.op("ReduceProd", shape))
        noise = new.op("Cast", new.op("Reshape", new.op("Slice", self._noise, start, end), shape), to=self._float)
        bias = input_at(node, 2) if node.op_type == "Gemm" else None
        return noise if bias is None else new.op("Add", noise, bias)


def index_feeds(manifest: Manifest, sizes: Sizes) -> Arrays:
    """The mask and the positions of rows that have no padding."""
    batch, tokens, past = sizes
    return {
        manifest.names.mask: np.ones((batch, past + tokens), np.int64),
        manifest.names.positions: np.tile(np.arange(past, past + tokens, dtype=np.int64), (batch, 1)),
    }


def agree(first: NDArray[Any], second: NDArray[Any]) -> bool:
    """Whether they hold the same numbers in the same order, but for rounding."""
    if first.size != second.size or not (np.isfinite(first).all() and np.isfinite(second).all()):
        return False
    first, second = first.ravel().astype(np.float32), second.ravel().astype(np.float32)
    return bool(np.abs(first - second).max(initial=0) <= _TOLERANCE * np.abs(first).max(initial=0))


def _is_weight(value: ir.Value) -> bool:
    return constant(before_transpose(value) or value) is not None


def _shorten_tables(gather: ir.Node) -> None:
    """An embedding keeps only the rows of the ids that are fed."""
    new = writer_at(gather, "hollow")
    for index, table in enumerate(map(constant, gather.inputs)):
        if table is not None and len(table.shape) > 1 and attribute(gather, "axis", 0) == 0:
            gather.replace_input_with(index, new.constant(table.numpy()[:_VOCABULARY].copy()))
