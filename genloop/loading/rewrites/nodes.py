"""Small questions about nodes and values."""

from collections.abc import Iterable
from typing import Any

import onnx_ir as ir


def nodes_of(graph: ir.Graph, kind: str) -> list[ir.Node]:
    return [node for node in graph if node.op_type == kind]


def input_at(node: ir.Node, index: int) -> ir.Value | None:
    """An optional input, or None where it is left out."""
    value = node.inputs[index] if index < len(node.inputs) else None
    return value if value is not None and value.name else None


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    return node.attributes[name].value if name in node.attributes else default


def constant(value: ir.Value | None) -> ir.TensorProtocol | None:
    """The tensor behind an initializer or a Constant node, unless a graph input can override it."""
    if value is None or value.is_graph_input():
        return None
    return ir.convenience.get_const_tensor(value)


def add_input(graph: ir.Graph, name: str, dtype: ir.DataType, *shape: int | str) -> ir.Value:
    graph.inputs.append(ir.val(name, dtype, shape))
    return graph.inputs[-1]


def remove_dead_nodes(graph: ir.Graph) -> None:
    """And the initializers that only they used."""
    for node in reversed(graph):
        if not any(value.uses() or value.is_graph_output() for value in node.outputs):
            graph.remove(node, safe=True)
    for name, value in list(graph.initializers.items()):
        if not (value.uses() or value.is_graph_input() or value.is_graph_output()):
            del graph.initializers[name]


def named(values: Iterable[ir.Value]) -> dict[str, ir.Value]:
    return {value.name: value for value in values if value.name}


def required_inputs(graph: ir.Graph) -> dict[str, ir.Value]:
    return named(value for value in graph.inputs if not value.is_initializer())


def replace_output(graph: ir.Graph, output: ir.Value, by: ir.Value) -> None:
    """`by` takes over that graph output's place and name."""
    name = output.name
    taken = {value.name for node in graph for value in node.outputs}
    output.name = next(free for n in range(len(taken) + 1) if (free := f"{name}/before{n or ''}") not in taken)
    by.name = name
    graph.outputs[list(graph.outputs).index(output)] = by


def cast_output(graph: ir.Graph, output: ir.Value, dtype: ir.DataType) -> None:
    cast = ir.node("Cast", [output], {"to": dtype}, outputs=[ir.val("cast", dtype, output.shape)])
    graph.append(cast)
    replace_output(graph, output, cast.outputs[0])


def drop_cast(graph: ir.Graph, cast: ir.Node) -> None:
    """For one that changes nothing. It stays where its input and its output both need their names."""
    source, result = cast.inputs[0], cast.outputs[0]
    assert source is not None
    if result.is_graph_output():
        if source.is_graph_output() or source.producer() is None:
            return
        source.type, source.shape = result.type, result.shape
        replace_output(graph, result, source)
    result.replace_all_uses_with(source)
    graph.remove(cast, safe=True)
