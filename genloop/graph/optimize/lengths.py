"""Gives GroupQueryAttention its lengths as inputs of the graph."""

import onnx_ir as ir
from onnxruntime.capi import _pybind_state

from genloop.graph.analysis import borrows_cache
from genloop.graph.nodes import input_at, named, nodes_of
from genloop.graph.surgery import add_input, remove_dead_nodes
from genloop.manifest import LAST_POSITIONS, TOKEN_COUNTS, TOTAL_LENGTH, Manifest

_LAST_POSITIONS_INPUT, _TOTAL_LENGTH_INPUT = 5, 6  # of a GroupQueryAttention


def direct_lengths(graph: ir.Graph, manifest: Manifest) -> bool:
    """Replaces the mask by the two lengths that attention needs. A mask grows at each step, so it cannot stay bound."""
    mask = named(graph.inputs).get(manifest.names.mask)
    if mask is None or not _gives_only_lengths(mask):
        return False
    last = add_input(graph, LAST_POSITIONS, ir.DataType.INT32, "batch_size")
    total = add_input(graph, TOTAL_LENGTH, ir.DataType.INT32, 1)
    for node in nodes_of(graph, "GroupQueryAttention"):
        node.replace_input_with(_LAST_POSITIONS_INPUT, last)
        node.replace_input_with(_TOTAL_LENGTH_INPUT, total)
    remove_dead_nodes(graph)
    graph.inputs.remove(mask)
    return True


def _gives_only_lengths(mask: ir.Value) -> bool:
    """Whether the mask serves nothing but the attention's two length inputs."""
    waiting = [mask]
    seen = {mask}
    while waiting:
        value = waiting.pop()
        if value.is_graph_output():
            return False
        for node, index in value.uses():
            if node.graph is not mask.graph:
                return False
            if node.op_type != "GroupQueryAttention":
                waiting += [output for output in node.outputs if output not in seen]
                seen.update(node.outputs)
            elif index not in (_LAST_POSITIONS_INPUT, _TOTAL_LENGTH_INPUT):
                return False
    return True


def _counts_index() -> int | None:
    """Where this onnxruntime's GroupQueryAttention takes `query_seqlens`. Older releases have no such input."""
    for schema in _pybind_state.get_all_operator_schema():
        names = [formal.name for formal in schema.inputs]
        if schema.name == "GroupQueryAttention" and "query_seqlens" in names:
            return names.index("query_seqlens")
    return None


def ragged_batches(graph: ir.Graph) -> bool:
    """Lets the rows of a batch bring different numbers of tokens."""
    nodes = nodes_of(graph, "GroupQueryAttention")
    index = _counts_index()
    if not nodes or index is None or any(input_at(node, index) or borrows_cache(node) for node in nodes):
        return False
    counts = add_input(graph, TOKEN_COUNTS, ir.DataType.INT32, "batch_size")
    for node in nodes:
        node.resize_inputs(max(len(node.inputs), index + 1))
        node.replace_input_with(index, counts)
    return True
