"""Turns norms and residual sums into Rowwise steps, and folds those into their neighbours where they can go."""

import dataclasses

import numpy as np
import onnx_ir as ir

from genloop.graph.native.matrices import vector
from genloop.graph.native.patterns import is_last_axis, is_private
from genloop.graph.native.steps import Linear, Norm, Rowwise, put_step, step_behind, step_of
from genloop.graph.nodes import attribute, both_orders, input_at, made_by
from genloop.manifest import LOGIT_ROWS

_FLOAT = ir.DataType.FLOAT
# Whether each adds a second input first, and whether it takes the mean out.
_NORMS = {
    "SimplifiedLayerNormalization": (False, False),
    "RMSNormalization": (False, False),
    "LayerNormalization": (False, True),
    "SkipSimplifiedLayerNormalization": (True, False),
    "SkipLayerNormalization": (True, True),
}


def native_norm(graph: ir.Graph, node: ir.Node) -> None:
    """The sums that a norm begins with become plain Adds, for the later folds to find."""
    if node.op_type not in _NORMS or (x := node.inputs[0]) is None or x.dtype not in (None, _FLOAT):
        return
    skips, centers = _NORMS[node.op_type]
    gain, given_shift = vector(input_at(node, 1 + skips)), input_at(node, 2 + skips) if centers else None
    if gain is None or len(gain) == 1 or not is_last_axis(attribute(node, "axis", -1), x):
        return
    shift = np.zeros_like(gain) if centers and given_shift is None else vector(given_shift, len(gain))
    if (centers and shift is None) or not all(is_private(value, 0) for value in node.outputs[1:3]):
        return
    if skips:
        for index in (3 + centers, 1):
            if (addend := input_at(node, index)) is not None:
                total = ir.val(f"{node.outputs[0].name}/sum{index}", _FLOAT)
                graph.insert_before(node, ir.node("Add", [x, addend], outputs=[total]))
                x = total
        for old in node.outputs[3:]:
            if old.name:
                x.name, x.shape, old.name = old.name, old.shape, f"{old.name}/replaced"
            old.replace_all_uses_with(x, replace_graph_outputs=True)
    norm = Norm(gain, shift, attribute(node, "epsilon", 1e-12 if skips else 1e-5))
    put_step(graph, Rowwise(len(gain), norm), [x], node.outputs[0])


def native_adds(graph: ir.Graph) -> None:
    """Only those whose operands are sure to have one shape: the step does not broadcast."""
    widths: dict[ir.Value | None, int] = {}
    for node in graph:
        if isinstance(step := step_of(node), Linear):
            widths[node.inputs[0]], widths[node.outputs[0]] = step.matrices[0].inputs, step.matrices[0].columns
        elif isinstance(step, Rowwise):
            widths[node.inputs[0]] = widths[node.outputs[0]] = step.width

    origins: dict[ir.Value | None, ir.Value | None] = {}  # the first value that has the same leading axes
    for node in list(graph):
        result, sources = node.outputs[0], [origins.get(value, value) for value in node.inputs]
        if step_of(node):
            origins[result] = sources[0]
        elif node.op_type == "GroupQueryAttention":  # norms and rotation leave the values alone
            origins[result] = sources[0 if input_at(node, 2) is None else 2]
        elif (rows := selected_from(node)) is not None:
            origins[result] = node.inputs[1]
            if rows in widths:
                widths[result] = widths[rows]
        elif node.op_type == "Add" and sources[0] is sources[1]:
            width = widths.get(node.inputs[0])
            if width and width == widths.get(node.inputs[1]):
                total = put_step(graph, Rowwise(width), node.inputs, result).outputs[0]
                origins[total], widths[total] = sources[0], width


def selected_from(node: ir.Node) -> ir.Value | None:
    """The value whose wanted rows this node gathers, if that is what it does."""
    if node.op_type != "Gather" or (rows := node.inputs[1]) is None or rows.name != LOGIT_ROWS:
        return None
    flatten = made_by(node.inputs[0], "Flatten")
    return flatten.inputs[0] if flatten else None


def fold_residual(graph: ir.Graph, node: ir.Node) -> None:
    """A sum goes into the step that makes one of its operands."""
    for residual, update in both_orders(node, Rowwise.__name__):
        maker, step = update.producer(), step_behind(update)
        is_sum = isinstance(own := step_of(node), Rowwise) and own.norm is None
        if is_sum and maker and isinstance(step, Linear | Rowwise) and len(maker.inputs) == 1 and is_private(update):
            put_step(graph, step, [maker.inputs[0], residual], node.outputs[0])
            return


def fold_norm(graph: ir.Graph, node: ir.Node) -> None:
    """A norm goes into the products that read it, if nothing else does."""
    step, result = step_of(node), node.outputs[0]
    if not isinstance(step, Rowwise) or len(node.inputs) > 1 or result.is_graph_output():
        return
    readers = {
        reader: linear
        for reader, index in result.uses()
        if index == 0 and isinstance(linear := step_of(reader), Linear) and linear.matrices[0].inputs == step.width
    }
    if len(readers) == len(result.uses()) and not any(linear.norm for linear in readers.values()):
        for reader, linear in readers.items():
            reader.meta["step"] = dataclasses.replace(linear, norm=step.norm)
            reader.replace_input_with(0, node.inputs[0])
