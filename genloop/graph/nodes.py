"""Questions about nodes and values. None changes the graph."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import onnx_ir as ir


def nodes_of(graph: ir.Graph, kind: str) -> list[ir.Node]:
    return [node for node in graph if node.op_type == kind]


def input_at(node: ir.Node, index: int) -> ir.Value | None:
    """An optional input, or None where it is left out."""
    value = node.inputs[index] if index < len(node.inputs) else None
    return value if value is not None and value.name else None


def given(node: ir.Node) -> list[ir.Value]:
    """The node's inputs, without those that are left out."""
    return [value for value in node.inputs if value is not None and value.name]


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    return node.attributes[name].value if name in node.attributes else default


def constant(value: ir.Value | None) -> ir.TensorProtocol | None:
    """The tensor behind an initializer or a Constant node, unless a graph input can override it."""
    if value is None or value.is_graph_input():
        return None
    return ir.convenience.get_const_tensor(value)


def scalar(value: ir.Value | None) -> float | None:
    """The number in a constant that has only one."""
    tensor = constant(value)
    return float(tensor.numpy().item()) if tensor is not None and tensor.size == 1 else None


def integers(node: ir.Node, index: int) -> list[int]:
    """A constant input. Empty if there is none."""
    tensor = constant(input_at(node, index))
    return [] if tensor is None else list(map(int, tensor.numpy().ravel()))


def made_by(value: ir.Value | None, *kinds: str) -> ir.Node | None:
    """The node that computes `value`, if it is of one of those kinds."""
    node = None if value is None else value.producer()
    return node if node is not None and node.op_type in kinds else None


def both_orders(node: ir.Node | None, kind: str) -> list[tuple[ir.Value, ir.Value]]:
    """The two operands of a node of that kind, each way round."""
    if node is None or node.op_type != kind or len(node.inputs) != 2:
        return []
    first, second = node.inputs
    return [] if first is None or second is None else [(first, second), (second, first)]


def named(values: Iterable[ir.Value]) -> dict[str, ir.Value]:
    return {value.name: value for value in values if value.name}


def required_inputs(graph: ir.Graph) -> dict[str, ir.Value]:
    return named(value for value in graph.inputs if not value.is_initializer())


def downstream(graph: ir.Graph, starts: Iterable[ir.Value]) -> set[ir.Value]:
    """Those values, and all that are computed from their contents, as opposed to their shapes."""
    found = set(starts)
    for node in graph:
        if node.op_type not in ("Shape", "Size") and found.intersection(node.inputs):
            found.update(node.outputs)
    return found


class Projection(NamedTuple):
    inputs: int
    columns: int
    dtype: ir.DataType  # of what it reads and gives


def projection_of(node: ir.Node) -> Projection | None:
    """If this node multiplies by a constant matrix, and at most adds a bias."""
    if node.op_type == "MatMulNBits":
        scales = constant(node.inputs[2])
        dtype = given(node)[2].dtype if scales is None else scales.dtype
        return Projection(attribute(node, "K"), attribute(node, "N"), dtype or ir.DataType.FLOAT)
    if node.op_type not in ("MatMul", "Gemm") or attribute(node, "transA"):
        return None
    untransposed = before_transpose(node.inputs[1])
    weight = constant(untransposed or node.inputs[1])
    if weight is None or len(weight.shape) != 2 or (attribute(node, "alpha", 1), attribute(node, "beta", 1)) != (1, 1):
        return None
    inputs, columns = weight.shape.numpy()
    if bool(untransposed) != bool(attribute(node, "transB")):  # two transposes cancel out
        inputs, columns = columns, inputs
    return Projection(inputs, columns, weight.dtype)


def before_cast(value: ir.Value | None) -> ir.Value | None:
    """The input of the Cast that makes `value`, or else `value` itself."""
    cast = made_by(value, "Cast")
    return cast.inputs[0] if cast else value


def before_transpose(value: ir.Value | None) -> ir.Value | None:
    """What a matrix is the transpose of, as a tied head's is."""
    node = made_by(value, "Transpose")
    return node.inputs[0] if node and tuple(attribute(node, "perm", (1, 0))) == (1, 0) else None
