"""Recognises the activations that a Linear step can apply."""

from typing import NamedTuple

import onnx_ir as ir

from genloop.graph.native.patterns import is_private
from genloop.graph.native.steps import Activation
from genloop.graph.nodes import attribute, both_orders, input_at, made_by

_KINDS = {
    "Gelu": Activation.GELU,
    "BiasGelu": Activation.GELU,
    "FastGelu": Activation.TANH_GELU,
    "QuickGelu": Activation.SWISH,
    "Swish": Activation.SWISH,
    "Relu": Activation.RELU,
}


class Activated(NamedTuple):
    kind: Activation
    x: ir.Value | None
    bias: ir.Value | None = None  # added to x first
    slope: float = 1.0
    uses: int = 1  # of x


def activation_of(node: ir.Node) -> Activated | None:
    if kind := _KINDS.get(node.op_type):
        if attribute(node, "approximate") == "tanh":
            kind = Activation.TANH_GELU
        slope = attribute(node, "alpha", 1.702 if node.op_type == "QuickGelu" else 1.0)
        return Activated(kind, node.inputs[0], input_at(node, 1), slope)
    for x, other in both_orders(node, "Mul"):
        if (sigmoid := made_by(other, "Sigmoid")) and sigmoid.inputs[0] is x and is_private(other):
            return Activated(Activation.SWISH, x, uses=2)
    return None
