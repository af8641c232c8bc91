"""Masks, rotary tables, scales and position embeddings: values that depend on positions, and not on the tokens.

They need only the shapes of the data, so they can be computed at the context's full length for next to nothing.
"""

from collections.abc import Hashable
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from genloop.graph.nodes import constant, downstream, given, named, nodes_of, required_inputs
from genloop.graph.normalize.probe import Mismatch, Probe, cut_out
from genloop.graph.normalize.shapes import Observation, observation_of, token_width
from genloop.graph.normalize.weightless import ProbeSizes, index_feeds
from genloop.graph.surgery import add_input, writer_at
from genloop.manifest import Manifest


class PositionValues:
    """Evaluates the values of `graph` that are not in `data`, the set of all that depend on which tokens were fed."""

    def __init__(self, model: ir.Model, graph: ir.Graph, manifest: Manifest) -> None:
        self._model = model
        self._graph = graph
        self.manifest = manifest
        inputs = required_inputs(graph)
        self._indices = [inputs.pop(name) for name in (manifest.names.mask, manifest.names.positions) if name in inputs]
        self.data = downstream(graph, inputs.values())
        self._shapes = {node.outputs[0]: node for node in nodes_of(graph, "Shape") if node.inputs[0] in self.data}
        self._identities: dict[ir.Value, int] = {}
        self._known: dict[Hashable, int] = {}  # the same numbers, by how the value is computed
        self._probes: dict[int, tuple[Probe, dict[str, ir.Node]]] = {}  # with the Shape nodes that feed each

    def identity(self, value: ir.Value) -> int:
        """The same number for values that are computed in the same way, as each layer's copy of a mask is."""
        if value not in self._identities:
            key = self._computation(value)
            self._identities[value] = self._known.setdefault(key, len(self._known) + 1)
        return self._identities[value]

    def _computation(self, value: ir.Value) -> Hashable:
        tensor = constant(value)
        if tensor is not None:
            return tensor.dtype, tensor.shape.numpy(), hash(tensor.tobytes())
        node = value.producer()
        if node is None:
            return value.name
        settings = str([(name, _plain(each.value)) for name, each in sorted(node.attributes.items())])
        if value in self._shapes:
            return "Shape", settings, self._observed_input(node).shape
        operands = [None if each is None else self.identity(each) for each in node.inputs]
        return node.op_type, settings, value.index(), *operands

    def at(self, value: ir.Value, past: int, tokens: int) -> NDArray[Any]:
        """What it holds for one row without padding."""
        tensor = constant(value)
        if tensor is not None:
            return tensor.numpy()
        sizes = ProbeSizes(1, tokens, past)
        feeds = index_feeds(self.manifest, sizes)
        if value in self._indices:
            return feeds[value.name or ""]
        if self.identity(value) not in self._probes:
            part = cut_out(self._graph, [*self._indices, *self._shapes], [value])
            for each in part.inputs:
                each.dtype = ir.DataType.INT64
                each.shape = None
            shapes = {each.name or "": node for each, node in self._shapes.items()}
            self._probes[self.identity(value)] = Probe(part, self._model), shapes
        probe, shapes = self._probes[self.identity(value)]
        for name in probe.inputs.keys() & shapes.keys():
            node = shapes[name]
            axes = slice(node.attributes.get_int("start"), node.attributes.get_int("end"))
            feeds[name] = np.array(self._observed_input(node).at(sizes)[axes], np.int64)
        return next(iter(probe.run(feeds).values()))

    def operands(self, node: ir.Node) -> list[ir.Value]:
        """A node's inputs that do not depend on the tokens, except for integers, which give shapes and bounds."""
        found = []
        for value in given(node):
            if value not in self.data and not _is_integer(value):
                found.append(value)
        return found

    def number(self, value: ir.Value, context: int) -> float | None:
        """The one number that it holds at any length, or None if it is not such a scalar."""
        first = self.at(value, 0, 2)
        last = self.at(value, context - 2, 2)
        return float(first.item()) if first.size == 1 and np.array_equal(first, last) else None

    def _observed_input(self, shape: ir.Node) -> Observation:
        observed = observation_of(shape.inputs[0])
        if observed is None:
            raise Mismatch(f"the shape of {given(shape)[0].name} is unknown")
        return observed


def _is_integer(value: ir.Value) -> bool:
    tensor = constant(value)
    if tensor is not None:
        return tensor.dtype.is_integer()
    observed = observation_of(value)
    return observed is not None and observed.dtype.kind in "iu"


def _plain(setting: Any) -> Any:
    return setting.numpy().tolist() if isinstance(setting, ir.TensorProtocol) else setting


def look_up_positions(graph: ir.Graph, positional: PositionValues, context: int) -> None:
    """Turns position embeddings into rows of a table, chosen by the positions input.

    Some graphs pick them by the length of their past, which a shared cache no longer tells.
    """
    names = positional.manifest.names
    inputs = named(graph.inputs)
    pasts = [inputs[past] for past, _ in names.cache]
    lengths = [node.outputs[0] for past in pasts for node in past.consumers() if node.op_type == "Shape"]
    from_lengths = downstream(graph, lengths + [value for name, value in inputs.items() if name == names.mask])
    for node in nodes_of(graph, "Add"):
        if not token_width(node.outputs[0]):
            continue
        for value in from_lengths.intersection(positional.operands(node)):
            table = _position_table(positional, value, context)
            if names.positions not in inputs:
                inputs[names.positions] = add_input(graph, names.positions, ir.DataType.INT64, "batch_size", "tokens")
            new = writer_at(node, "positions")
            rows = new.op("Gather", new.constant(table), inputs[names.positions])
            if pasts[0].dtype != ir.DataType.FLOAT:
                rows = new.op("CastLike", rows, node.inputs[1 - node.inputs.index(value)])
            rows.meta.update(node.outputs[0].meta)
            node.replace_input_with(node.inputs.index(value), rows)


def _position_table(positional: PositionValues, value: ir.Value, context: int) -> NDArray[Any]:
    """`[context, width]`: what `value` holds for each position, checked at a few lengths."""
    table = positional.at(value, 0, context)
    width = table.shape[-1]
    for past, tokens in ((0, 2), (context // 2, 1), (context - 3, 3)):
        part = positional.at(value, past, tokens).ravel()
        expected = table.ravel()[past * width : (past + tokens) * width]
        if table.size != context * width or not np.array_equal(part, expected):
            raise Mismatch("it adds something to its tokens that depends on more than their positions")
    return table.reshape(context, -1)
