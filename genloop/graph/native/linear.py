"""Turns products with constant weights into Linear steps, and folds their neighbours into them."""

import dataclasses
import itertools
from collections.abc import Callable

import onnx_ir as ir

from genloop.graph.native.activations import activation_of
from genloop.graph.native.matrices import matrix_of, vector
from genloop.graph.native.patterns import is_last_axis, is_private, plain_linear
from genloop.graph.native.rowwise import fold_norm, fold_residual, native_adds, native_norm
from genloop.graph.native.steps import Linear, put_step, step_behind
from genloop.graph.native.unmasked import join_projections, native_unmasked
from genloop.graph.nodes import attribute, both_orders, input_at, integers
from genloop.graph.surgery import remove_dead_nodes


def native_matmuls(graph: ir.Graph) -> bool:
    """With the matmuls go the norms, sums and unmasked attention between them."""
    found = False
    for node in list(graph):
        if matrix := matrix_of(node):
            put_step(graph, Linear((matrix,)), [node.inputs[0]], node.outputs[0])
            found = True
    if not found:
        return False
    _each_node(graph, native_norm, _fold_bias, _fold_cuts, _fold_bias, _fold_activation, _fold_gate, native_unmasked)
    native_adds(graph)
    _each_node(graph, fold_residual, fold_norm, join_projections)
    return True


def _each_node(graph: ir.Graph, *folds: Callable[[ir.Graph, ir.Node], None]) -> None:
    remove_dead_nodes(graph)
    for fold in folds:
        for node in list(graph):
            fold(graph, node)
        remove_dead_nodes(graph)


def _fold_bias(graph: ir.Graph, node: ir.Node) -> None:
    for product, addend in both_orders(node, "Add"):
        if (found := plain_linear(product)) and (bias := vector(addend, found.matrix.columns)) is not None:
            put_step(graph, Linear((found.matrix.plus(bias),)), [found.x], node.outputs[0])
            return


def _fold_cuts(graph: ir.Graph, node: ir.Node) -> None:
    """A fused product that is only ever cut into columns becomes one product for each piece."""
    whole = node.outputs[0]
    if not (found := plain_linear(whole, users=len(whole.uses()))):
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
            return [(node.outputs[0], slice(starts[0], ends[0]))] if range(width)[starts[0] : ends[0]] else []
    return []


def _fold_activation(graph: ir.Graph, node: ir.Node) -> None:
    if (seen := activation_of(node)) and (found := plain_linear(seen.x, seen.uses)):
        bias = vector(seen.bias, found.matrix.columns)
        if seen.bias is None or bias is not None:
            put_step(graph, Linear((found.matrix.plus(bias),), seen.kind, seen.slope), [found.x], node.outputs[0])


def _fold_gate(graph: ir.Graph, node: ir.Node) -> None:
    for activated, other in both_orders(node, "Mul"):
        gate, up, maker = step_behind(activated), plain_linear(other), activated.producer()
        if not (up and maker and isinstance(gate, Linear) and is_private(activated) and maker.inputs[0] is up.x):
            continue
        matrices = (*gate.matrices, up.matrix)
        if len(matrices) == 2 and len({(matrix.form, matrix.columns) for matrix in matrices}) == 1:
            put_step(graph, dataclasses.replace(gate, matrices=matrices), [up.x], node.outputs[0])
            return
