"""Dynamically quantized products become MatMulNBits, with the same weights.

DynamicQuantizeLinear rounds all the tokens of a pass on one scale, so a token's logits would depend on those after it.
"""

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from genloop.graph.nodes import before_transpose, constant, given, input_at, made_by
from genloop.graph.quantize import BLOCK
from genloop.graph.surgery import remove_dead_nodes, substitute, writer_at


def blockwise_products(graph: ir.Graph) -> None:
    for node in list(graph):
        if node.op_type == "DynamicQuantizeMatMul":
            _replace(node, *(input_at(node, index) for index in range(5)))
        elif node.op_type == "MatMulIntegerToFloat":
            _replace_fused(node)
        elif node.op_type == "Mul":
            _replace_spelt_out(node)
    remove_dead_nodes(graph)


def _replace_fused(node: ir.Node) -> None:
    """For a MatMulIntegerToFloat that takes its activations, their scale and their zero point from one node."""
    rounding = made_by(node.inputs[0], "DynamicQuantizeLinear")
    if rounding and list(rounding.outputs[1:]) == [input_at(node, 2), input_at(node, 4)]:
        _replace(node, given(rounding)[0], *(input_at(node, index) for index in (1, 3, 5, 6)))


def _replace_spelt_out(node: ir.Node) -> None:
    """For the last Mul of `Cast(MatMulInteger(rounded x, weight)) * (x's scale * weight's scale)`."""
    cast = made_by(node.inputs[0], "Cast")
    if not cast:
        return
    product = made_by(cast.inputs[0], "MatMulInteger")
    scales = made_by(node.inputs[1], "Mul")
    rounding = made_by(product.inputs[0], "DynamicQuantizeLinear") if product else None
    if product and scales and rounding and input_at(product, 2) is rounding.outputs[2]:
        weight_scales = [value for value in scales.inputs if value is not rounding.outputs[1]]
        if len(weight_scales) == 1:
            _replace(node, rounding.inputs[0], product.inputs[1], weight_scales[0], input_at(product, 3), None)


def _replace(node: ir.Node, *operands: ir.Value | None) -> None:
    """Puts the product in the place of `node`, if its weights are constant."""
    x, weight, scale, zero, bias = operands
    untransposed = before_transpose(weight)
    codes, scales, zeros = map(constant, (untransposed or weight, scale, zero))
    if codes is None or len(codes.shape) != 2 or scales is None or (zero is not None and zeros is None):
        return
    rows = codes.numpy() if untransposed else codes.numpy().T
    columns, inputs = rows.shape
    if scales.size not in (1, columns) or (zeros is not None and zeros.size not in (1, columns)):
        return
    new = writer_at(node, "blockwise")

    def for_each_block(values: NDArray[np.generic]) -> ir.Value:
        return new.constant(np.broadcast_to(values.reshape(-1, 1), (columns, -(-inputs // BLOCK))).ravel())

    blocks = np.pad(_unsigned(rows), ((0, 0), (0, -inputs % BLOCK))).reshape(columns, -1, BLOCK)
    points = _unsigned(np.zeros(1, rows.dtype) if zeros is None else zeros.numpy())
    tensors = new.constant(blocks), for_each_block(scales.numpy()), for_each_block(points)
    y = new.op("MatMulNBits", x, *tensors, K=inputs, N=columns, bits=8, block_size=BLOCK, accuracy_level=4)
    substitute(node.outputs[0], y if bias is None else new.op("Add", y, bias))


def _unsigned(codes: NDArray[np.generic]) -> NDArray[np.uint8]:
    """Signed codes are raised by 128, which flipping their top bit does."""
    top_bit = 128 if codes.dtype == np.int8 else 0
    return np.asarray(codes.view(np.uint8) ^ top_bit, np.uint8)
