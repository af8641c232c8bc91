"""Computes logits only for the rows that are asked for.

After the last attention, every operator treats each token by itself. The wanted rows are gathered where that tail
begins, which spares the head and the last layer's feed-forward part for all the others.
"""

import onnx_ir as ir

from genloop.graph.nodes import attribute, constant, given, integers, named
from genloop.graph.optimize.hidden_states import head_of
from genloop.graph.surgery import add_input
from genloop.manifest import LOGIT_ROWS, Manifest

_MATMULS = {"MatMul", "MatMulNBits"}
_NORMS = {"SimplifiedLayerNormalization", "LayerNormalization", "RMSNormalization"}
_SKIP_NORMS = {"SkipSimplifiedLayerNormalization", "SkipLayerNormalization"}
_ELEMENTWISE = {"Add", "Sub", "Mul", "Div", "Cast", "Identity", "Sigmoid", "Tanh", "Gelu", "FastGelu", "QuickGelu"}
_ELEMENTWISE |= {"BiasGelu"}


def _varying(node: ir.Node) -> list[ir.Value]:
    return [value for value in given(node) if constant(value) is None]


def _treats_tokens_apart(node: ir.Node) -> bool:
    ranks = [len(tensor.shape) for tensor in map(constant, node.inputs) if tensor is not None]
    if node.op_type in _MATMULS:
        return _varying(node) == [node.inputs[0]] and (node.op_type == "MatMulNBits" or ranks == [2])
    if node.op_type in ("Slice", "Split"):
        axes = integers(node, 3) if node.op_type == "Slice" else [attribute(node, "axis", 0)]
        return _varying(node) == [node.inputs[0]] and axes in ([-1], [2])
    if node.op_type in _NORMS and attribute(node, "axis", -1) not in (-1, 2):
        return False
    return node.op_type in _NORMS | _SKIP_NORMS | _ELEMENTWISE and all(rank <= 1 for rank in ranks)


def _per_token_values(graph: ir.Graph, logits: ir.Value) -> set[ir.Value]:
    """The values that are sure to be `[batch, tokens, features]`."""
    head = head_of(logits) if logits.shape is not None and len(logits.shape) == 3 else None
    found = {value for value in head.inputs[:1] if value is not None} if head else set()
    for node in graph:
        if node.op_type == "GroupQueryAttention":
            found.add(node.outputs[0])
        elif node.op_type in _SKIP_NORMS and found.intersection(node.inputs[:2]):
            found.update([node.outputs[0], *node.outputs[3:]])
        elif _treats_tokens_apart(node) and found.intersection(_varying(node)):
            found.update(node.outputs if node.op_type == "Split" else node.outputs[:1])
    return found


def wanted_logit_rows(graph: ir.Graph, manifest: Manifest) -> bool:
    logits = named(graph.outputs)[manifest.names.logits]
    per_token = _per_token_values(graph, logits)
    presents = {present for _, present in manifest.names.cache + manifest.names.states}
    tail: dict[ir.Node, None] = {}
    for node in reversed(graph):
        # Further outputs may lie in the tail: they are read only from passes of one token.
        feeds_only_tail = all(
            value.name not in presents and all(user in tail for user in value.consumers()) for value in node.outputs
        )
        if feeds_only_tail and _treats_tokens_apart(node) and per_token.issuperset(_varying(node)):
            tail[node] = None
    if logits.producer() not in tail:
        return False

    rows = add_input(graph, LOGIT_ROWS, ir.DataType.INT64, 1, "logit_rows")
    gathered: dict[ir.Value, ir.Value] = {}
    for node in reversed(tail):
        for index, value in enumerate(node.inputs):
            if value is None or value not in per_token or value.producer() in tail:
                continue
            if value not in gathered:
                gathered[value] = ir.val(f"{value.name}/wanted_rows")
                flat = ir.node("Flatten", [value], {"axis": 2}, outputs=[ir.val(f"{value.name}/flat")])
                graph.insert_before(node, [flat, ir.node("Gather", [flat.outputs[0], rows], outputs=[gathered[value]])])
            node.replace_input_with(index, gathered[value])
        for value in node.outputs:
            value.shape = ir.Shape([1, "logit_rows", f"{value.name}_size"]) if value.is_graph_output() else None
    logits.shape = ir.Shape([1, "logit_rows", manifest.vocab_size])
    return True
