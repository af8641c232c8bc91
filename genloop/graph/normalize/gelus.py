"""GELU is spelt in many ways. Any run of arithmetic on one value that draws its curve becomes one node."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from genloop.graph.nodes import constant, given, scalar
from genloop.graph.surgery import remove_dead_nodes, substitute, writer_at

_X = np.concatenate([np.linspace(-8, 8, 161), [-1e4, -100, 100, 1e4]])
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Pow": np.power,
    "Tanh": np.tanh,
    "Erf": np.vectorize(math.erf),
}
_CURVES = {
    "Gelu": _X / 2 * (1 + _ARITHMETIC["Erf"](_X / math.sqrt(2))),
    "FastGelu": _X / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (_X + 0.044715 * _X**3))),
}


def fuse_gelus(graph: ir.Graph) -> None:
    curves: dict[ir.Value, tuple[ir.Value, NDArray[np.float64]]] = {}  # as a function of which value, and its graph
    for node in [node for node in graph if node.op_type in _ARITHMETIC]:
        operands = [_number(value) or curves.get(value, (value, _X)) for value in given(node)]
        origins = {operand[0] for operand in operands if isinstance(operand, tuple)}
        if len(origins) != 1:
            continue
        with np.errstate(all="ignore"):
            curve = _ARITHMETIC[node.op_type](*(each[1] if isinstance(each, tuple) else each for each in operands))
        x = origins.pop()
        curves[node.outputs[0]] = x, curve
        for kind, wanted in _CURVES.items():
            if np.allclose(curve, wanted, rtol=1e-6, atol=1e-6):
                substitute(node.outputs[0], writer_at(node, "gelu").op(kind, x))
    remove_dead_nodes(graph)


def _number(value: ir.Value) -> float | None:
    tensor = constant(value)
    return scalar(value) if tensor is not None and len(tensor.shape) <= 1 else None
