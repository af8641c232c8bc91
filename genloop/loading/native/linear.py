"""Turns products with constant weights into Linear steps, and folds their neighbours into them."""

import dataclasses

import numpy as np
import onnx_ir as ir

from genloop.loading.native.packing import Matrix
from genloop.loading.native.steps import Linear, put_step, step_of
from genloop.loading.rewrites.nodes import attribute, constant, input_at, nodes_of, remove_dead_nodes

_FLOAT, _UINT8 = ir.DataType.FLOAT, ir.DataType.UINT8


def native_matmuls(graph: ir.Graph) -> bool:
    found = False
    for node in nodes_of(graph, "MatMulNBits") + nodes_of(graph, "MatMul"):
        if matrix := _dense(node) if node.op_type == "MatMul" else _matrix(node):
            put_step(graph, Linear([matrix]), [node.inputs[0]], node.outputs[0])
            found = True
    for fold in (_fold_bias, _fold_swiglu, _fold_norm):
        remove_dead_nodes(graph)
        for node in list(graph):
            fold(graph, node)
    remove_dead_nodes(graph)
    return found


def _dense(node: ir.Node) -> Matrix | None:
    weight = constant(node.inputs[1])
    if weight is None or weight.dtype != _FLOAT or len(weight.shape) != 2 or not weight.size:
        return None
    inputs, columns = weight.shape.numpy()
    return Matrix(inputs, columns, 32, 32, weight)


def _matrix(node: ir.Node) -> Matrix | None:
    """The node's weight, if the kernels cover it. What is malformed is left for onnxruntime to explain."""
    inputs, columns = attribute(node, "K", 0), attribute(node, "N", 0)
    bits, block_size = attribute(node, "bits", 4), attribute(node, "block_size", 0)
    values = [input_at(node, index) for index in range(1, 6)]
    codes, scales, points, groups, bias = tensors = list(map(constant, values))
    if (
        node.attributes.keys() - {"K", "N", "bits", "block_size", "accuracy_level"}
        or any(value is not None and tensor is None for value, tensor in zip(values, tensors, strict=True))
        or codes is None
        or scales is None
        or groups is not None
        or bits not in (4, 8)
        or min(inputs, columns, block_size) <= 0
        or (block_size != 16 and block_size % 32)
    ):
        return None
    blocks = -(-inputs // block_size)
    if not (
        _is(codes, _UINT8, columns * blocks * block_size * bits // 8)
        and _is(scales, _FLOAT, columns * blocks)
        and np.isfinite(scales.numpy()).all()
        and (bias is None or _is(bias, _FLOAT, columns))
        and (
            points is None
            or _is(points, _FLOAT, columns * blocks)
            or _is(points, _UINT8, columns * -(-blocks * bits // 8))
        )
    ):
        return None
    return Matrix(inputs, columns, bits, block_size, codes, scales, points, bias)


def _is(tensor: ir.TensorProtocol, dtype: ir.DataType, size: int) -> bool:
    return tensor.dtype == dtype and tensor.size == size


def _vector(value: ir.Value | None, size: int) -> ir.TensorProtocol | None:
    tensor = constant(value)
    return tensor if tensor is not None and len(tensor.shape) == 1 and _is(tensor, _FLOAT, size) else None


def _private_linear(value: ir.Value | None, users: int = 1) -> tuple[Linear, ir.Value] | None:
    """The step behind a value that only the pattern at hand uses, and that step's input."""
    if value is None or value.is_graph_output() or len(value.uses()) != users:
        return None
    node = value.producer()
    step = step_of(node)
    if node is None or not isinstance(step, Linear) or len(node.inputs) > 1 or node.inputs[0] is None:
        return None
    return step, node.inputs[0]


def _both_orders(node: ir.Node) -> list[tuple[ir.Value | None, ir.Value | None]]:
    return [(node.inputs[0], node.inputs[1]), (node.inputs[1], node.inputs[0])]


def _fold_bias(graph: ir.Graph, node: ir.Node) -> None:
    for product, addend in _both_orders(node) if node.op_type == "Add" else ():
        if found := _private_linear(product):
            matrix = found[0].matrices[0]
            if matrix.bias is None and (bias := _vector(addend, matrix.columns)) is not None:
                put_step(graph, Linear([dataclasses.replace(matrix, bias=bias)]), [found[1]], node.outputs[0])
                return


def _silu_of_linear(value: ir.Value | None) -> tuple[Linear, ir.Value] | None:
    node = value.producer() if value is not None else None
    if node is not None and node.op_type == "QuickGelu" and attribute(node, "alpha") == 1:
        return _private_linear(node.inputs[0])
    for x, other in _both_orders(node) if node is not None and node.op_type == "Mul" else ():
        sigmoid = other.producer() if other is not None else None
        if sigmoid is not None and sigmoid.op_type == "Sigmoid" and sigmoid.inputs[0] is x:
            return _private_linear(x, users=2)
    return None


def _fold_swiglu(graph: ir.Graph, node: ir.Node) -> None:
    for activated, other in _both_orders(node) if node.op_type == "Mul" else ():
        gate, up = _silu_of_linear(activated), _private_linear(other)
        if gate and up and gate[1] is up[1]:
            matrices = gate[0].matrices + up[0].matrices
            if len(matrices) == 2 and len({(m.inputs, m.columns, m.bits, m.block_size) for m in matrices}) == 1:
                put_step(graph, Linear(matrices), [up[1]], node.outputs[0])
                return


def _fold_norm(graph: ir.Graph, node: ir.Node) -> None:
    """An RMS norm goes into the steps that read it, and its residual sum into the step that feeds it."""
    skips = node.op_type == "SkipSimplifiedLayerNormalization"
    if not skips and (node.op_type != "SimplifiedLayerNormalization" or attribute(node, "axis", -1) != -1):
        return
    readers = node.outputs[0].consumers()
    steps = [step for reader in readers if isinstance(step := step_of(reader), Linear) and len(reader.inputs) == 1]
    if not steps or len(steps) < len(readers) or any(value.is_graph_output() for value in node.outputs):
        return
    gain = _vector(input_at(node, 1 + skips), steps[0].matrices[0].inputs)
    if gain is None or input_at(node, 2 + skips) is not None or any(value.uses() for value in node.outputs[1:3]):
        return

    x = _residual_sum(graph, node) if skips else node.inputs[0]
    for reader, step in zip(readers, steps, strict=True):
        step.gain, step.epsilon = gain, attribute(node, "epsilon", 1e-12 if skips else 1e-5)
        reader.replace_input_with(0, x)


def _residual_sum(graph: ir.Graph, norm: ir.Node) -> ir.Value:
    norm.resize_outputs(4)
    total = norm.outputs[3]
    total.name = total.name or f"{norm.outputs[0].name}/sum"
    for update, residual in _both_orders(norm)[::-1]:
        if found := _private_linear(update):
            return put_step(graph, found[0], [found[1], residual], total).outputs[0]
    addition = ir.node("Add", norm.inputs[:2], outputs=[ir.val(f"{total.name}/added", _FLOAT)])
    graph.insert_before(norm, addition)
    total.replace_all_uses_with(addition.outputs[0])
    return addition.outputs[0]
