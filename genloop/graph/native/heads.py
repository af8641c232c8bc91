"""Finds what is done to each head of the queries and keys on their way to attention: a norm, then a rotation."""

from typing import NamedTuple

import onnx_ir as ir

from genloop.graph.native.patterns import width_of
from genloop.graph.native.steps import Norm, Rowwise, step_of
from genloop.graph.nodes import attribute, constant, input_at, integers, made_by


class Rotation(NamedTuple):
    cos: ir.Value | None = None
    sin: ir.Value | None = None
    interleaved: bool = False


def is_table(value: ir.Value | None) -> bool:
    tensor = constant(value)
    return value is not None and (value.dtype if tensor is None else tensor.dtype) == ir.DataType.FLOAT


def before_rotation(value: ir.Value | None, heads: int, dim: int, positions: str) -> tuple[ir.Value | None, Rotation]:
    """Looks through a RotaryEmbedding that turns each token by its own position."""
    node = made_by(value, "RotaryEmbedding")
    if node is None:
        return value, Rotation()
    x, ids, cos, sin = (input_at(node, index) for index in ((0, 1, 2, 3) if node.domain else (0, 3, 1, 2)))
    if reshape := made_by(ids, "Reshape"):  # to [batch, tokens], or the operator would refuse it
        ids = reshape.inputs[0]
    turned, node_heads = attribute(node, "rotary_embedding_dim") or dim, attribute(node, "num_heads")
    exact = (
        ids is not None
        and ids.is_graph_input()
        and ids.name == positions
        and all(is_table(table) and 2 * _pairs(table) == turned <= dim for table in (cos, sin))
        and (node_heads == heads or (not node_heads and turned == dim))
        and attribute(node, "scale", 1.0) == 1
        and not attribute(node, "is_packed_batching")
    )
    return (x, Rotation(cos, sin, bool(attribute(node, "interleaved")))) if exact else (value, Rotation())


def before_norm(value: ir.Value | None, heads: int, dim: int) -> tuple[ir.Value | None, Norm | None]:
    """Looks through a Reshape into heads, a norm, and a Reshape back."""
    back = made_by(value, "Reshape")
    node = made_by(back.inputs[0], Rowwise.__name__) if back else None
    apart, step = made_by(node.inputs[0], "Reshape") if node else None, step_of(node)
    if not (back and node and apart and isinstance(step, Rowwise) and len(node.inputs) == 1):
        return value, None
    width, by_token = heads * dim, integers(apart, 1) in ([0, 0, heads, dim], [0, 0, -1, dim])
    exact = (
        width_of(apart.inputs[0]) == width
        and step.width == dim
        and (by_token or integers(apart, 1) == [0, -1, dim])
        and (integers(back, 1) == [0, -1, width] or (by_token and integers(back, 1) in ([0, 0, -1], [0, 0, width])))
    )
    return (apart.inputs[0], step.norm) if exact else (value, None)


def _pairs(table: ir.Value | None) -> int:
    tensor = constant(table)
    return (width_of(table) or 0) if tensor is None else tensor.shape.numpy()[-1]
