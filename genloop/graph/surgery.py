"""Changes to a graph: adding, replacing and removing nodes and values, and moving them between graphs."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

_CONTRIB = {"GroupQueryAttention", "MultiHeadAttention", "MatMulNBits", "Gelu", "FastGelu"}
_CONTRIB |= {"SkipSimplifiedLayerNormalization", "SkipLayerNormalization", "RotaryEmbedding"}


class Writer:
    """Puts nodes ahead of `before`, or at the end. Their names begin with `stem`, which no other writer may share."""

    def __init__(self, graph: ir.Graph, stem: str, before: ir.Node | None = None) -> None:
        self._graph = graph
        self._stem = stem
        self._before = before
        self._count = 0

    def op(self, kind: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        return self.node(kind, inputs, attributes, 1)[0]

    def node(
        self, kind: str, inputs: Sequence[ir.Value | None], attributes: dict[str, Any], outputs: int
    ) -> list[ir.Value]:
        results = [ir.val(self._name()) for _ in range(outputs)]
        domain = "com.microsoft" if kind in _CONTRIB else ""
        node = ir.node(kind, inputs, attributes, domain=domain, outputs=results, name=self._name())
        if domain:
            self._graph.opset_imports.setdefault(domain, 1)
        if self._before is None:
            self._graph.append(node)
        else:
            self._graph.insert_before(self._before, node)
        return results

    def constant(self, content: Any) -> ir.Value:
        """Of an array, or of a tensor that is yet to be read."""
        name = self._name()
        tensor = content if isinstance(content, ir.LazyTensor) else ir.Tensor(np.asarray(content, order="C"))
        tensor.name = name
        self._graph.register_initializer(ir.val(name, tensor.dtype, tensor.shape, const_value=tensor))
        return self._graph.initializers[name]

    def integers(self, *values: int) -> ir.Value:
        return self.constant(np.array(values, np.int64))

    def _name(self) -> str:
        self._count += 1
        return f"{self._stem}/{self._count}"


def writer_at(node: ir.Node, purpose: str) -> Writer:
    """A writer for the nodes that take the place of `node`."""
    assert isinstance(node.graph, ir.Graph)
    return Writer(node.graph, f"{node.outputs[0].name}/{purpose}", node)


def substitute(old: ir.Value, new: ir.Value) -> None:
    """Puts `new` wherever `old` is used. It inherits the metadata and, of a graph output, the name and the type."""
    new.meta.update(old.meta)
    graph = old.graph
    if old.is_graph_output() and isinstance(graph, ir.Graph):
        if new.is_graph_output() or new.producer() is None:
            new = Writer(graph, f"{old.name}/copy").op("Identity", new)
            graph.sort()
        new.type = old.type
        new.shape = old.shape
        replace_output(graph, old, new)
    old.replace_all_uses_with(new)


def take_apart(graph: ir.Graph) -> tuple[list[ir.Value], list[ir.Value], list[ir.Value], list[ir.Node]]:
    """Empties a graph. Returns its inputs, outputs, initializers and nodes, which another graph can then take."""
    nodes = list(graph)
    parts = list(graph.inputs), list(graph.outputs), list(graph.initializers.values()), nodes
    while graph.inputs:
        graph.inputs.pop()
    while graph.outputs:
        graph.outputs.pop()
    for name in list(graph.initializers):
        del graph.initializers[name]
    graph.remove(nodes)
    return parts


def absorb(graph: ir.Graph, other: ir.Graph) -> tuple[list[ir.Value], list[ir.Value]]:
    """Moves the nodes and initializers of `other` to the end of `graph`. Returns its inputs and outputs."""
    inputs, outputs, initializers, nodes = take_apart(other)
    for value in initializers:
        while value.name in graph.initializers:
            value.name = f"{value.name}'"
        graph.register_initializer(value)
    graph.extend(nodes)
    return inputs, outputs


def add_input(graph: ir.Graph, name: str, dtype: ir.DataType, *shape: int | str) -> ir.Value:
    graph.inputs.append(ir.val(name, dtype, shape))
    return graph.inputs[-1]


def remove_dead_nodes(graph: ir.Graph) -> None:
    """Removes the nodes whose results nothing uses, and the initializers that only they used."""
    for node in reversed(graph):
        if not any(value.uses() or value.is_graph_output() for value in node.outputs):
            graph.remove(node, safe=True)
    for name, value in list(graph.initializers.items()):
        if not (value.uses() or value.is_graph_input() or value.is_graph_output()):
            del graph.initializers[name]


def replace_output(graph: ir.Graph, output: ir.Value, by: ir.Value) -> None:
    """`by` takes over that graph output's place and name."""
    name = output.name
    taken = {value.name for node in graph for value in node.outputs}
    candidates = (f"{name}/before{number or ''}" for number in itertools.count())
    output.name = next(candidate for candidate in candidates if candidate not in taken)
    by.name = name
    graph.outputs[list(graph.outputs).index(output)] = by


def cast_output(graph: ir.Graph, output: ir.Value, dtype: ir.DataType) -> None:
    cast = ir.node("Cast", [output], {"to": dtype}, outputs=[ir.val("cast", dtype, output.shape)])
    graph.append(cast)
    replace_output(graph, output, cast.outputs[0])


def drop_cast(graph: ir.Graph, cast: ir.Node) -> None:
    """Removes a Cast that changes nothing. It stays where its input and its output both need their names."""
    source = cast.inputs[0]
    result = cast.outputs[0]
    assert source is not None
    if result.is_graph_output():
        if source.is_graph_output() or source.producer() is None:
            return
        source.type = result.type
        source.shape = result.shape
        replace_output(graph, result, source)
    result.replace_all_uses_with(source)
    graph.remove(cast, safe=True)
