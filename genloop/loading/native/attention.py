"""Turns every GroupQueryAttention into an Attention step on one cache tensor, or none of them."""

import onnx_ir as ir

from genloop.loading.manifest import CACHE, LAST_POSITIONS, PLACES, TOTAL_LENGTH, Manifest
from genloop.loading.native.steps import Attention, put_step
from genloop.loading.rewrites.nodes import add_input, attribute, constant, input_at, nodes_of, remove_dead_nodes

_MAX_HEAD_DIM = 512
_HANDLED = {"num_heads", "kv_num_heads", "scale", "local_window_size", "do_rotary", "rotary_interleaved"}
_HARMLESS = {
    "softcap": (0,),
    "smooth_softmax": (-1, 0),
    "qk_output": (0,),
    "causal": (1,),
    "sliding_window_cache": (0,),
}


def native_attention(graph: ir.Graph, manifest: Manifest, cache_type: ir.DataType) -> bool:
    nodes, dim, kv_heads = nodes_of(graph, "GroupQueryAttention"), manifest.head_dim, manifest.kv_heads
    inputs = {value.name: value for value in graph.inputs}
    if dim % 16 or dim > _MAX_HEAD_DIM or 2 * len(nodes) != len(manifest.names.cache):
        return False
    if TOTAL_LENGTH not in inputs or not all(_is_covered(node, manifest) for node in nodes):
        return False

    for layer, node in enumerate(nodes):
        step = Attention(
            heads=attribute(node, "num_heads"),
            kv_heads=kv_heads,
            window=max(attribute(node, "local_window_size", -1), 0),
            interleaved=bool(attribute(node, "rotary_interleaved")),
            first_key_head=2 * layer * kv_heads,
            first_value_head=(2 * layer + 1) * kv_heads,
            scale=attribute(node, "scale") or dim**-0.5,
        )
        tables = [input_at(node, index) if attribute(node, "do_rotary") else None for index in (7, 8)]
        put_step(graph, step, [*(input_at(node, index) for index in range(3)), *tables], node.outputs[0])
        for present in node.outputs[1:3]:
            graph.outputs.remove(present)
    remove_dead_nodes(graph)
    for name in (LAST_POSITIONS, TOTAL_LENGTH, *(past for past, _ in manifest.names.cache)):
        graph.inputs.remove(inputs[name])
    add_input(graph, PLACES, ir.DataType.INT64, "tokens", 2)
    add_input(graph, CACHE, cache_type, "rows", 2 * len(nodes) * kv_heads, "capacity", dim)
    return True


def _is_covered(node: ir.Node, manifest: Manifest) -> bool:
    past, tables = input_at(node, 3), [constant(input_at(node, index)) for index in (7, 8)]
    return (
        past is not None
        and past.dtype == ir.DataType.FLOAT
        and attribute(node, "kv_num_heads") == manifest.kv_heads
        and attribute(node, "local_window_size") != 0
        and all(name in _HANDLED or attribute(node, name) in _HARMLESS.get(name, ()) for name in node.attributes)
        and (not attribute(node, "do_rotary") or all(t is not None and t.dtype == ir.DataType.FLOAT for t in tables))
        and all(input_at(node, index) is None for index in range(9, len(node.inputs)))
        and not any(value.uses() for value in node.outputs[1:])
        and not any(value.name for value in node.outputs[3:])
    )
