"""Turns MultiHeadAttention without a mask or a cache into Unmasked steps, and joins any attention's projections."""

import onnx_ir as ir

from genloop.graph.native.matrices import side_by_side
from genloop.graph.native.patterns import is_private, plain_linear, width_of
from genloop.graph.native.steps import Attention, Linear, Unmasked, put_step, step_behind, step_of
from genloop.graph.nodes import attribute, input_at

_MAX_HEADS = 64
_MAX_HEAD_DIM = 128
_KNOWN = {"num_heads", "scale", "mask_filter_value", "unidirectional"}


def native_unmasked(graph: ir.Graph, node: ir.Node) -> None:
    if node.op_type != "MultiHeadAttention" or node.attributes.keys() - _KNOWN or attribute(node, "unidirectional"):
        return
    q, k, v, *others = (input_at(node, index) for index in range(max(len(node.inputs), 3)))
    heads = attribute(node, "num_heads", 0)
    if k is None or v is None or any(value is not None for value in others) or not 0 < heads <= _MAX_HEADS:
        return
    if not all(is_private(value, 0) for value in node.outputs[1:]):
        return
    width = width_of(q)
    query_step = step_behind(q)
    if k.shape is not None and len(k.shape) == 4:  # cross-attention's [batch, heads, frames, dim]
        dim = width // heads if width else width_of(k) or 0
        covered = k.dtype == ir.DataType.FLOAT and dim % 16 == 0
    else:
        dim = (width or 0) // heads
        covered = isinstance(query_step, Linear) and width_of(k) == width_of(v) == dim * heads == width
    if covered and 0 < dim <= _MAX_HEAD_DIM:
        # Beside int8 activations, 16 bits lose nothing.
        rounded = isinstance(query_step, Linear) and query_step.matrices[0].bits < 32
        put_step(graph, Unmasked(heads, rounded, attribute(node, "scale", 0.0)), [q, k, v], node.outputs[0])


def join_projections(graph: ir.Graph, node: ir.Node) -> None:
    """One product for queries, keys and values prepares its input once, and has the threads meet once."""
    if not isinstance(step_of(node), Attention | Unmasked):
        return
    products = [found for found in map(plain_linear, node.inputs[:3]) if found]
    if len(products) == 3 and len({(found.x, found.norm, found.matrix.form) for found in products}) == 1:
        joined = Linear((side_by_side([found.matrix for found in products]),), norm=products[0].norm)
        assert node.inputs[0] is not None
        product = put_step(graph, joined, [products[0].x], node.inputs[0])
        product.outputs[0].shape = None  # it is wider than the queries that it replaces
        node.replace_input_with(1, None)
        node.replace_input_with(2, None)
