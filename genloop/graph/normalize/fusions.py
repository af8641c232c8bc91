"""Replaces what tracing spells out by single operators: norms, residual sums, GELU and cuts into columns."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from genloop.graph.nodes import attribute, both_orders, constant, given, input_at, made_by, nodes_of, scalar
from genloop.graph.normalize.shapes import observation_of, seen_integers, token_width
from genloop.graph.surgery import remove_dead_nodes, substitute, writer_at

RMS_NORM = "SimplifiedLayerNormalization"
# `fuse_gelus` evaluates arithmetic at these points, and compares the result with each of _CURVES.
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


def standard_rms_norms(graph: ir.Graph) -> None:
    """onnxruntime's older name for the same operator is the one that later passes know."""
    for node in nodes_of(graph, "RMSNormalization"):
        gain = constant(node.inputs[1])
        if gain is not None and len(gain.shape) == 1 and gain.size > 1 and attribute(node, "axis", -1) == -1:
            node.op_type = RMS_NORM


def fuse_norms(graph: ir.Graph) -> None:
    """An RMS norm or a layer norm that is spelt out becomes one node."""
    for node in nodes_of(graph, "Mul"):
        for normalized, gain in both_orders(node, "Mul"):
            found = _divided_by_rms(normalized)
            if found and _is_vector(gain, found[0]):
                x, epsilon = found
                _write_norm(node, x, gain, epsilon)
    remove_dead_nodes(graph)


def _write_norm(scaling: ir.Node, x: ir.Value, gain: ir.Value, epsilon: float) -> None:
    """`scaling` is the Mul that gives `x / rms(x) * gain`. If x is `y - mean(y)`, that is a layer norm of y."""
    new = writer_at(scaling, "norm")
    settings = {"epsilon": epsilon, "axis": -1, "stash_type": 1}
    result = scaling.outputs[0]
    centring = made_by(x, "Sub")
    if not centring or _averaged(centring.inputs[1]) is not centring.inputs[0]:
        substitute(result, new.op(RMS_NORM, x, gain, **settings))
        return
    additions = [user for user in result.consumers() if user.op_type == "Add" and len(result.uses()) == 1]
    bias = [value for addition in additions for value in addition.inputs if _is_vector(value, x)]
    normalized = new.op("LayerNormalization", centring.inputs[0], gain, *bias, **settings)
    substitute(additions[0].outputs[0] if bias else result, normalized)


def fuse_residuals(graph: ir.Graph) -> None:
    """A norm takes over the residual sum before it."""
    for node in nodes_of(graph, RMS_NORM) + nodes_of(graph, "LayerNormalization"):
        total, *weights = given(node)
        addition = made_by(node.inputs[0], "Add")
        if not addition or not token_width(total) or attribute(node, "axis", -1) not in (-1, 2):
            continue
        if not all(_is_vector(value, total) for value in weights) or any(value.uses() for value in node.outputs[1:]):
            continue
        if all(token_width(value) == token_width(total) for value in addition.inputs):
            new = writer_at(addition, "skip")
            settings = {"epsilon": attribute(node, "epsilon", 1e-5)}
            operands = [*addition.inputs, *weights]
            normalized, mean, deviation, added = new.node(f"Skip{node.op_type}", operands, settings, 4)
            mean.name = deviation.name = ""
            substitute(node.outputs[0], normalized)
            substitute(total, added)
    remove_dead_nodes(graph)


def _is_vector(value: ir.Value | None, over: ir.Value) -> bool:
    """Whether it is a constant with one number for each feature of `over`."""
    tensor = constant(value)
    observed = observation_of(over)
    if tensor is None or observed is None or not observed.shape:
        return False
    return tensor.shape.numpy() == (observed.fixed(-1),)


def _averaged(mean: ir.Value | None) -> ir.Value | None:
    """What this is the mean of, over the features."""
    node = made_by(mean, "ReduceMean")
    observed = observation_of(node.inputs[0]) if node else None
    if not node or not observed or not attribute(node, "keepdims", 1):
        return None
    axes = list(attribute(node, "axes") or seen_integers(node, 1))
    return node.inputs[0] if axes in ([-1], [len(observed.shape) - 1]) else None


def _divided_by_rms(value: ir.Value | None) -> tuple[ir.Value, float] | None:
    """The x and the epsilon of `x / sqrt(mean(x * x) + epsilon)`."""
    node = made_by(value, "Div", "Mul")
    if node is None:
        return None
    quotients = [(given(node)[0], node.inputs[1])] if node.op_type == "Div" else []
    for x, other in both_orders(node, "Mul"):
        inverse = made_by(other, "Div", "Reciprocal")
        if inverse and (inverse.op_type == "Reciprocal" or scalar(inverse.inputs[0]) == 1):
            quotients.append((x, inverse.inputs[-1]))
    for x, divisor in quotients:
        root = made_by(divisor, "Sqrt")
        for mean, small in both_orders(given(root)[0].producer() if root else None, "Add"):
            square = made_by(_averaged(mean), "Pow", "Mul")
            epsilon = scalar(small)
            if square and epsilon is not None and square.inputs[0] is x:
                is_square = square.inputs[1] is x if square.op_type == "Mul" else scalar(square.inputs[1]) == 2
                return (x, epsilon) if is_square else None
    return None


def fuse_gelus(graph: ir.Graph) -> None:
    """GELU is spelt in many ways. Any run of arithmetic on one value that draws its curve becomes one node."""
    # For each result: the one value that it is a function of, and that function at the points _X.
    curves: dict[ir.Value, tuple[ir.Value, NDArray[np.float64]]] = {}
    for node in [node for node in graph if node.op_type in _ARITHMETIC]:
        operands: list[Any] = []
        variables = set()
        for value in given(node):
            if number := _number(value):
                operands.append(number)
            else:
                variable, points = curves.get(value, (value, _X))
                operands.append(points)
                variables.add(variable)
        if len(variables) != 1:
            continue
        x = variables.pop()
        with np.errstate(all="ignore"):
            curve = _ARITHMETIC[node.op_type](*operands)
        curves[node.outputs[0]] = x, curve
        for kind, wanted in _CURVES.items():
            if np.allclose(curve, wanted, rtol=1e-6, atol=1e-6):
                substitute(node.outputs[0], writer_at(node, "gelu").op(kind, x))
    remove_dead_nodes(graph)


def _number(value: ir.Value) -> float | None:
    tensor = constant(value)
    return scalar(value) if tensor is not None and len(tensor.shape) <= 1 else None


def columns_of(value: ir.Value) -> tuple[ir.Value, int, int] | None:
    """What this is a range of columns of, and where that range starts and stops."""
    node = made_by(value, "Slice", "Split")
    width = token_width(value)
    whole = token_width(node.inputs[0]) if node else None
    if node is None or not width or not whole:
        return None
    if node.op_type == "Split":
        start = sum(token_width(part) or 0 for part in node.outputs[: value.index()])
        return (given(node)[0], start, start + width) if attribute(node, "axis", 0) in (2, -1) else None
    starts, axes, steps = (seen_integers(node, index) for index in (1, 3, 4))
    if not starts or axes not in ([2], [-1]) or (input_at(node, 4) and steps != [1]) or starts[0] < 0:
        return None
    return given(node)[0], starts[0], starts[0] + width


def constant_cuts(graph: ir.Graph) -> None:
    """Gives constant bounds to the Slices and Splits that cut a fused projection apart.

    Tracing computes those bounds from shapes. With constant ones, the native kernels cut the weights instead.
    """
    for node in nodes_of(graph, "Slice") + nodes_of(graph, "Split"):
        new = writer_at(node, "cut")
        for part in node.outputs:
            if found := columns_of(part):
                whole, start, stop = found
                substitute(part, new.op("Slice", whole, new.integers(start), new.integers(stop), new.integers(-1)))
    remove_dead_nodes(graph)
