"""Makes what the head reads an output."""

import onnx_ir as ir

from genloop.graph.nodes import constant, named
from genloop.manifest import HIDDEN_STATES, Manifest

_AFTER_THE_HEAD = {"Cast", "Identity", "Add", "Mul", "Div", "Tanh"}  # a bias, a scale or a soft cap


def head_of(logits: ir.Value) -> ir.Node | None:
    """The product that gives the logits."""
    node = logits.producer()
    while node is not None and node.op_type in _AFTER_THE_HEAD:
        varying = [value for value in node.inputs if value is not None and constant(value) is None]
        node = varying[0].producer() if len(varying) == 1 else None
    return node if node is not None and node.op_type in ("MatMul", "MatMulNBits") else None


def expose_hidden_states(graph: ir.Graph, manifest: Manifest) -> bool:
    logits = named(graph.outputs)[manifest.names.logits]
    head = head_of(logits)
    states = head.inputs[0] if head else None
    taken = named([*graph.inputs, *graph.initializers.values(), *(v for node in graph for v in node.outputs)])
    if head is None or states is None or states.is_graph_output() or states.producer() is None:
        return False
    if HIDDEN_STATES in taken and taken[HIDDEN_STATES] is not states:
        return False
    weights = [tensor.dtype for tensor in map(constant, head.inputs[1:3]) if tensor is not None]
    dtype = states.dtype or (weights[-1] if weights else logits.dtype if head is logits.producer() else None)
    if dtype is None:
        return False
    states.name, states.dtype, states.shape = HIDDEN_STATES, dtype, ir.Shape(["batch_size", "tokens", "hidden_size"])
    graph.outputs.append(states)
    return True
