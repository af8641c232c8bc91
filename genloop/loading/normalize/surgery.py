"""Adding nodes to a graph, moving them between graphs, and following what depends on what."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from genloop.loading.rewrites.nodes import constant, replace_output

_CONTRIB = {"GroupQueryAttention", "MultiHeadAttention", "MatMulNBits", "Gelu", "FastGelu"}
_CONTRIB |= {"SkipSimplifiedLayerNormalization", "SkipLayerNormalization"}


class Mismatch(Exception):
    """A graph is not what a pass needs. The message says why, as a clause about the model."""


class Writer:
    """Puts nodes ahead of `before`, or at the end. Their names begin with `stem`, which no other writer may share."""

    def __init__(self, graph: ir.Graph, stem: str, before: ir.Node | None = None) -> None:
        self._graph, self._stem, self._before, self._count = graph, stem, before, 0

    def op(self, kind: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        return self.node(kind, inputs, attributes, 1)[0]

    def node(
        self, kind: str, inputs: Sequence[ir.Value | None], attributes: dict[str, Any], outputs: int
    ) -> list[ir.Value]:
        results, domain = [ir.val(self._name()) for _ in range(outputs)], "com.microsoft" * (kind in _CONTRIB)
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
    """For what takes the place of that node."""
    assert isinstance(node.graph, ir.Graph)
    return Writer(node.graph, f"{node.outputs[0].name}/{purpose}", node)


def substitute(old: ir.Value, new: ir.Value) -> None:
    """A graph output keeps its name and type, and any value what was observed of it."""
    new.meta.update(old.meta)
    graph = old.graph
    if old.is_graph_output() and isinstance(graph, ir.Graph):
        if new.is_graph_output() or new.producer() is None:
            new = Writer(graph, f"{old.name}/copy").op("Identity", new)
            graph.sort()
        new.type, new.shape = old.type, old.shape
        replace_output(graph, old, new)
    old.replace_all_uses_with(new)


def take_apart(graph: ir.Graph) -> tuple[list[ir.Value], list[ir.Value], list[ir.Value], list[ir.Node]]:
    """Empties a graph. Returns its inputs, outputs, initializers and nodes, which another graph can then take."""
    parts = list(graph.inputs), list(graph.outputs), list(graph.initializers.values()), list(graph)
    while graph.inputs:
        graph.inputs.pop()
    while graph.outputs:
        graph.outputs.pop()
    for name in list(graph.initializers):
        del graph.initializers[name]
    graph.remove(parts[3])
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


def given(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None and value.name]


def downstream(graph: ir.Graph, starts: Iterable[ir.Value]) -> set[ir.Value]:
    """Those values, and all that are computed from their contents, as opposed to their shapes."""
    found = set(starts)
    for node in graph:
        if node.op_type not in ("Shape", "Size") and found.intersection(node.inputs):
            found.update(node.outputs)
    return found


def made_by(value: ir.Value | None, *kinds: str) -> ir.Node | None:
    node = None if value is None else value.producer()
    return node if node is not None and node.op_type in kinds else None


def scalar(value: ir.Value | None) -> float | None:
    """The number in a constant that has only one."""
    tensor = constant(value)
    return float(tensor.numpy().item()) if tensor is not None and tensor.size == 1 else None
