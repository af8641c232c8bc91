"""Writes GroupQueryAttention nodes as the converter does, with their lengths read from the mask."""

import numpy as np
import onnx_ir as ir

from genloop.graph.nodes import attribute, constant, named
from genloop.graph.normalize import forms
from genloop.graph.normalize.columns import columns_of
from genloop.graph.normalize.long_rope import switch_tables
from genloop.graph.normalize.mismatch import Mismatch
from genloop.graph.normalize.norms import RMS_NORM
from genloop.graph.normalize.regions import Region
from genloop.graph.normalize.rotary import Rotary
from genloop.graph.normalize.scores import Scores
from genloop.graph.surgery import Writer, add_input, remove_dead_nodes, replace_output, substitute, writer_at
from genloop.manifest import Manifest

_INT32 = ir.DataType.INT32


class AttentionWriter:
    def __init__(self, graph: ir.Graph, manifest: Manifest) -> None:
        self._graph, self._manifest = graph, manifest
        inputs, name = named(graph.inputs), manifest.names.mask
        self._type = inputs[manifest.names.cache[0][0]].dtype or ir.DataType.FLOAT
        self._float, self._may_mix_types = self._type.numpy(), self._type != ir.DataType.FLOAT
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
        value = self._normed(new, region.value, [])
        if rotary is not None and rotary not in self._tables:
            self._tables[rotary] = [self._start.constant(table) for table in rotary.tables]
        settings: dict[str, int | float] = {
            "num_heads": (forms.token_width(region.query) or 0) // dim,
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

    def settle_tables(self) -> None:
        """Probes run in float32 and take no If, so only now do the tables get their type and their switch."""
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
        width = forms.token_width(x) or 0
        x = new.op("Cast", x, to=self._type) if self._may_mix_types else x
        for norm in (node for node in nodes if node.op_type == RMS_NORM):
            if (gain := constant(norm.inputs[1])) is None or gain.dtype != self._type:
                raise Mismatch("it normalizes its heads in another type than its cache has")
            heads = new.op("Reshape", x, new.integers(0, -1, self._manifest.head_dim))
            settings = {"epsilon": attribute(norm, "epsilon", 1e-5), "axis": -1, "stash_type": 1}
            x = new.op("Reshape", new.op(RMS_NORM, heads, norm.inputs[1], **settings), new.integers(0, -1, width))
        return x


def _type_of_weights(result: ir.Value) -> ir.DataType:
    """That of the projection that reads it."""
    tensors = (constant(value) for user in result.consumers() for value in user.inputs)
    types = {tensor.dtype for tensor in tensors if tensor is not None and tensor.dtype.is_floating_point()}
    if len(types) != 1:
        raise Mismatch("the type of its attention's result is unknown")
    return types.pop()


def _packed(*parts: ir.Value) -> list[ir.Value | None]:
    """The one projection that holds queries, keys and values in that order, or else all three."""
    ranges = [found for found in map(columns_of, parts) if found]
    if len(ranges) == 3 and len({whole for whole, _, _ in ranges}) == 1:
        whole = ranges[0][0]
        if [0, *(stop for _, _, stop in ranges)] == [*(start for _, start, _ in ranges), forms.token_width(whole)]:
            return [whole, None, None]
    return list(parts)
