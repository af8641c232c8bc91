"""Lets the rows of a batch bring different numbers of tokens."""

import onnx_ir as ir
from onnxruntime.capi import _pybind_state

from genloop.graph.nodes import input_at, nodes_of
from genloop.graph.surgery import add_input
from genloop.manifest import TOKEN_COUNTS


def _counts_index() -> int | None:
    """Where this onnxruntime's GroupQueryAttention takes `query_seqlens`. Older releases have no such input."""
    for schema in _pybind_state.get_all_operator_schema():
        names = [formal.name for formal in schema.inputs]
        if schema.name == "GroupQueryAttention" and "query_seqlens" in names:
            return names.index("query_seqlens")
    return None


def ragged_batches(graph: ir.Graph) -> bool:
    nodes, index = nodes_of(graph, "GroupQueryAttention"), _counts_index()
    if not nodes or index is None or any(input_at(node, index) for node in nodes):
        return False
    counts = add_input(graph, TOKEN_COUNTS, ir.DataType.INT32, "batch_size")
    for node in nodes:
        node.resize_inputs(max(len(node.inputs), index + 1))
        node.replace_input_with(index, counts)
    return True
