"""A merged decoder is an If over two whole graphs: one for the first pass, and one that takes a past."""

import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass

from genloop.graph.nodes import attribute, named
from genloop.graph.surgery import absorb, remove_dead_nodes, substitute, take_apart

SWITCH = "use_cache_branch"


def unmerge(model: ir.Model, *, with_past: bool) -> bool:
    """Keeps one of the two. Returns whether the graph was merged."""
    graph = model.graph
    switch = named(graph.inputs).get(SWITCH)
    if switch is None or [node.op_type for node in switch.consumers()] != ["If"]:
        return False
    choice = switch.consumers()[0]
    kept, dropped = (attribute(choice, name) for name in ("then_branch", "else_branch")[:: 1 if with_past else -1])
    for node in list(dropped.all_nodes()):  # or they would still count as users of the weights
        node.resize_inputs(0)
    take_apart(dropped)
    for result, made in zip(choice.outputs, absorb(graph, kept)[1], strict=True):
        substitute(result, made)
    graph.remove(choice, safe=True)
    graph.inputs.remove(switch)
    graph.sort()
    remove_dead_nodes(graph)
    for node in graph:  # what the branch declares of its values may hold only for the lengths that were traced
        for value in node.outputs:
            value.shape = value.shape if value.is_graph_output() else None
    NameFixPass()(model)
    return True
