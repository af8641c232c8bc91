"""Turns every GroupQueryAttention into an Attention step on one cache tensor, or none of them."""

import onnx_ir as ir

from genloop.graph.native.heads import Rotation, before_norm, before_rotation, is_table
from genloop.graph.native.matrices import vector
from genloop.graph.native.steps import Attention, Norm, put_step
from genloop.graph.native.unmasked import join_projections
from genloop.graph.nodes import attribute, input_at, named, nodes_of
from genloop.graph.surgery import add_input, remove_dead_nodes
from genloop.manifest import CACHE, LAST_POSITIONS, PLACES, TOTAL_LENGTH, Manifest

_MAX_HEAD_DIM = 512
_HANDLED = {"num_heads", "kv_num_heads", "scale", "local_window_size", "do_rotary", "rotary_interleaved"}
_HANDLED |= {"qk_norm_epsilon"}
_NORM_INPUTS = (14, 15)
_HARMLESS = {
    "softcap": (0,),
    "smooth_softmax": (-1, 0),
    "qk_output": (0,),
    "causal": (1,),
    "sliding_window_cache": (0,),
}


def native_attention(graph: ir.Graph, manifest: Manifest, cache_type: ir.DataType) -> bool:
    nodes, dim, kv_heads = nodes_of(graph, "GroupQueryAttention"), manifest.head_dim, manifest.kv_heads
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
    add_input(graph, PLACES, ir.DataType.INT64, "tokens", 2)
    add_input(graph, CACHE, cache_type, "rows", 2 * len(nodes) * kv_heads, "capacity", dim)
    return True


def _put_attention(graph: ir.Graph, node: ir.Node, layer: int, manifest: Manifest) -> None:
    heads, kv_heads, dim = attribute(node, "num_heads"), manifest.kv_heads, manifest.head_dim
    q, k, v = (input_at(node, index) for index in range(3))
    gains = [vector(input_at(node, index)) for index in _NORM_INPUTS]
    q_norm, k_norm = (None if g is None else Norm(g, None, attribute(node, "qk_norm_epsilon", 1e-6)) for g in gains)
    rotation = Rotation()
    if attribute(node, "do_rotary"):
        rotation = Rotation(input_at(node, 7), input_at(node, 8), bool(attribute(node, "rotary_interleaved")))
    if k is not None and not (q_norm or k_norm):
        plain_q, q_rotation = before_rotation(q, heads, dim, manifest.names.positions)
        plain_k, k_rotation = before_rotation(k, kv_heads, dim, manifest.names.positions)
        if rotation.cos is None and q_rotation == k_rotation:
            q, k, rotation = plain_q, plain_k, q_rotation
        (q, q_norm), (k, k_norm) = before_norm(q, heads, dim), before_norm(k, kv_heads, dim)
    step = Attention(
        heads=heads,
        kv_heads=kv_heads,
        window=max(attribute(node, "local_window_size", -1), 0),
        interleaved=rotation.interleaved,
        first_key_head=2 * layer * kv_heads,
        first_value_head=(2 * layer + 1) * kv_heads,
        scale=attribute(node, "scale") or dim**-0.5,
        q_norm=q_norm,
        k_norm=k_norm,
    )
    put_step(graph, step, [q, k, v, rotation.cos, rotation.sin], node.outputs[0])


def _is_covered(node: ir.Node, manifest: Manifest) -> bool:
    past, gains = input_at(node, 3), [input_at(node, index) for index in _NORM_INPUTS]
    return (
        past is not None
        and past.dtype == ir.DataType.FLOAT
        and attribute(node, "kv_num_heads") == manifest.kv_heads
        and attribute(node, "local_window_size") != 0
        and all(name in _HANDLED or attribute(node, name) in _HARMLESS.get(name, ()) for name in node.attributes)
        and (not attribute(node, "do_rotary") or all(is_table(input_at(node, index)) for index in (7, 8)))
        and all(gain is None or vector(gain, manifest.head_dim) is not None for gain in gains)
        and all(input_at(node, index) is None for index in range(9, len(node.inputs)) if index not in _NORM_INPUTS)
        and not any(value.uses() for value in node.outputs[1:])
        and not any(value.name for value in node.outputs[3:])
    )
