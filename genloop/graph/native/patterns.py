"""Questions about values that several of the native passes ask."""

from typing import NamedTuple

import onnx_ir as ir

from genloop.graph.native.matrices import Matrix
from genloop.graph.native.steps import Linear, Norm, step_behind


class Product(NamedTuple):
    """`norm(x) @ matrix`"""

    matrix: Matrix
    x: ir.Value
    norm: Norm | None


def is_private(value: ir.Value, users: int = 1) -> bool:
    """Whether it has exactly that many uses, which the pattern at hand accounts for, and is no graph output."""
    return not value.is_graph_output() and len(value.uses()) == users


def plain_linear(value: ir.Value | None, users: int = 1) -> Product | None:
    """The step behind a private value, if nothing follows its product but a bias."""
    step = step_behind(value)
    node = None if value is None else value.producer()
    if value is None or node is None or not isinstance(step, Linear) or not is_private(value, users):
        return None
    if step.activation or len(step.matrices) > 1 or len(node.inputs) > 1 or node.inputs[0] is None:
        return None
    return Product(step.matrices[0], node.inputs[0], step.norm)


def width_of(value: ir.Value | None) -> int | None:
    """The size of the last axis, where it is known."""
    step = step_behind(value)
    if isinstance(step, Linear):
        return step.matrices[0].columns
    size = value.shape[-1] if value is not None and value.shape else None
    return size if isinstance(size, int) else None


def is_last_axis(axis: int, value: ir.Value) -> bool:
    return axis == -1 or (value.shape is not None and axis == len(value.shape) - 1)
