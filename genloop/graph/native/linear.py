"""Turns products with constant weights into Linear steps, and folds their neighbours into them."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import NamedTuple

import onnx_ir as ir

from genloop.graph.native.matrices import matrix_of, vector
from genloop.graph.native.patterns import is_last_axis, is_private, plain_linear
from genloop.graph.native.rowwise import fold_norm, fold_residual, native_adds, native_norm
from genloop.graph.native.steps import Activation, Linear, put_step, step_behind, step_of
from genloop.graph.native.unmasked import join_projections, native_unmasked
from genloop.graph.nodes import attribute, both_orders, constant, input_at, integers, made_by, scalar
from genloop.graph.surgery import remove_dead_nodes

_ACTIVATIONS = {
    "Gelu": Activation.GELU,
    "BiasGelu": Activation.GELU,
    "FastGelu": Activation.TANH_GELU,
    "QuickGelu": Activation.SWISH,
    "Swish": Activation.SWISH,
    "Relu": Activation.RELU,
}
_MAX_FACTOR = 2.0**20  # a more extreme one might take weights out of float32's range


class Activated(NamedTuple):
    """An activation in the graph, of a kind that a Linear step can apply."""

    kind: Activation
    x: ir.Value | None
    bias: ir.Value | None = None  # added to x first
    slope: float = 1.0
    uses: int = 1  # of x


def native_matmuls(graph: ir.Graph) -> bool:
    """Turns the matmuls into steps, and with them the norms, sums and unmasked attention between them."""
    found = False
    for node in list(graph):
        if matrix := matrix_of(node):
            put_step(graph, Linear((matrix,)), [node.inputs[0]], node.outputs[0])
            found = True
    if not found:
        return False
    _each_node(graph, native_norm, _fold_bias, _fold_cuts, _fold_bias, _fold_scale)
    _each_node(graph, _fold_activation, _fold_gate, native_unmasked)
    native_adds(graph)
    _each_node(graph, fold_residual, fold_norm, join_projections)
    return True


def narrow_activations(graph: ir.Graph) -> None:
    """Sets `narrow` on every Linear step. An encoder has so many rows that arithmetic is its limit, not memory."""
    for node in graph:
        step = step_of(node)
        if isinstance(step, Linear):
            node.meta["step"] = dataclasses.replace(step, narrow=True)


def _each_node(graph: ir.Graph, *folds: Callable[[ir.Graph, ir.Node], None]) -> None:
    """Applies each fold to every node, one fold after the other."""
    remove_dead_nodes(graph)
    for fold in folds:
        for node in list(graph):
            fold(graph, node)
        remove_dead_nodes(graph)


def _fold_bias(graph: ir.Graph, node: ir.Node) -> None:
    for product, addend in both_orders(node, "Add"):
        found = plain_linear(product)
        bias = vector(addend, found.matrix.columns) if found else None
        if found and bias is not None:
            put_step(graph, Linear((found.matrix.plus(bias),)), [found.x], node.outputs[0])
            return


def _fold_scale(graph: ir.Graph, node: ir.Node) -> None:
    """A product that is multiplied or divided by one number takes that into its weights."""
    divides = node.op_type == "Div"
    for product, operand in [tuple(node.inputs)] if divides else both_orders(node, "Mul"):
        found = plain_linear(product)
        tensor = constant(operand)
        if not found or tensor is None or len(tensor.shape) > 1:  # more axes might add some to the result
            continue
        number = scalar(operand)
        if number is not None and 1 / _MAX_FACTOR <= abs(number) <= _MAX_FACTOR:
            matrix = found.matrix.times(1 / number if divides else number)
            put_step(graph, Linear((matrix,)), [found.x], node.outputs[0])
            return


def _fold_cuts(graph: ir.Graph, node: ir.Node) -> None:
    """A fused product that is only ever cut into columns becomes one product for each piece."""
    whole = node.outputs[0]
    found = plain_linear(whole, users=len(whole.uses()))
    if not found:
        return
    cuts = [_cuts(reader, whole, found.matrix.columns) for reader in whole.consumers()]
    if all(cuts):
        for piece, columns in itertools.chain(*cuts):
            put_step(graph, Linear((found.matrix.cut(columns),)), [found.x], piece)


def _cuts(node: ir.Node, whole: ir.Value, width: int) -> list[tuple[ir.Value, slice]]:
    """The columns that each output of a Split or a Slice takes. Empty for anything else."""
    if node.graph is not whole.graph:
        return []
    if node.op_type == "Split" and is_last_axis(attribute(node, "axis", 0), whole):
        even = [width // len(node.outputs)] * len(node.outputs)
        sizes = integers(node, 1) if input_at(node, 1) is not None else attribute(node, "split", even)
        if len(sizes) == len(node.outputs) and sum(sizes) == width and min(sizes) > 0:
            bounds = itertools.pairwise([0, *itertools.accumulate(sizes)])
            return [(piece, slice(*pair)) for piece, pair in zip(node.outputs, bounds, strict=True)]
    if node.op_type == "Slice" and (input_at(node, 4) is None or integers(node, 4) == [1]):
        starts, ends, axes = (integers(node, index) for index in (1, 2, 3))
        if len(starts) == len(ends) == len(axes) == 1 and is_last_axis(axes[0], whole):
            columns = slice(starts[0], ends[0])
            is_empty = not range(width)[columns]
            return [] if is_empty else [(node.outputs[0], columns)]
    return []


def _fold_activation(graph: ir.Graph, node: ir.Node) -> None:
    activation = _activation_of(node)
    found = plain_linear(activation.x, activation.uses) if activation else None
    if not activation or not found:
        return
    bias = vector(activation.bias, found.matrix.columns)
    if activation.bias is None or bias is not None:
        step = Linear((found.matrix.plus(bias),), activation.kind, activation.slope)
        put_step(graph, step, [found.x], node.outputs[0])


def _fold_gate(graph: ir.Graph, node: ir.Node) -> None:
    """`activation(x @ gate) * (x @ up)` becomes one step with two matrices."""
    for activated, other in both_orders(node, "Mul"):
        gate = step_behind(activated)
        producer = activated.producer()
        up = plain_linear(other)
        if not (up and producer and isinstance(gate, Linear) and is_private(activated) and producer.inputs[0] is up.x):
            continue
        matrices = (*gate.matrices, up.matrix)
        if len(matrices) == 2 and len({(matrix.form, matrix.columns) for matrix in matrices}) == 1:
            put_step(graph, dataclasses.replace(gate, matrices=matrices), [up.x], node.outputs[0])
            return


def _activation_of(node: ir.Node) -> Activated | None:
    if kind := _ACTIVATIONS.get(node.op_type):
        if attribute(node, "approximate") == "tanh":
            kind = Activation.TANH_GELU
        slope = attribute(node, "alpha", 1.702 if node.op_type == "QuickGelu" else 1.0)
        return Activated(kind, node.inputs[0], input_at(node, 1), slope)
    for x, other in both_orders(node, "Mul"):
        sigmoid = made_by(other, "Sigmoid")
        if sigmoid and sigmoid.inputs[0] is x and is_private(other):
            return Activated(Activation.SWISH, x, uses=2)
    return None
