"""Gives attention its two lengths as inputs. A mask grows at each step, so it cannot stay bound."""

import onnx_ir as ir

from genloop.graph.nodes import named, nodes_of
from genloop.graph.surgery import add_input, remove_dead_nodes
from genloop.manifest import LAST_POSITIONS, TOTAL_LENGTH, Manifest


def direct_lengths(graph: ir.Graph, manifest: Manifest) -> bool:
    mask = named(graph.inputs).get(manifest.names.mask)
    if mask is None or not _gives_only_lengths(mask):
        return False
    last = add_input(graph, LAST_POSITIONS, ir.DataType.INT32, "batch_size")
    total = add_input(graph, TOTAL_LENGTH, ir.DataType.INT32, 1)
    for node in nodes_of(graph, "GroupQueryAttention"):
        node.replace_input_with(5, last)
        node.replace_input_with(6, total)
    remove_dead_nodes(graph)
    graph.inputs.remove(mask)
    return True


def _gives_only_lengths(mask: ir.Value) -> bool:
    """Whether the mask serves nothing but the attention's two length inputs."""
    waiting, seen = [mask], {mask}
    while waiting:
        value = waiting.pop()
        if value.is_graph_output():
            return False
        for node, index in value.uses():
            if node.graph is not mask.graph or (node.op_type == "GroupQueryAttention" and index not in (5, 6)):
                return False
            if node.op_type != "GroupQueryAttention":
                waiting += [output for output in node.outputs if output not in seen]
                seen.update(node.outputs)
    return True
