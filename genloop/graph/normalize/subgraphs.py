"""Passes on the graphs within a model: the branches of a merged decoder, and functions."""

import itertools

import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass

from genloop.graph.nodes import attribute, named
from genloop.graph.surgery import absorb, remove_dead_nodes, substitute, take_apart

_SWITCH = "use_cache_branch"
_KNOWN_DOMAINS = ("", "com.microsoft")


def unmerge(model: ir.Model, *, with_past: bool) -> bool:
    """A merged decoder is an If over two whole graphs: one for the first pass, and one that takes a past.

    Keeps one of the two. Returns whether the graph was merged.
    """
    graph = model.graph
    switch = named(graph.inputs).get(_SWITCH)
    if switch is None or [node.op_type for node in switch.consumers()] != ["If"]:
        return False
    choice = switch.consumers()[0]
    kept = attribute(choice, "then_branch")
    dropped = attribute(choice, "else_branch")
    if not with_past:
        kept, dropped = dropped, kept
    for node in list(dropped.all_nodes()):  # or they would still count as users of the weights
        node.resize_inputs(0)
    take_apart(dropped)
    _, branch_outputs = absorb(graph, kept)
    for old, new in zip(choice.outputs, branch_outputs, strict=True):
        substitute(old, new)
    graph.remove(choice, safe=True)
    graph.inputs.remove(switch)
    graph.sort()
    remove_dead_nodes(graph)
    for node in graph:  # what the branch declares of its values may hold only for the lengths that were traced
        for value in node.outputs:
            if not value.is_graph_output():
                value.shape = None
    NameFixPass()(model)
    return True


def set_functions_apart(model: ir.Model) -> None:
    """Gives a model's own functions names that no operator has.

    Passes know an operator by its name, and such a function may have the same name and another meaning.
    """
    own = {key: function for key, function in model.functions.items() if function.domain not in _KNOWN_DOMAINS}
    for node in itertools.chain(model.graph.all_nodes(), *(each.all_nodes() for each in model.functions.values())):
        if node.op_identifier() in own:
            node.op_type += "_function"
    for key, function in own.items():
        del model.functions[key]
        function.name += "_function"
    model.functions.update({function.identifier(): function for function in own.values()})
