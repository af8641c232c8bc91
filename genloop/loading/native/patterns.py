"""Questions that the folds share."""

from typing import NamedTuple

import onnx_ir as ir

from genloop.loading.native.matrices import Matrix
from genloop.loading.native.steps import Linear, Norm, step_behind
from genloop.loading.rewrites.nodes import constant, input_at


class Product(NamedTuple):
    matrix: Matrix
    x: ir.Value
    norm: Norm | None


def is_private(value: ir.Value, users: int = 1) -> bool:
    """Whether only the pattern at hand uses it."""
    return not value.is_graph_output() and len(value.uses()) == users


def plain_linear(value: ir.Value | None, users: int = 1) -> Product | None:
    """The step behind a private value, if nothing follows its product but a bias."""
    step, node = step_behind(value), None if value is None else value.producer()
    if value is None or node is None or not isinstance(step, Linear) or not is_private(value, users):
        return None
    if step.activation or len(step.matrices) > 1 or len(node.inputs) > 1 or node.inputs[0] is None:
        return None
    return Product(step.matrices[0], node.inputs[0], step.norm)


def columns_of(value: ir.Value | None) -> int | None:
    """The size of the last axis, where it is known."""
    if isinstance(step := step_behind(value), Linear):
        return step.matrices[0].columns
    size = value.shape[-1] if value is not None and value.shape else None
    return size if isinstance(size, int) else None


def both_orders(node: ir.Node | None, kind: str) -> list[tuple[ir.Value, ir.Value]]:
    """The two operands of a node of that kind, each way round."""
    if node is None or node.op_type != kind or len(node.inputs) != 2:
        return []
    first, second = node.inputs
    return [] if first is None or second is None else [(first, second), (second, first)]


def integers(node: ir.Node, index: int) -> list[int]:
    """A constant input. Empty if there is none."""
    tensor = constant(input_at(node, index))
    return [] if tensor is None else list(map(int, tensor.numpy().ravel()))


def is_last_axis(axis: int, value: ir.Value) -> bool:
    return axis == -1 or (value.shape is not None and axis == len(value.shape) - 1)
