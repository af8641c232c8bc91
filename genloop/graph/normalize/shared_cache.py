"""Rewrites attention that appends to its cache into GroupQueryAttention, which writes the cache in place.

The rewrite is made on a copy, which replaces the graph only if both compute the same without their weights.
"""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from genloop.graph.analysis import is_grouped, position_limit
from genloop.graph.file import GraphFile
from genloop.graph.nodes import attribute, constant, named
from genloop.graph.normalize.attention_patterns import (
    AttentionRegion,
    ScoreSettings,
    find_region,
    read_scores,
    refuse_cuts,
)
from genloop.graph.normalize.fusions import (
    RMS_NORM,
    columns_of,
    constant_cuts,
    fuse_gelus,
    fuse_norms,
    fuse_residuals,
    standard_rms_norms,
)
from genloop.graph.normalize.long_rope import switch_tables
from genloop.graph.normalize.position_values import PositionValues, look_up_positions
from genloop.graph.normalize.probe import Mismatch
from genloop.graph.normalize.rotary import Rotary, RotaryReader
from genloop.graph.normalize.shapes import observe_shapes, token_width
from genloop.graph.normalize.tidy import drop_idle_nodes, fold_constants, gemms_as_matmuls, plain_weights
from genloop.graph.normalize.weightless import ProbeSizes, WeightlessDecoder, agree
from genloop.graph.surgery import (
    Writer,
    absorb,
    add_input,
    remove_dead_nodes,
    replace_output,
    substitute,
    take_apart,
    writer_at,
)
from genloop.manifest import Manifest

_PROBES = (
    (ProbeSizes(2, 5, 0), 1.0),
    (ProbeSizes(1, 4, 7), 3.0),
    (ProbeSizes(2, 1, 9), 0.3),
)  # with the amplitude of the random data
_INT32 = ir.DataType.INT32
_CONTEXTS = range(16, (1 << 20) + 1)
_PROBED_WINDOW = 64  # longer ones are known from the mask alone


class _Layer(NamedTuple):
    region: AttentionRegion
    scores: ScoreSettings
    rotary: Rotary | None
    pasts: list[ir.Value]  # keys, then values
    presents: list[ir.Value]


def share_cache(file: GraphFile, manifest: Manifest) -> str | None:
    """Has attention write its cache in place, in all layers or none. Returns why not, if it does not."""
    graph = file.model.graph
    if is_grouped(graph, manifest):
        plain_weights(graph)
        standard_rms_norms(graph)
        return None
    if manifest.has_uneven_cache:
        return "it concatenates, and its layers differ in size"
    if manifest.single_steps:
        return "it is right for only one token at a time"
    try:
        rewritten = _with_grouped_attention(file.model, manifest)
    except Mismatch as mismatch:
        return str(mismatch)
    take_apart(graph)
    inputs, outputs = absorb(graph, rewritten)
    graph.inputs.extend(inputs)
    graph.outputs.extend(outputs)
    graph.opset_imports.update(rewritten.opset_imports)
    return None


def _with_grouped_attention(model: ir.Model, manifest: Manifest) -> ir.Graph:
    """A new graph, or a Mismatch. `model` stays as it is."""
    graph = model.graph.clone()

    # Tidy up, so that the patterns show.
    plain_weights(graph)
    fold_constants(model, graph)
    context = position_limit(graph, manifest)
    if context not in _CONTEXTS:
        raise Mismatch(f"its context of {context:,} positions cannot be probed")
    original = WeightlessDecoder(model, graph, manifest, everything=True)
    observe_shapes(graph, original)
    drop_idle_nodes(graph, casts=not original.is_widened)
    gemms_as_matmuls(graph)
    standard_rms_norms(graph)
    fuse_norms(graph)
    fuse_gelus(graph)

    # Read each layer's attention, and write it anew.
    positional = PositionValues(model, graph, manifest)
    refuse_cuts(graph, positional.data)
    layers = _read_layers(graph, positional, context)
    look_up_positions(graph, positional, context)
    attention = AttentionWriter(graph, manifest)
    for layer in layers:
        attention.write(layer)
    attention.finish()
    fuse_residuals(graph)
    constant_cuts(graph)

    # Compare the two graphs on random data, also just past each short window.
    longest = min(context, manifest.long_rope or context, _PROBED_WINDOW + 4)
    windows = {layer.scores.window for layer in layers if 0 < layer.scores.window <= longest - 4}
    probes = [*_PROBES, *((ProbeSizes(1, 5, window - 1), 1.0) for window in windows)]
    candidate = WeightlessDecoder(model, graph, manifest)
    for sizes, amplitude in probes:
        expected = original.run(sizes, amplitude=amplitude)
        actual = candidate.run(sizes, amplitude=amplitude)
        if not all(name in expected and agree(expected[name], array) for name, array in actual.items()):
            raise Mismatch("its attention does not compute what GroupQueryAttention does")

    attention.settle_tables()
    return graph


def _read_layers(graph: ir.Graph, positional: PositionValues, context: int) -> list[_Layer]:
    inputs = named(graph.inputs)
    outputs = named(graph.outputs)
    cache = positional.manifest.names.cache
    rotaries = RotaryReader(positional, context)
    layers = []
    for keys_and_values in zip(cache[::2], cache[1::2], strict=True):
        pasts = [inputs[past] for past, _ in keys_and_values]
        presents = [outputs[present] for _, present in keys_and_values]
        region = find_region(pasts, presents, positional.data)
        scores = read_scores(region, positional, context)
        layers.append(_Layer(region, scores, rotaries.read(region), pasts, presents))
    return layers


class AttentionWriter:
    """Writes GroupQueryAttention nodes as the converter does, with their lengths read from the mask."""

    def __init__(self, graph: ir.Graph, manifest: Manifest) -> None:
        self._graph = graph
        self._manifest = manifest
        inputs = named(graph.inputs)
        self._type = inputs[manifest.names.cache[0][0]].dtype or ir.DataType.FLOAT  # of the cache
        self._float = self._type.numpy()
        self._may_mix_types = self._type != ir.DataType.FLOAT
        name = manifest.names.mask
        self._mask = inputs.get(name) or add_input(graph, name, ir.DataType.INT64, "batch_size", "total_length")
        new = self._start = Writer(graph, "genloop.lengths", graph[0])
        last = new.op("Sub", new.op("ReduceSum", self._mask, new.integers(1), keepdims=0), new.integers(1))  # [batch]
        width = new.op("Gather", new.op("Shape", self._mask), new.constant(np.int64(1)))
        self._lengths = new.op("Cast", last, to=_INT32), new.op("Cast", width, to=_INT32)
        self._tables: dict[Rotary | None, list[ir.Value]] = {None: []}  # the cosines and sines of each rotation
        if graph.opset_imports[""] < 13:  # where ReduceSum's axes were an attribute
            raise Mismatch("its opset is older than 13")

    def write(self, layer: _Layer) -> None:
        region, scores, rotary, pasts, presents = layer
        place = region.result.producer()
        assert place is not None
        new = writer_at(place, "attention")
        query = self._normed(new, region.query, region.query_nodes)
        key = self._normed(new, region.key, region.key_nodes)
        value = self._normed(new, region.value, [])
        if rotary is not None and rotary not in self._tables:
            self._tables[rotary] = [self._start.constant(table) for table in rotary.tables]
        settings: dict[str, int | float] = {
            "num_heads": (token_width(region.query) or 0) // self._manifest.head_dim,
            "kv_num_heads": self._manifest.kv_heads,
            "scale": scores.scale,
            "softcap": float(scores.softcap),
            "local_window_size": scores.window or -1,
            "do_rotary": int(rotary is not None),
            "rotary_interleaved": int(rotary is not None and rotary.interleaved),
        }
        operands = [*_packed(query, key, value), *pasts, *self._lengths, *self._tables[rotary]]
        result, *written = new.node("GroupQueryAttention", operands, settings, 3)
        if self._may_mix_types:
            result = new.op("Cast", result, to=_type_of_weights(region.result))
        substitute(region.result, result)
        for old, present in zip(presents, written, strict=True):
            present.type = old.type
            present.shape = old.shape
            replace_output(self._graph, old, present)

    def finish(self) -> None:
        """A shared cache is as long as its capacity, so nothing else may take the past's length from it or the mask."""
        remove_dead_nodes(self._graph)
        inputs = named(self._graph.inputs)
        names = self._manifest.names
        if len(self._mask.uses()) != 2 or any(len(inputs[past].uses()) != 1 for past, _ in names.cache):
            raise Mismatch("it reads its cache or its mask outside attention")
        if names.positions in inputs and not inputs[names.positions].uses():
            self._graph.inputs.remove(inputs[names.positions])

    def settle_tables(self) -> None:
        """Probes run in float32 and at short lengths, so only now do the tables get their type and their switch."""
        for rotary, tables in self._tables.items():
            if rotary is not None and rotary.long_rope is not None:
                short, long = (list(pair.astype(self._float)) for pair in rotary.long_rope)
                switch_tables(self._graph, tables, short, long, self._manifest.long_rope)
            elif rotary is not None:
                typed = [self._start.constant(table) for table in rotary.tables.astype(self._float)]
                ir.convenience.replace_all_uses_with(tables, typed)
        remove_dead_nodes(self._graph)

    def _normed(self, new: Writer, x: ir.Value, nodes: list[ir.Node]) -> ir.Value:
        """In the cache's type, and with the norm that each head gets, if any."""
        width = token_width(x) or 0
        x = new.op("Cast", x, to=self._type) if self._may_mix_types else x
        for norm in (node for node in nodes if node.op_type == RMS_NORM):
            gain = constant(norm.inputs[1])
            if gain is None or gain.dtype != self._type:
                raise Mismatch("it normalizes its heads in another type than its cache has")
            heads = new.op("Reshape", x, new.integers(0, -1, self._manifest.head_dim))
            settings = {"epsilon": attribute(norm, "epsilon", 1e-5), "axis": -1, "stash_type": 1}
            x = new.op("Reshape", new.op(RMS_NORM, heads, norm.inputs[1], **settings), new.integers(0, -1, width))
        return x


def _type_of_weights(result: ir.Value) -> ir.DataType:
    """The floating-point type of the projection that reads `result`."""
    tensors = (constant(value) for user in result.consumers() for value in user.inputs)
    types = {tensor.dtype for tensor in tensors if tensor is not None and tensor.dtype.is_floating_point()}
    if len(types) != 1:
        raise Mismatch("the type of its attention's result is unknown")
    return types.pop()


def _packed(*parts: ir.Value) -> list[ir.Value | None]:
    """The one projection that holds queries, keys and values in that order, or else all three."""
    ranges = [found for found in map(columns_of, parts) if found]
    if len(ranges) != 3:
        return list(parts)
    wholes, starts, stops = zip(*ranges, strict=True)
    fill_the_whole = (0, *stops) == (*starts, token_width(wholes[0]))
    if len(set(wholes)) == 1 and fill_the_whole:
        return [wholes[0], None, None]
    return list(parts)
