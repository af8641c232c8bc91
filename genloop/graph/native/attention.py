"""Turns each GroupQueryAttention that the kernel covers into an Attention step. Heads of one size share a cache."""

from typing import NamedTuple

import onnx_ir as ir

from genloop.graph.analysis import borrows_cache
from genloop.graph.native.matrices import vector
from genloop.graph.native.patterns import width_of
from genloop.graph.native.steps import Attention, Norm, Rowwise, put_step, step_of
from genloop.graph.native.unmasked import join_projections
from genloop.graph.nodes import attribute, constant, input_at, integers, made_by, named, nodes_of
from genloop.graph.surgery import add_input, remove_dead_nodes
from genloop.manifest import LAST_POSITIONS, PLACES, TABLES, TOTAL_LENGTH, Manifest, native_cache_name

_MAX_HEAD_DIM = 512
# GroupQueryAttention's attributes that the step implements.
_HANDLED = {"num_heads", "kv_num_heads", "scale", "local_window_size", "do_rotary", "rotary_interleaved"}
_HANDLED |= {"qk_norm_epsilon"}
_NORM_INPUTS = _Q_GAIN, _K_GAIN = 14, 15  # the gains of the queries' and the keys' norms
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


class _Group(NamedTuple):
    """The nodes that read one layer's keys and values. The first one writes them, and any others borrow them."""

    nodes: list[ir.Node]
    kv_heads: int
    dim: int


def native_attention(graph: ir.Graph, manifest: Manifest) -> list[list[int]]:
    """Returns the number of heads and their size, for each cache tensor that the graph has gained."""
    inputs = named(graph.inputs)
    groups = _covered_groups(graph, manifest)
    covers_all = sum(len(group.nodes) for group in groups) == len(nodes_of(graph, "GroupQueryAttention"))
    if not groups or (covers_all and TOTAL_LENGTH not in inputs):  # tokens that lie side by side have no mask
        return []

    heads: dict[int, int] = {}  # by size
    pasts = [str(past.name) for group in groups for past in group.nodes[0].inputs[3:5] if past]
    for group in groups:
        first_head = heads.setdefault(group.dim, 0)
        heads[group.dim] += group.kv_heads
        _put_group(graph, group, native_cache_name(list(heads).index(group.dim)), first_head, manifest.names.positions)
        for present in group.nodes[0].outputs[1:3]:
            graph.outputs.remove(present)
    remove_dead_nodes(graph)
    for node in list(graph):
        join_projections(graph, node)
    remove_dead_nodes(graph)
    for name in (LAST_POSITIONS, TOTAL_LENGTH, manifest.names.positions, *pasts):
        if name in inputs and not inputs[name].uses():
            graph.inputs.remove(inputs[name])
    add_input(graph, PLACES, ir.DataType.INT64, "tokens", 3)
    add_input(graph, TABLES, ir.DataType.INT64, "tables", "table_width")
    for index, (dim, count) in enumerate(heads.items()):
        add_input(graph, native_cache_name(index), ir.DataType.UINT8, "blocks", count, "block_size", f"bytes_of_{dim}")
    return [[count, dim] for dim, count in heads.items()]


def _covered_groups(graph: ir.Graph, manifest: Manifest) -> list[_Group]:
    shapes = dict(zip((past for past, _ in manifest.names.cache), manifest.cache_shapes, strict=True))
    groups = []
    for node in nodes_of(graph, "GroupQueryAttention"):
        keys, values = (input_at(node, index) for index in (3, 4))
        if keys is None or values is None or keys.dtype != ir.DataType.FLOAT:
            continue
        shape = shapes.get(str(keys.name))
        if shape is None or shape != shapes.get(str(values.name)):
            continue
        group = _Group([node, *filter(borrows_cache, node.outputs[1].consumers())], *shape)
        if all(_is_covered(each, group) for each in group.nodes):
            groups.append(group)
    return groups


def _put_group(graph: ir.Graph, group: _Group, cache: str, first_head: int, positions: str) -> None:
    """A borrower's step stores the writer's keys and values once more, so the kernel needs no other form for it."""
    nodes, kv_heads, dim = group
    writer = nodes[0]
    k = input_at(writer, 1)
    v = input_at(writer, 2)
    queries = {node: input_at(node, 0) for node in nodes}
    k_norm = _own_norm(writer, _K_GAIN)
    rotation = _own_rotation(writer)

    # Each head's norm and rotation may be nodes of their own.
    may_look_back = k is not None and not any(input_at(node, index) for node in nodes for index in _NORM_INPUTS)
    if may_look_back and rotation.cos is None:
        plain_k, k_rotation = _before_rotation(k, kv_heads, dim, positions)
        plain = {node: _before_rotation(q, attribute(node, "num_heads"), dim, positions) for node, q in queries.items()}
        if all(q_rotation == k_rotation for _, q_rotation in plain.values()):
            queries = {node: q for node, (q, _) in plain.items()}
            k = plain_k
            rotation = k_rotation
    if may_look_back:
        k, k_norm = _before_norm(k, kv_heads, dim)

    for node, q in queries.items():
        heads = attribute(node, "num_heads")
        q, q_norm = _before_norm(q, heads, dim) if may_look_back else (q, _own_norm(node, _Q_GAIN))
        step = Attention(
            heads=heads,
            kv_heads=kv_heads,
            window=max(attribute(node, "local_window_size", -1), 0),
            interleaved=rotation.interleaved,
            dim=dim,
            first_head=first_head,
            scale=attribute(node, "scale") or dim**-0.5,
            q_norm=q_norm,
            k_norm=k_norm,
            cache=cache,
        )
        put_step(graph, step, [q, k, v, rotation.cos, rotation.sin], node.outputs[0])


def _own_norm(node: ir.Node, index: int) -> Norm | None:
    gain = vector(input_at(node, index))
    return None if gain is None else Norm(gain, None, attribute(node, "qk_norm_epsilon", 1e-6))


def _own_rotation(node: ir.Node) -> Rotation:
    if not attribute(node, "do_rotary"):
        return Rotation()
    return Rotation(input_at(node, 7), input_at(node, 8), bool(attribute(node, "rotary_interleaved")))


def _is_covered(node: ir.Node, group: _Group) -> bool:
    """Whether the Attention step computes all that this GroupQueryAttention does."""
    writer = group.nodes[0]
    gains = [input_at(node, index) for index in _NORM_INPUTS]
    return (
        group.dim % 16 == 0
        and group.dim <= _MAX_HEAD_DIM
        and attribute(node, "kv_num_heads") == group.kv_heads
        and attribute(node, "local_window_size") != 0
        and all(name in _HANDLED or attribute(node, name) in _HARMLESS.get(name, ()) for name in node.attributes)
        and (not attribute(node, "do_rotary") or all(_is_table(input_at(node, index)) for index in (7, 8)))
        and all(gain is None or vector(gain, group.dim) is not None for gain in gains)
        and all(input_at(node, index) is None for index in range(9, len(node.inputs)) if index not in _NORM_INPUTS)
        and all(user in group.nodes for value in node.outputs[1:] for user in value.consumers())
        and not any(value.name for value in node.outputs[3:])
        and (node is writer or (input_at(writer, 1) is not None and _own_rotation(node) == _own_rotation(writer)))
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
