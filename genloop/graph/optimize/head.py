"""Passes on the end of a decoder: hidden states as an output, and logits for only some rows."""

import onnx_ir as ir

from genloop.graph.nodes import attribute, constant, downstream, given, integers, named
from genloop.graph.surgery import add_input
from genloop.manifest import HIDDEN_STATES, LOGIT_ROWS, TAIL_AXIS, TAIL_ROWS, Manifest

_AFTER_THE_HEAD = {"Cast", "Identity", "Add", "Mul", "Div", "Tanh"}  # a bias, a scale or a soft cap
_MATMULS = {"MatMul", "MatMulNBits"}
_NORMS = {"SimplifiedLayerNormalization", "LayerNormalization", "RMSNormalization"}
SKIP_NORMS = {"SkipSimplifiedLayerNormalization", "SkipLayerNormalization"}
_ELEMENTWISE = {"Add", "Sub", "Mul", "Div", "Cast", "Identity", "Sigmoid", "Tanh", "Gelu", "FastGelu", "QuickGelu"}
_ELEMENTWISE |= {"BiasGelu"}


def head_of(logits: ir.Value) -> ir.Node | None:
    """The LM head: the product that gives the logits."""
    node = logits.producer()
    while node is not None and node.op_type in _AFTER_THE_HEAD:
        varying = [value for value in node.inputs if value is not None and constant(value) is None]
        node = varying[0].producer() if len(varying) == 1 else None
    return node if node is not None and node.op_type in ("MatMul", "MatMulNBits") else None


def expose_hidden_states(graph: ir.Graph, manifest: Manifest) -> bool:
    """Makes the LM head's input an output of the graph."""
    logits = named(graph.outputs)[manifest.names.logits]
    head = head_of(logits)
    states = head.inputs[0] if head else None
    if head is None or states is None or states.is_graph_output() or states.producer() is None:
        return False
    taken = named([*graph.inputs, *graph.initializers.values(), *(value for node in graph for value in node.outputs)])
    if HIDDEN_STATES in taken and taken[HIDDEN_STATES] is not states:
        return False
    dtype = states.dtype or _input_type(head, logits)
    if dtype is None:
        return False
    states.name = HIDDEN_STATES
    states.dtype = dtype
    states.shape = ir.Shape(["batch_size", "tokens", "hidden_size"])
    graph.outputs.append(states)
    return True


def _input_type(head: ir.Node, logits: ir.Value) -> ir.DataType | None:
    """What the head reads has the type of a MatMul's weight, of a MatMulNBits' scales, or of the head's result."""
    weights = [tensor for tensor in map(constant, head.inputs[1:3]) if tensor is not None]
    if weights:
        return weights[-1].dtype
    return logits.dtype if head is logits.producer() else None


def _varying(node: ir.Node) -> list[ir.Value]:
    return [value for value in given(node) if constant(value) is None]


def _is_tokenwise(node: ir.Node) -> bool:
    """Whether each token's result depends on that token alone."""
    ranks = [len(tensor.shape) for tensor in map(constant, node.inputs) if tensor is not None]
    if node.op_type in _MATMULS:
        return _varying(node) == [node.inputs[0]] and (node.op_type == "MatMulNBits" or ranks == [2])
    if node.op_type in ("Slice", "Split"):
        axes = integers(node, 3) if node.op_type == "Slice" else [attribute(node, "axis", 0)]
        return _varying(node) == [node.inputs[0]] and axes in ([-1], [2])
    if node.op_type in _NORMS and attribute(node, "axis", -1) not in (-1, 2):
        return False
    return node.op_type in _NORMS | SKIP_NORMS | _ELEMENTWISE and all(rank <= 1 for rank in ranks)


def _per_token_values(graph: ir.Graph, logits: ir.Value) -> set[ir.Value]:
    """The values that are sure to be `[batch, tokens, features]`."""
    head = head_of(logits) if logits.shape is not None and len(logits.shape) == 3 else None
    found = {value for value in head.inputs[:1] if value is not None} if head else set()
    for node in graph:
        if node.op_type == "GroupQueryAttention":
            found.add(node.outputs[0])
        elif node.op_type in SKIP_NORMS and found.intersection(node.inputs[:2]):
            found.update([node.outputs[0], *node.outputs[3:]])
        elif _is_tokenwise(node) and found.intersection(_varying(node)):
            found.update(node.outputs if node.op_type == "Split" else node.outputs[:1])
    return found


def wanted_logit_rows(graph: ir.Graph, manifest: Manifest) -> bool:
    """Computes logits only for the rows that the new inputs TAIL_ROWS and LOGIT_ROWS name.

    After the last attention, every operator treats each token by itself. The wanted rows are gathered where that tail
    begins, which spares the head and the last layer's feed-forward part for all the others. They are gathered again
    before the head, for the rows whose other outputs alone are wanted.
    """
    logits = named(graph.outputs)[manifest.names.logits]
    per_token = _per_token_values(graph, logits)
    presents = {present for _, present in manifest.names.cache + manifest.names.states}
    tail: dict[ir.Node, None] = {}  # an ordered set, from the last node back
    for node in reversed(graph):
        # Further outputs may lie in the tail: they then have only its rows.
        feeds_only_tail = all(
            value.name not in presents and all(user in tail for user in value.consumers()) for value in node.outputs
        )
        if feeds_only_tail and _is_tokenwise(node) and per_token.issuperset(_varying(node)):
            tail[node] = None
    if logits.producer() not in tail:
        return False

    rows = add_input(graph, TAIL_ROWS, ir.DataType.INT64, 1, TAIL_AXIS)
    gathered: dict[ir.Value, ir.Value] = {}
    for node in reversed(tail):
        for index, value in enumerate(node.inputs):
            if value is None or value not in per_token or value.producer() in tail:
                continue
            if value not in gathered:
                gathered[value] = _gather_rows(graph, value, rows, node)
            node.replace_input_with(index, gathered[value])
        for value in node.outputs:
            value.shape = ir.Shape([1, TAIL_AXIS, f"{value.name}_size"]) if value.is_graph_output() else None
    logits.shape = ir.Shape([1, TAIL_AXIS, manifest.vocab_size])

    head = head_of(logits)
    if head is not None and head in tail and downstream(graph, head.outputs).intersection(graph.outputs) == {logits}:
        states = given(head)[0]
        rows = add_input(graph, LOGIT_ROWS, ir.DataType.INT64, 1, "logit_rows")
        head.replace_input_with(0, _gather_rows(graph, states, rows, head))
        logits.shape = ir.Shape([1, "logit_rows", manifest.vocab_size])
    return True


def _gather_rows(graph: ir.Graph, value: ir.Value, rows: ir.Value, before: ir.Node) -> ir.Value:
    """From `[batch, tokens, features]` to `[1, rows, features]`."""
    flat = ir.node("Flatten", [value], {"axis": 2}, outputs=[ir.val(f"{value.name}/flat")])
    gather = ir.node("Gather", [flat.outputs[0], rows], outputs=[ir.val(f"{value.name}/wanted_rows")])
    graph.insert_before(before, [flat, gather])
    return gather.outputs[0]
