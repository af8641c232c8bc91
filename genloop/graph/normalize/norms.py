"""Norms that are spelt out become one node, which also takes the residual sum before it."""

import onnx_ir as ir

from genloop.graph.nodes import attribute, both_orders, constant, given, made_by, nodes_of, scalar
from genloop.graph.normalize.forms import form_of, seen_integers, token_width
from genloop.graph.surgery import remove_dead_nodes, substitute, writer_at

RMS_NORM = "SimplifiedLayerNormalization"


def standard_rms_norms(graph: ir.Graph) -> None:
    """onnxruntime's older name for the same operator is the one that later passes know."""
    for node in nodes_of(graph, "RMSNormalization"):
        gain = constant(node.inputs[1])
        if gain is not None and len(gain.shape) == 1 and gain.size > 1 and attribute(node, "axis", -1) == -1:
            node.op_type = RMS_NORM


def fuse_norms(graph: ir.Graph) -> None:
    for node in nodes_of(graph, "Mul"):
        for normal, gain in both_orders(node, "Mul"):
            found = _divided_by_rms(normal)
            if not found or not _is_vector(gain, found[0]):
                continue
            x, settings, new = found[0], {"epsilon": found[1], "axis": -1, "stash_type": 1}, writer_at(node, "norm")
            result, centring = node.outputs[0], made_by(x, "Sub")
            if not centring or _averaged(centring.inputs[1]) is not centring.inputs[0]:
                substitute(result, new.op(RMS_NORM, x, gain, **settings))
                continue
            users = [user for user in result.consumers() if user.op_type == "Add" and len(result.uses()) == 1]
            bias = [value for user in users for value in user.inputs if _is_vector(value, x)]
            normalized = new.op("LayerNormalization", centring.inputs[0], gain, *bias, **settings)
            substitute(users[0].outputs[0] if bias else result, normalized)
    remove_dead_nodes(graph)


def fuse_residuals(graph: ir.Graph) -> None:
    for node in nodes_of(graph, RMS_NORM) + nodes_of(graph, "LayerNormalization"):
        total, addition = given(node)[0], made_by(node.inputs[0], "Add")
        if not addition or not token_width(total) or attribute(node, "axis", -1) not in (-1, 2):
            continue
        is_plain = all(_is_vector(value, total) for value in given(node)[1:]) and not any(
            v.uses() for v in node.outputs[1:]
        )
        if is_plain and all(token_width(value) == token_width(total) for value in addition.inputs):
            settings = {"epsilon": attribute(node, "epsilon", 1e-5)}
            operands = [*addition.inputs, *given(node)[1:]]
            normal, mean, deviation, added = writer_at(addition, "skip").node(
                f"Skip{node.op_type}", operands, settings, 4
            )
            mean.name = deviation.name = ""
            substitute(node.outputs[0], normal)
            substitute(total, added)
    remove_dead_nodes(graph)


def _is_vector(value: ir.Value | None, over: ir.Value) -> bool:
    """Whether it is a constant with one number for each feature of `over`."""
    tensor, form = constant(value), form_of(over)
    return tensor is not None and form is not None and bool(form.shape) and tensor.shape.numpy() == (form.fixed(-1),)


def _averaged(mean: ir.Value | None) -> ir.Value | None:
    """What this is the mean of, over the features."""
    node = made_by(mean, "ReduceMean")
    form = form_of(node.inputs[0]) if node else None
    if not node or not form or not attribute(node, "keepdims", 1):
        return None
    axes = list(attribute(node, "axes") or seen_integers(node, 1))
    return node.inputs[0] if axes in ([-1], [len(form.shape) - 1]) else None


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
            square, epsilon = made_by(_averaged(mean), "Pow", "Mul"), scalar(small)
            if square and epsilon is not None and square.inputs[0] is x:
                is_square = square.inputs[1] is x if square.op_type == "Mul" else scalar(square.inputs[1]) == 2
                return (x, epsilon) if is_square else None
    return None
