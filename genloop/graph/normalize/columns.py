"""Projections that are fused in the checkpoint, and cut apart after the product."""

import onnx_ir as ir

from genloop.graph.nodes import attribute, given, input_at, made_by, nodes_of
from genloop.graph.normalize.forms import seen_integers, token_width
from genloop.graph.surgery import remove_dead_nodes, substitute, writer_at


def columns_of(value: ir.Value) -> tuple[ir.Value, int, int] | None:
    """What this is a range of columns of, and where that range starts and stops."""
    node, width = made_by(value, "Slice", "Split"), token_width(value)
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
    """Tracing computes their bounds from shapes. With constant ones, the native kernels cut the weights instead."""
    for node in nodes_of(graph, "Slice") + nodes_of(graph, "Split"):
        new = writer_at(node, "cut")
        for part in node.outputs:
            if found := columns_of(part):
                whole, start, stop = found
                substitute(part, new.op("Slice", whole, new.integers(start), new.integers(stop), new.integers(-1)))
    remove_dead_nodes(graph)
