"""Rewrites operators into the plain forms that DirectML computes, and refuses those that have no such form.

That provider's GroupQueryAttention ignores most of its options in silence, the rotation of queries and keys among them.
"""

import itertools
from pathlib import Path

import onnx_ir as ir

from genloop.errors import DeviceError
from genloop.graph.analysis import borrows_cache
from genloop.graph.nodes import attribute, constant, given, input_at, made_by, named, nodes_of
from genloop.graph.surgery import add_input, substitute, writer_at

_ATTENTION = "GroupQueryAttention"
_PAST_KEY, _COSINES, _SINES, _POSITIONS = 3, 7, 8, 9  # its inputs
_GROUP_INDEX, _BIAS = 4, 5  # the inputs of a MatMulNBits


def plain_operators(graph: ir.Graph, positions: str = "position_ids", head_dim: int = 0) -> bool:
    """`positions` names the input that rotation reads. `head_dim` is for a graph whose cache does not declare it."""
    changed = False
    for node in list(graph.all_nodes()):
        if (node.domain, node.op_type) == ("", "Gelu"):
            _contrib_gelu(node)
            changed = True
        elif node.op_type == "MatMulNBits" and input_at(node, _BIAS):
            _add_bias_apart(node)
            changed = True
    for node in nodes_of(graph, _ATTENTION):
        size = head_dim or _declared_head_dim(node)
        if input_at(node, 1) is None:
            _unpack(node, size)
            changed = True
        if attribute(node, "do_rotary"):
            _rotate_apart(node, input_at(node, _POSITIONS) or _positions_input(graph, positions), size)
            changed = True
    return changed


def refuse_other_forms(graph: ir.Graph, path: Path, mask: str, *, in_place: bool) -> None:
    """For a decoder. `in_place` says whether its past and present can be one buffer."""
    faults = [_fault_of(node) for node in graph.all_nodes()]
    if nodes_of(graph, _ATTENTION):
        if not in_place:
            faults.append("a GroupQueryAttention whose past and present cannot be one buffer")
        if mask in named(graph.inputs):  # its width would have to be the cache's capacity
            faults.append(f"other uses of {mask} than the attention's lengths")
    fault = next(filter(None, faults), None)
    if fault:
        raise DeviceError(
            f"{path} has {fault}, which this device would compute wrongly. Use device='webgpu' or device='cpu'."
        )


def _fault_of(node: ir.Node) -> str | None:
    if node.op_type == "MatMulNBits" and input_at(node, _GROUP_INDEX):
        return "quantized weights in reordered groups (g_idx)"
    if node.op_type == "MultiHeadAttention" and attribute(node, "unidirectional"):
        return "a causal MultiHeadAttention"
    if node.op_type != _ATTENTION:
        return None
    if attribute(node, "softcap"):
        return "a soft cap on attention"
    if borrows_cache(node):
        return "layers that share their keys and values"
    has_later_inputs = any(input_at(node, index) for index in range(_POSITIONS + 1, len(node.inputs)))
    if has_later_inputs or attribute(node, "smooth_softmax", 0) > 0:
        return "attention with a bias, sinks, norms or scales of its own"
    return None


def _contrib_gelu(node: ir.Node) -> None:
    """ONNX's own Gelu has no kernel there."""
    kind = "FastGelu" if attribute(node, "approximate") == "tanh" else "Gelu"
    substitute(node.outputs[0], writer_at(node, "plain").op(kind, node.inputs[0]))
    _remove(node)


def _add_bias_apart(node: ir.Node) -> None:
    writer = writer_at(node, "plain")
    settings = {name: each.value for name, each in node.attributes.items()}
    operands = node.inputs[: _BIAS if input_at(node, _GROUP_INDEX) else _GROUP_INDEX]
    product = writer.op("MatMulNBits", *operands, **settings)
    substitute(node.outputs[0], writer.op("Add", product, node.inputs[_BIAS]))
    _remove(node)


def _remove(node: ir.Node) -> None:
    assert isinstance(node.graph, ir.Graph)
    node.graph.remove(node, safe=True)


def _declared_head_dim(node: ir.Node) -> int:
    past = input_at(node, _PAST_KEY)
    assert past is not None
    assert past.shape is not None
    size = past.shape[3]
    assert isinstance(size, int)
    return size


def _unpack(node: ir.Node, head_dim: int) -> None:
    """From one tensor that holds the queries, keys and values side by side, to three."""
    writer = writer_at(node, "unpack")
    packed = node.inputs[0]
    kv_width = attribute(node, "kv_num_heads") * head_dim
    bounds = itertools.accumulate([0, attribute(node, "num_heads") * head_dim, kv_width, kv_width])
    for index, (start, end) in enumerate(itertools.pairwise(bounds)):
        part = writer.op("Slice", packed, writer.integers(start), writer.integers(end), writer.integers(2))
        node.replace_input_with(index, part)


def _rotate_apart(node: ir.Node, positions: ir.Value, head_dim: int) -> None:
    writer = writer_at(node, "rotate")
    cosines = input_at(node, _COSINES)
    assert cosines is not None
    rotated_width = 2 * _table_width(cosines)
    for index, heads in enumerate(("num_heads", "kv_num_heads")):
        settings = {"interleaved": attribute(node, "rotary_interleaved", 0)}
        if rotated_width < head_dim:
            settings |= {"num_heads": attribute(node, heads), "rotary_embedding_dim": rotated_width}
        rotated = writer.op("RotaryEmbedding", node.inputs[index], positions, cosines, node.inputs[_SINES], **settings)
        node.replace_input_with(index, rotated)
    for index in range(_COSINES, min(_POSITIONS + 1, len(node.inputs))):
        node.replace_input_with(index, None)
    if len(given(node)) == _COSINES:
        node.resize_inputs(_COSINES)
    del node.attributes["do_rotary"]
    node.attributes.pop("rotary_interleaved", None)


def _positions_input(graph: ir.Graph, name: str) -> ir.Value:
    return named(graph.inputs).get(name) or add_input(graph, name, ir.DataType.INT64, "batch_size", "sequence_length")


def _table_width(cosines: ir.Value) -> int:
    """How many pairs of features are rotated. The table is a constant, an input, or picked by a long rope's If."""
    if switch := made_by(cosines, "If"):
        cosines = attribute(switch, "then_branch").outputs[cosines.index()]
    tensor = constant(cosines)
    shape = cosines.shape if tensor is None else tensor.shape
    if shape is None or not isinstance(shape[-1], int):
        raise DeviceError(
            "This graph computes its rotary tables, so it cannot be rewritten for this device. Use device='cpu'."
        )
    return shape[-1]
