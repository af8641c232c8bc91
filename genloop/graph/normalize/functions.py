"""Passes know an operator by its name, and a model's own function may have the same name and another meaning."""

import itertools

import onnx_ir as ir

_KNOWN_DOMAINS = ("", "com.microsoft")


def set_functions_apart(model: ir.Model) -> None:
    """Gives them names that no operator has."""
    own = {key: function for key, function in model.functions.items() if function.domain not in _KNOWN_DOMAINS}
    for node in itertools.chain(model.graph.all_nodes(), *(each.all_nodes() for each in model.functions.values())):
        if node.op_identifier() in own:
            node.op_type += "_function"
    for key, function in own.items():
        del model.functions[key]
        function.name += "_function"
    model.functions.update({function.identifier(): function for function in own.values()})
