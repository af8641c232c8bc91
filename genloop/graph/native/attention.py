"""Turns every GroupQueryAttention into an Attention step on one cache tensor, or none of them."""

from typing import NamedTuple

import onnx_ir as ir

from genloop.graph.native.matrices import vector
from genloop.graph.native.patterns import width_of
from genloop.graph.native.steps import Attention, Norm, Rowwise, put_step, step_of
from genloop.graph.native.unmasked import join_projections
from genloop.graph.nodes import attribute, constant, input_at, integers, made_by, named, nodes_of
from genloop.graph.surgery import add_input, remove_dead_nodes
from genloop.manifest import CACHE, LAST_POSITIONS, PLACES, TABLES, TOTAL_LENGTH, Manifest

_MAX_HEAD_DIM = 512
# GroupQueryAttention's attributes that the step implements.
_HANDLED = {"num_heads", "kv_num_heads", "scale", "local_window_size", "do_rotary", "rotary_interleaved"}
_HANDLED |= {"qk_norm_epsilon"}
_NORM_INPUTS = (14, 15)  # the gains of the queries' and the keys' norms
# Its other attributes, with the values at which they do nothing.
_HARMLESS = {
    "softcap": (0,),
    "smooth_softmax": (-1, 0),
    "qk_output": (0,),
    "causal": (1,),
    "sliding_window_cache": (0,),
}


class Rotation(NamedTuple):
    """The tables of a rotary embedding, each [positions, rotated pairs], or None for no rotation."""

    cos: ir.Value | None = None
    sin: ir.Value | None = None
    interleaved: bool = False


def native_attention(graph: ir.Graph, manifest: Manifest) -> bool:
    nodes = nodes_of(graph, "GroupQueryAttention")
    kv_heads, dim = manifest.kv_heads, manifest.head_dim
    inputs = named(graph.inputs)
    if not nodes or dim % 16 or dim > _MAX_HEAD_DIM or 2 * len(nodes) != len(manifest.names.cache):
        return False
    if TOTAL_LENGTH not in inputs or not all(_is_covered(node, manifest) for node in nodes):
        return False

    for layer, node in enumerate(nodes):
        _put_attention(graph, node, layer, manifest)
        for present in node.outputs[1:3]:
            graph.outputs.remove(present)
    remove_dead_nodes(graph)
    for node in list(graph):
        join_projections(graph, node)
    remove_dead_nodes(graph)
    for name in (LAST_POSITIONS, TOTAL_LENGTH, *(past for past, _ in manifest.names.cache)):
        graph.inputs.remove(inputs[name])
    positions = inputs.get(manifest.names.positions)
    if positions is not None and not positions.uses():
        graph.inputs.remove(positions)
    add_input(graph, PLACES, ir.DataType.INT64, "tokens", 3)
    add_input(graph, TABLES, ir.DataType.INT64, "tables", "table_width")
    add_input(graph, CACHE, ir.DataType.UINT8, "blocks", len(nodes) * kv_heads, "block_size", "position_bytes")
    return True


def _put_attention(graph: ir.Graph, node: ir.Node, layer: int, manifest: Manifest) -> None:
    heads = attribute(node, "num_heads")
    kv_heads, dim = manifest.kv_heads, manifest.head_dim
    q, k, v = (input_at(node, index) for index in range(3))
    gains = [vector(input_at(node, index)) for index in _NORM_INPUTS]
    epsilon = attribute(node, "qk_norm_epsilon", 1e-6)
    q_norm, k_norm = (None if gain is None else Norm(gain, None, epsilon) for gain in gains)
    rotation = Rotation()
    if attribute(node, "do_rotary"):
        rotation = Rotation(input_at(node, 7), input_at(node, 8), bool(attribute(node, "rotary_interleaved")))
    if k is not None and not (q_norm or k_norm):  # each head's norm and rotation may be nodes of their own
        plain_q, q_rotation = _before_rotation(q, heads, dim, manifest.names.positions)
        plain_k, k_rotation = _before_rotation(k, kv_heads, dim, manifest.names.positions)
        if rotation.cos is None and q_rotation == k_rotation:
            q, k, rotation = plain_q, plain_k, q_rotation
        q, q_norm = _before_norm(q, heads, dim)
        k, k_norm = _before_norm(k, kv_heads, dim)
    step = Attention(
        heads=heads,
        kv_heads=kv_heads,
        window=max(attribute(node, "local_window_size", -1), 0),
        interleaved=rotation.interleaved,
        dim=dim,
        first_head=layer * kv_heads,
        scale=attribute(node, "scale") or dim**-0.5,
        q_norm=q_norm,
        k_norm=k_norm,
    )
    put_step(graph, step, [q, k, v, rotation.cos, rotation.sin], node.outputs[0])


def _is_covered(node: ir.Node, manifest: Manifest) -> bool:
    """Whether the Attention step computes all that this GroupQueryAttention does."""
    past = input_at(node, 3)
    gains = [input_at(node, index) for index in _NORM_INPUTS]
    return (
        past is not None
        and past.dtype == ir.DataType.FLOAT
        and attribute(node, "kv_num_heads") == manifest.kv_heads
        and attribute(node, "local_window_size") != 0
        and all(name in _HANDLED or attribute(node, name) in _HARMLESS.get(name, ()) for name in node.attributes)
        and (not attribute(node, "do_rotary") or all(_is_table(input_at(node, index)) for index in (7, 8)))
        and all(gain is None or vector(gain, manifest.head_dim) is not None for gain in gains)
        and all(input_at(node, index) is None for index in range(9, len(node.inputs)) if index not in _NORM_INPUTS)
        and not any(value.uses() for value in node.outputs[1:])
        and not any(value.name for value in node.outputs[3:])
    )


def _is_table(value: ir.Value | None) -> bool:
    tensor = constant(value)
    return value is not None and (value.dtype if tensor is None else tensor.dtype) == ir.DataType.FLOAT


def _before_rotation(value: ir.Value | None, heads: int, dim: int, positions: str) -> tuple[ir.Value | None, Rotation]:
    """Looks through a RotaryEmbedding that rotates each token by its own position."""
    node = made_by(value, "RotaryEmbedding")
    if node is None:
        return value, Rotation()
    order = (0, 1, 2, 3) if node.domain else (0, 3, 1, 2)  # onnxruntime's operator, or the standard one
    x, ids, cos, sin = (input_at(node, index) for index in order)
    if reshape := made_by(ids, "Reshape"):  # to [batch, tokens], or the operator would refuse it
        ids = reshape.inputs[0]
    rotated = attribute(node, "rotary_embedding_dim") or dim
    node_heads = attribute(node, "num_heads")
    exact = (
        ids is not None
        and ids.is_graph_input()
        and ids.name == positions
        and all(_is_table(table) and 2 * _pairs(table) == rotated <= dim for table in (cos, sin))
        and (node_heads == heads or (not node_heads and rotated == dim))
        and attribute(node, "scale", 1.0) == 1
        and not attribute(node, "is_packed_batching")
    )
    return (x, Rotation(cos, sin, bool(attribute(node, "interleaved")))) if exact else (value, Rotation())


def _before_norm(value: ir.Value | None, heads: int, dim: int) -> tuple[ir.Value | None, Norm | None]:
    """Looks through a Reshape into heads, a norm, and a Reshape back."""
    back = made_by(value, "Reshape")
    node = made_by(back.inputs[0], Rowwise.__name__) if back else None
    split = made_by(node.inputs[0], "Reshape") if node else None
    step = step_of(node)
    if not (back and node and split and isinstance(step, Rowwise) and len(node.inputs) == 1):
        return value, None
    width = heads * dim
    by_token = integers(split, 1) in ([0, 0, heads, dim], [0, 0, -1, dim])  # [batch, tokens, heads, dim]
    exact = (
        width_of(split.inputs[0]) == width
        and step.width == dim
        and (by_token or integers(split, 1) == [0, -1, dim])
        and (integers(back, 1) == [0, -1, width] or (by_token and integers(back, 1) in ([0, 0, -1], [0, 0, width])))
    )
    return (split.inputs[0], step.norm) if exact else (value, None)


def _pairs(table: ir.Value | None) -> int:
    tensor = constant(table)
    return (width_of(table) or 0) if tensor is None else tensor.shape.numpy()[-1]
