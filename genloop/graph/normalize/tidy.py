"""Takes out what tracing leaves behind, and what exporters expect onnxruntime to fold."""

import numpy as np
import onnx_ir as ir

from genloop.graph.nodes import (
    attribute,
    before_transpose,
    constant,
    given,
    input_at,
    made_by,
    nodes_of,
    projection_of,
    scalar,
)
from genloop.graph.normalize.probe import Probe, cut_out
from genloop.graph.normalize.shapes import observation_of, token_width
from genloop.graph.surgery import remove_dead_nodes, substitute, writer_at

_SMALL = 1 << 16  # elements of a constant that is no weight
_NEVER_FOLDED = ("Constant", "DequantizeLinear", "If", "Loop", "Scan")
_TO_THE_END = 2**31 - 1


def plain_weights(graph: ir.Graph) -> None:
    """Makes weights plain initializers.

    A tied head reads its matrix through a Transpose, and a weight that occurs twice through an Identity.
    """
    for node in nodes_of(graph, "Identity"):
        if not node.outputs[0].is_graph_output():
            node.outputs[0].replace_all_uses_with(given(node)[0])
    for node in nodes_of(graph, "Transpose"):
        weight = constant(before_transpose(node.outputs[0]))
        if weight is not None and len(weight.shape) == 2:
            substitute(node.outputs[0], writer_at(node, "turned").constant(_transposed(weight)))
    remove_dead_nodes(graph)


def _transposed(weight: ir.TensorProtocol) -> ir.LazyTensor:
    shape = ir.Shape(weight.shape.numpy()[::-1])
    return ir.LazyTensor(lambda: ir.Tensor(np.ascontiguousarray(weight.numpy().T)), weight.dtype, shape)


def fold_constants(model: ir.Model, graph: ir.Graph) -> None:
    """Computes once what depends only on small constants."""
    for node in nodes_of(graph, "Constant"):  # an initializer can be read from anywhere in the graph
        tensor = constant(node.outputs[0])
        if tensor is not None:
            substitute(node.outputs[0], writer_at(node, "constant").constant(tensor.numpy()))
    remove_dead_nodes(graph)
    computed: dict[ir.Value, ir.Node] = {}
    for node in graph:
        tensors = [constant(value) for value in given(node) if value not in computed]
        is_foldable = node.op_type not in _NEVER_FOLDED and "Random" not in node.op_type
        if is_foldable and all(tensor is not None and tensor.size <= _SMALL for tensor in tensors):
            computed |= dict.fromkeys(node.outputs, node)
    last = [value for value in computed if any(user.outputs[0] not in computed for user in value.consumers())]
    if not last:
        return
    probe = Probe(cut_out(graph, [], last), model)
    if probe.is_widened:  # the results no longer tell their own types
        return
    results = probe.run({})
    for value in last:
        substitute(value, writer_at(computed[value], f"folded{value.index()}").constant(results[value.name or ""]))
    remove_dead_nodes(graph)


def drop_idle_nodes(graph: ir.Graph, *, casts: bool) -> None:
    """Removes the Reshapes, the Slices and, with `casts`, the Casts that were observed to change nothing."""
    for node in list(graph):
        before = observation_of(input_at(node, 0))
        after = observation_of(node.outputs[0])
        if not before or not after or before.shape != after.shape or None in before.shape:
            continue
        is_whole = node.op_type == "Slice" and scalar(input_at(node, 1)) == 0
        if (
            node.op_type == "Reshape"
            or (node.op_type == "Cast" and casts and before.dtype == after.dtype)
            or (is_whole and (scalar(node.inputs[2]) or 0) >= _TO_THE_END)
        ):
            substitute(node.outputs[0], given(node)[0])
    remove_dead_nodes(graph)


def gemms_as_matmuls(graph: ir.Graph) -> None:
    """Turns Reshape, Gemm, Reshape into a MatMul. Gemm takes only matrices, so exporters flatten the tokens for it."""
    for node in nodes_of(graph, "Reshape"):
        gemm = made_by(node.inputs[0], "Gemm")
        flatten = made_by(gemm.inputs[0], "Reshape") if gemm else None
        if not gemm or not flatten or attribute(gemm, "transB") or not token_width(flatten.inputs[0]):
            continue
        projection = projection_of(gemm)
        if projection and projection.columns == token_width(node.outputs[0]):
            new = writer_at(node, "product")
            bias = input_at(gemm, 2)
            product = new.op("MatMul", flatten.inputs[0], gemm.inputs[1])
            product.meta.update(node.outputs[0].meta)
            substitute(node.outputs[0], product if bias is None else new.op("Add", product, bias))
    remove_dead_nodes(graph)
