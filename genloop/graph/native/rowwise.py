"""Turns norms and residual sums into Rowwise steps, and folds those into their neighbours where they can go."""

import dataclasses

import numpy as np
import onnx_ir as ir

from genloop.graph.analysis import borrows_cache
from genloop.graph.native.matrices import vector
from genloop.graph.native.patterns import is_last_axis, is_private
from genloop.graph.native.steps import Linear, Norm, Rowwise, put_step, step_behind, step_of
from genloop.graph.nodes import attribute, both_orders, input_at, made_by
from genloop.manifest import LOGIT_ROWS, TAIL_ROWS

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
    """Turns a norm into a step. The sums that it begins with become plain Adds, for the later folds to find."""
    if node.op_type not in _NORMS:
        return
    x = node.inputs[0]
    if x is None or x.dtype not in (None, _FLOAT):
        return
    skips, centers = _NORMS[node.op_type]
    gain_input = 2 if skips else 1  # the inputs are x, [skip], gain, [shift], [bias]
    gain = vector(input_at(node, gain_input))
    if gain is None or len(gain) == 1 or not is_last_axis(attribute(node, "axis", -1), x):
        return
    shift = None
    if centers:
        given_shift = input_at(node, gain_input + 1)
        shift = np.zeros_like(gain) if given_shift is None else vector(given_shift, len(gain))
        if shift is None:
            return
    if not all(is_private(value, 0) for value in node.outputs[1:3]):  # the mean and the deviation
        return
    if skips:
        x = _spell_out_sums(graph, node, x, bias_input=4 if centers else 3)
    norm = Norm(gain, shift, attribute(node, "epsilon", 1e-12 if skips else 1e-5))
    put_step(graph, Rowwise(len(gain), norm), [x], node.outputs[0])


def _spell_out_sums(graph: ir.Graph, norm: ir.Node, x: ir.Value, bias_input: int) -> ir.Value:
    """Returns `x + bias + skip` of a skip norm, which also replaces that norm's fourth output."""
    for index in (bias_input, 1):
        addend = input_at(norm, index)
        if addend is not None:
            total = ir.val(f"{norm.outputs[0].name}/sum{index}", _FLOAT)
            graph.insert_before(norm, ir.node("Add", [x, addend], outputs=[total]))
            x = total
    for old in norm.outputs[3:]:
        if old.name:
            x.name = old.name
            x.shape = old.shape
            old.name = f"{old.name}/replaced"
        old.replace_all_uses_with(x, replace_graph_outputs=True)
    return x


def native_adds(graph: ir.Graph) -> None:
    """Turns into steps the Adds whose operands are sure to have one shape: the step does not broadcast."""
    widths: dict[ir.Value | None, int] = {}
    for node in graph:
        step = step_of(node)
        if isinstance(step, Linear):
            widths[node.inputs[0]] = step.matrices[0].inputs
            widths[node.outputs[0]] = step.matrices[0].columns
        elif isinstance(step, Rowwise):
            widths[node.inputs[0]] = widths[node.outputs[0]] = step.width

    origins: dict[ir.Value | None, ir.Value | None] = {}  # the first value that has the same leading axes
    for node in list(graph):
        result = node.outputs[0]
        rows = selected_from(node)
        sources = [origins.get(value, value) for value in node.inputs]
        if step_of(node):
            origins[result] = sources[0]
        elif node.op_type == "GroupQueryAttention":  # norms and rotation leave the values alone
            origins[result] = sources[0 if input_at(node, 2) is None or borrows_cache(node) else 2]
        elif rows is not None:
            origins[result] = node.inputs[1]
            if rows in widths:
                widths[result] = widths[rows]
        elif node.op_type == "Add" and sources[0] is sources[1]:
            width = widths.get(node.inputs[0])
            if width and width == widths.get(node.inputs[1]):
                total = put_step(graph, Rowwise(width), node.inputs, result).outputs[0]
                origins[total] = sources[0]
                widths[total] = width


def selected_from(node: ir.Node) -> ir.Value | None:
    """The value whose wanted rows this node gathers, if that is what it does."""
    rows = node.inputs[1] if node.op_type == "Gather" else None
    if rows is None or rows.name not in (TAIL_ROWS, LOGIT_ROWS):
        return None
    flatten = made_by(node.inputs[0], "Flatten")
    return flatten.inputs[0] if flatten else None


def fold_residual(graph: ir.Graph, node: ir.Node) -> None:
    """A sum goes into the step that makes one of its operands."""
    own_step = step_of(node)
    if not isinstance(own_step, Rowwise) or own_step.norm is not None:
        return
    for residual, update in both_orders(node, Rowwise.__name__):
        producer = update.producer()
        step = step_behind(update)
        if producer and isinstance(step, Linear | Rowwise) and len(producer.inputs) == 1 and is_private(update):
            put_step(graph, step, [producer.inputs[0], residual], node.outputs[0])
            return


def fold_norm(graph: ir.Graph, node: ir.Node) -> None:
    """A norm goes into the products that read it, if nothing else does."""
    step = step_of(node)
    result = node.outputs[0]
    if not isinstance(step, Rowwise) or len(node.inputs) > 1 or result.is_graph_output():
        return
    readers: dict[ir.Node, Linear] = {}
    for reader, index in result.uses():
        linear = step_of(reader)
        if index == 0 and isinstance(linear, Linear) and linear.matrices[0].inputs == step.width:
            readers[reader] = linear
    if len(readers) == len(result.uses()) and not any(linear.norm for linear in readers.values()):
        for reader, linear in readers.items():
            reader.meta["step"] = dataclasses.replace(linear, norm=step.norm)
            reader.replace_input_with(0, node.inputs[0])
