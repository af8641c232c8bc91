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

from genloop.graph.analysis import is_grouped
from genloop.graph.nodes import (
    attribute,
    before_transpose,
    constant,
    downstream,
    given,
    input_at,
    named,
    projection_of,
    required_inputs,
)
from genloop.graph.normalize.long_rope import find_switch
from genloop.graph.normalize.probe import Arrays, Mismatch, Probe
from genloop.graph.surgery import Writer, add_input, remove_dead_nodes, substitute, writer_at
from genloop.manifest import Manifest

_NOISE = "genloop.noise"  # an added input, float32 [n], from which each projection cuts its result
_FIRST_ROW = "genloop.first_row"  # an added input, int64 [1]: the row of that noise at which the first token starts
_OFFSETS = 65521  # how many places in the noise a projection may start at
_VOCABULARY = 16  # the ids that are fed are below this
_CHUNKS = (3, 4)  # numbers of tokens, to compare with single steps
_FRAMES = 6  # the size of a free axis that counts neither rows nor tokens
_TOLERANCE = 2e-4  # of an array's largest value


class ProbeSizes(NamedTuple):
    batch: int
    tokens: int
    past: int


class WeightlessDecoder:
    """`run` gives the presents and each projection's input or, with `everything`, every value by its name."""

    def __init__(self, model: ir.Model, graph: ir.Graph, manifest: Manifest, *, everything: bool = False) -> None:
        if any(node.op_type in ("If", "Loop", "Scan") and not _picks_tables(node, graph, manifest) for node in graph):
            raise Mismatch("it has branches or loops")
        if any(node.op_type == "DynamicQuantizeLinear" for node in graph):
            raise Mismatch("it rounds the activations of all tokens on one scale")
        graph = graph.clone()
        self._manifest = manifest
        self._names = manifest.names
        self._widest = 0  # the most columns that a projection has
        inputs = required_inputs(graph)
        self._tokens = inputs.get(self._names.ids) or inputs[self._names.embeds]
        self._float = inputs[self._names.cache[0][0]].dtype or ir.DataType.FLOAT
        per_token = downstream(graph, [self._tokens])
        watched = _activations(graph) if everything else {value.name or "": value for value in graph.outputs}
        self._noise = add_input(graph, _NOISE, ir.DataType.FLOAT, "noise")
        self._first_row = add_input(graph, _FIRST_ROW, ir.DataType.INT64, 1)

        while graph.outputs:
            graph.outputs.pop()
        taps = Writer(graph, "genloop.taps")
        outputs = {label: taps.op("Identity", value) for label, value in watched.items()}
        uses = Counter[str]()  # of each weight so far
        for node in list(graph):
            if node.op_type in ("Gather", "GatherBlockQuantized") and node.inputs[1] in per_token:
                _shorten_tables(node)
            projection = projection_of(node)
            if projection and node.inputs[0] in per_token:
                weight = given(node)[1].name or ""
                uses[weight] += 1
                outputs[f"the input of {weight} ({uses[weight]})"] = taps.op("Identity", node.inputs[0])
                offset = zlib.crc32(weight.encode()) % _OFFSETS
                substitute(node.outputs[0], self._noise_for(node, projection.columns, offset))
        graph.outputs.extend(outputs.values())
        remove_dead_nodes(graph)

        self._labels = {value.name: label for label, value in outputs.items()}
        self._probe = Probe(graph, model)
        self.is_widened = self._probe.is_widened

    def run(self, sizes: ProbeSizes, *, amplitude: float = 1.0, carried: Arrays | None = None) -> Arrays:
        """Pasts are random, unless they are `carried` over from the results of the run before."""
        pairs = self._names.cache + self._names.states
        pasts = {past: carried[present] for past, present in pairs if carried and present in carried}
        feeds = self.feeds(sizes, amplitude, pasts)
        first_row = sizes.past if sizes.past < _VOCABULARY else 0
        count = _OFFSETS + self._widest * (first_row + sizes.batch * sizes.tokens)
        feeds[_NOISE] = np.random.default_rng(0).standard_normal(count, np.float32) * np.float32(amplitude)
        feeds[_FIRST_ROW] = np.array([first_row])
        return {self._labels[name]: array for name, array in self._probe.run(feeds).items()}

    def feeds(self, sizes: ProbeSizes, amplitude: float = 1.0, pasts: Arrays | None = None) -> Arrays:
        """The inputs of the original graph. Random ones depend only on their name and their shape."""
        names = self._names
        feeds = index_feeds(self._manifest, sizes) | (pasts or {})
        feeds[names.ids] = feeds[names.positions] % _VOCABULARY
        for name, value in self._probe.inputs.items():
            if name in (*feeds, _NOISE, _FIRST_ROW):
                continue
            shape = self._shape_of(name, value, sizes)
            dtype = value.dtype or ir.DataType.FLOAT
            random = np.random.default_rng(zlib.crc32(name.encode()))
            if name == names.embeds:
                array = random.standard_normal((_VOCABULARY, shape[-1]))[feeds[names.ids]]
            elif name in dict(names.states) and not sizes.past:
                array = np.zeros(shape)
            else:
                array = random.standard_normal(shape) * amplitude if dtype.is_floating_point() else np.ones(shape)
            feeds[name] = array.astype(dtype.numpy())
        return feeds

    def _shape_of(self, name: str, value: ir.Value, sizes: ProbeSizes) -> list[int]:
        """An input's declared shape, with a size for each free axis."""
        declared = list(value.shape or ())
        if name in dict(self._names.cache):
            free = [sizes.batch, self._manifest.kv_heads, sizes.past, self._manifest.head_dim]
        elif name.startswith("cross."):
            free = [sizes.batch, self._manifest.kv_heads, _FRAMES, self._manifest.head_dim]
        else:
            token_axis = self._tokens.shape[1] if self._tokens.shape else None
            free = [sizes.batch, *(sizes.tokens if size == token_axis else _FRAMES for size in declared[1:])]
        return [size if isinstance(size, int) else free[axis] for axis, size in enumerate(declared)]

    def _noise_for(self, node: ir.Node, width: int, offset: int) -> ir.Value:
        """What stands for that projection's result: `[..., width]` of the noise, from `offset` on."""
        self._widest = max(self._widest, width)
        new = writer_at(node, "weightless")
        rows = new.op("Slice", new.op("Shape", node.inputs[0]), new.integers(0), new.integers(-1))
        shape = new.op("Concat", rows, new.integers(width), axis=0)
        start = new.op("Add", new.op("Mul", self._first_row, new.integers(width)), new.integers(offset))
        end = new.op("Add", start, new.op("ReduceProd", shape))
        noise = new.op("Cast", new.op("Reshape", new.op("Slice", self._noise, start, end), shape), to=self._float)
        bias = input_at(node, 2) if node.op_type == "Gemm" else None
        return noise if bias is None else new.op("Add", noise, bias)


def index_feeds(manifest: Manifest, sizes: ProbeSizes) -> Arrays:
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
    first = first.ravel().astype(np.float32)
    second = second.ravel().astype(np.float32)
    return bool(np.abs(first - second).max(initial=0) <= _TOLERANCE * np.abs(first).max(initial=0))


def detect_single_steps(model: ir.Model, manifest: Manifest, *, was_merged: bool) -> bool:
    """Whether the decoder is right for only one token at a time, once there is a past.

    A graph that was traced with one new token may lack the causal mask. Fed several, it is wrong without an error.
    """
    if is_grouped(model.graph, manifest):
        return False
    try:
        return not _takes_chunks(model, manifest)
    except Mismatch:  # a model's only graph also serves its prompts, so it was traced with several tokens
        return was_merged or "with_past" in manifest.decoder.name


def _takes_chunks(model: ir.Model, manifest: Manifest) -> bool:
    """Whether chunks give what their tokens give one at a time. Raises Mismatch if that cannot be tried."""
    weightless = WeightlessDecoder(model, model.graph, manifest)
    presents = [present for _, present in manifest.names.cache + manifest.names.states]

    def feed(chunks: tuple[int, ...]) -> Arrays:
        runs: list[Arrays] = []
        for index, tokens in enumerate(chunks):
            sizes = ProbeSizes(1, tokens, past=sum(chunks[:index]))
            runs.append(weightless.run(sizes, carried=runs[-1] if runs else None))
        joined = {name: np.concatenate([run[name].ravel() for run in runs]) for name in runs[0]}
        return joined | {name: runs[-1][name] for name in presents}

    steps = feed((1,) * sum(_CHUNKS))
    try:
        chunked = feed(_CHUNKS)
    except Mismatch:
        return False
    return all(agree(steps[name], chunked[name]) for name in steps)


def _picks_tables(node: ir.Node, graph: ir.Graph, manifest: Manifest) -> bool:
    switch = find_switch(graph, manifest.names.mask)
    return switch is not None and switch.node is node


def _activations(graph: ir.Graph) -> dict[str, ir.Value]:
    """Every computed value that is used, other than weights, by its name."""
    outputs = {value.name for value in graph.outputs}
    computed = (value for node in graph for value in node.outputs)
    used = named(value for value in computed if value.uses() or value.name in outputs)
    return {name: value for name, value in used.items() if constant(before_transpose(value) or value) is None}


def _shorten_tables(gather: ir.Node) -> None:
    """An embedding keeps only the rows of the ids that are fed."""
    new = writer_at(gather, "weightless")
    for index, table in enumerate(map(constant, gather.inputs)):
        if table is not None and len(table.shape) > 1 and attribute(gather, "axis", 0) == 0:
            gather.replace_input_with(index, new.constant(table.numpy()[:_VOCABULARY].copy()))
