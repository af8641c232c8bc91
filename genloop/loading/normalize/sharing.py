"""Rewrites attention that appends to its cache into GroupQueryAttention, on a copy, and proves the copy equal."""

import numpy as np
import onnx_ir as ir

from genloop.loading.manifest import Manifest
from genloop.loading.normalize import forms, tidy
from genloop.loading.normalize.columns import columns_of, split_projections
from genloop.loading.normalize.gelus import fuse_gelus
from genloop.loading.normalize.hollow import Hollow, Sizes, agree
from genloop.loading.normalize.long_rope import switch_tables
from genloop.loading.normalize.norms import RMS_NORM, fuse_norms, fuse_residuals, standard_rms_norms
from genloop.loading.normalize.positions import look_up_positions
from genloop.loading.normalize.regions import Region, find_region, refuse_cuts
from genloop.loading.normalize.rotary import Rotary, RotaryReader
from genloop.loading.normalize.scores import Scores, read_scores
from genloop.loading.normalize.sides import Sides
from genloop.loading.normalize.surgery import Mismatch, Writer, substitute, writer_at
from genloop.loading.rewrites.nodes import add_input, attribute, named, remove_dead_nodes, replace_output
from genloop.loading.signature import DEFAULT_CONTEXT

_INT32 = ir.DataType.INT32
_PROBES = ((Sizes(2, 5, 0), 1.0), (Sizes(1, 4, 7), 3.0), (Sizes(2, 1, 9), 0.3))  # and how large the data is
_CONTEXTS = range(16, (1 << 20) + 1)
_PROBED_WINDOW = 64  # longer ones are known from the mask alone


def with_shared_cache(model: ir.Model, manifest: Manifest) -> ir.Graph:
    """A new graph, or a Mismatch. `model` stays as it is."""
    graph, context = model.graph.clone(), manifest.context_length or DEFAULT_CONTEXT
    if context not in _CONTEXTS:
        raise Mismatch(f"its context of {context:,} positions cannot be probed")
    tidy.plain_weights(graph)
    tidy.fold_constants(model, graph)
    original = Hollow(model, graph, manifest, everything=True)
    forms.observe(graph, original)
    tidy.drop_idle_nodes(graph, casts=not original.is_widened)
    tidy.gemms_as_matmuls(graph)
    standard_rms_norms(graph)
    fuse_norms(graph)
    fuse_gelus(graph)

    sides, inputs, outputs = Sides(model, graph, manifest), named(graph.inputs), named(graph.outputs)
    refuse_cuts(graph, sides.data)
    rotaries, layers = RotaryReader(sides, context), []
    for keys, values in zip(manifest.names.cache[::2], manifest.names.cache[1::2], strict=True):
        pasts, presents = [inputs[keys[0]], inputs[values[0]]], [outputs[keys[1]], outputs[values[1]]]
        region = find_region(pasts, presents, sides.data)
        layers.append((region, read_scores(region, sides, context), rotaries.read(region), pasts, presents))
    look_up_positions(graph, sides, context)
    attention = _AttentionWriter(graph, manifest)
    for layer in layers:
        attention.write(*layer)
    attention.finish()
    fuse_residuals(graph)

    longest = min(context, manifest.long_rope or context, _PROBED_WINDOW + 4)
    windows = {scores.window for _, scores, *_ in layers if 0 < scores.window <= longest - 4}
    candidate = Hollow(model, graph, manifest)
    for sizes, loudness in (*_PROBES, *((Sizes(1, 5, window - 1), 1.0) for window in windows)):
        want, got = (hollow.run(sizes, loudness=loudness) for hollow in (original, candidate))
        if not all(name in want and agree(want[name], array) for name, array in got.items()):
            raise Mismatch("its attention does not compute what GroupQueryAttention does")
    attention.switch_long_rope()
    split_projections(graph)
    return graph


class _AttentionWriter:
    def __init__(self, graph: ir.Graph, manifest: Manifest) -> None:
        self._graph, self._manifest = graph, manifest
        inputs, name = named(graph.inputs), manifest.names.mask
        self._float = (inputs[manifest.names.cache[0][0]].dtype or ir.DataType.FLOAT).numpy()
        self._mask = inputs.get(name) or add_input(graph, name, ir.DataType.INT64, "batch_size", "total_length")
        new = self._start = Writer(graph, "genloop.lengths", graph[0])
        last = new.op("Sub", new.op("ReduceSum", self._mask, new.integers(1), keepdims=0), new.integers(1))
        width = new.op("Gather", new.op("Shape", self._mask), new.constant(np.int64(1)))
        self._lengths = new.op("Cast", last, to=_INT32), new.op("Cast", width, to=_INT32)
        self._tables: dict[Rotary | None, list[ir.Value]] = {None: []}
        if graph.opset_imports[""] < 13:  # where ReduceSum's axes were an attribute
            raise Mismatch("its opset is older than 13")

    def write(
        self, region: Region, scores: Scores, rotary: Rotary | None, pasts: list[ir.Value], presents: list[ir.Value]
    ) -> None:
        place = region.result.producer()
        assert place is not None
        new, dim = writer_at(place, "attention"), self._manifest.head_dim
        query = self._normed(new, region.query, region.query_nodes)
        key = self._normed(new, region.key, region.key_nodes)
        if rotary is not None and rotary not in self._tables:
            self._tables[rotary] = [self._start.constant(table) for table in rotary.tables.astype(self._float)]
        settings: dict[str, int | float] = {
            "num_heads": (forms.token_width(region.query) or 0) // dim,
            "kv_num_heads": self._manifest.kv_heads,
            "scale": scores.scale,
            "softcap": float(scores.softcap),
            "local_window_size": scores.window or -1,
            "do_rotary": int(rotary is not None),
            "rotary_interleaved": int(rotary is not None and rotary.interleaved),
        }
        operands = [*_packed(query, key, region.value), *pasts, *self._lengths, *self._tables[rotary]]
        result, *written = new.node("GroupQueryAttention", operands, settings, 3)
        substitute(region.result, result)
        for old, present in zip(presents, written, strict=True):
            present.type, present.shape = old.type, old.shape
            replace_output(self._graph, old, present)

    def finish(self) -> None:
        """A shared cache is as long as its capacity, so nothing else may take the past's length from it or the mask."""
        remove_dead_nodes(self._graph)
        inputs, names = named(self._graph.inputs), self._manifest.names
        if len(self._mask.uses()) != 2 or any(len(inputs[past].uses()) != 1 for past, _ in names.cache):
            raise Mismatch("it reads its cache or its mask outside attention")
        if names.positions in inputs and not inputs[names.positions].uses():
            self._graph.inputs.remove(inputs[names.positions])

    def switch_long_rope(self) -> None:
        for rotary, tables in self._tables.items():
            if rotary is not None and rotary.long_rope is not None:
                short, long = (list(pair.astype(self._float)) for pair in rotary.long_rope)
                switch_tables(self._graph, tables, short, long, self._manifest.long_rope)

    def _normed(self, new: Writer, x: ir.Value, nodes: list[ir.Node]) -> ir.Value:
        """With the norm that each head gets, if any."""
        width = forms.token_width(x) or 0
        for norm in (node for node in nodes if node.op_type == RMS_NORM):
            heads = new.op("Reshape", x, new.integers(0, -1, self._manifest.head_dim))
            settings = {"epsilon": attribute(norm, "epsilon", 1e-5), "axis": -1, "stash_type": 1}
            x = new.op("Reshape", new.op(RMS_NORM, heads, norm.inputs[1], **settings), new.integers(0, -1, width))
        return x


def _packed(*parts: ir.Value) -> list[ir.Value | None]:
    """The one projection that holds queries, keys and values in that order, or else all three."""
    ranges = [found for found in map(columns_of, parts) if found]
    if len(ranges) == 3 and len({whole for whole, _, _ in ranges}) == 1:
        whole = ranges[0][0]
        if [0, *(stop for _, _, stop in ranges)] == [*(start for _, start, _ in ranges), forms.token_width(whole)]:
            return [whole, None, None]
    return list(parts)
