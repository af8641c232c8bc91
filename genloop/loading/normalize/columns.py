"""Projections that are fused in the checkpoint, and cut apart after the product."""

import numpy as np
import onnx_ir as ir

from genloop.loading.normalize.forms import BATCH, TOKENS, Form, integers, token_width
from genloop.loading.normalize.hollow import projection_width
from genloop.loading.normalize.surgery import given, made_by, substitute, writer_at
from genloop.loading.rewrites.nodes import attribute, constant, input_at, nodes_of, remove_dead_nodes


def columns_of(value: ir.Value) -> tuple[ir.Value, int, int] | None:
    """What this is a range of columns of, and where that range starts and stops."""
    node, width = made_by(value, "Slice", "Split"), token_width(value)
    whole = token_width(node.inputs[0]) if node else None
    if node is None or not width or not whole:
        return None
    if node.op_type == "Split":
        start = sum(token_width(part) or 0 for part in node.outputs[: value.index()])
        return (given(node)[0], start, start + width) if attribute(node, "axis", 0) in (2, -1) else None
    starts, axes, steps = (integers(input_at(node, index)) for index in (1, 3, 4))
    if starts is None or axes not in ((2,), (-1,)) or (input_at(node, 4) and steps != (1,)) or starts[0] < 0:
        return None
    return given(node)[0], starts[0], starts[0] + width


def note_splits(graph: ir.Graph) -> None:
    """In a graph that was not observed, the widths of a projection's parts follow from its Split."""
    for node in nodes_of(graph, "Split"):
        product, count = given(node)[0].producer(), len(node.outputs)
        width = projection_width(product) if product else None
        if width and attribute(node, "axis", 0) == -1 and (input_at(node, 1) or "num_outputs" in node.attributes):
            parts = integers(node.inputs[1]) if input_at(node, 1) else (width // count,) * count
            if parts and sum(parts) == width:
                for value, size in zip([given(node)[0], *node.outputs], [width, *parts], strict=True):
                    value.meta["form"] = Form((BATCH, TOKENS, (size, "")), np.dtype(np.float32), None)


def split_projections(graph: ir.Graph) -> None:
    """One product for each part, as the native kernels expect of a gated feed-forward layer."""
    for node in nodes_of(graph, "MatMul") + nodes_of(graph, "MatMulNBits"):
        width, users = projection_width(node), [user for user in node.outputs[0].consumers() if user.op_type != "Shape"]
        parts = {part: found for user in users for part in user.outputs if (found := columns_of(part))}
        tensors = [constant(value) for value in given(node)[1:]]
        if not width or not parts or len(parts) != sum(len(user.outputs) for user in users):
            continue
        if None in tensors or input_at(node, 4) or attribute(node, "weight_prepacked"):
            continue
        new = writer_at(node, "part")
        for part, (_, start, stop) in parts.items():
            weights = [
                None if tensor is None else new.constant(_columns(tensor, node.op_type, width, start, stop))
                for tensor in map(constant, node.inputs[1:])
            ]
            settings = {name: attribute(node, name) for name in node.attributes}
            settings |= {"N": stop - start} if "N" in settings else {}
            substitute(part, new.op(node.op_type, node.inputs[0], *weights, **settings))
    remove_dead_nodes(graph)


def _columns(tensor: ir.TensorProtocol, kind: str, width: int, start: int, stop: int) -> ir.LazyTensor:
    """A float matrix has its columns last. Codes, scales, zero points and biases have them first, or are flat."""
    first, *rest = tensor.shape.numpy()
    shape = [first, stop - start] if kind == "MatMul" else [first * (stop - start) // width, *rest]

    def read() -> ir.Tensor:  # type: ignore[type-arg]
        array = tensor.numpy()[:, start:stop] if kind == "MatMul" else tensor.numpy().reshape(width, -1)[start:stop]
        return ir.Tensor(np.ascontiguousarray(array).reshape(shape))

    return ir.LazyTensor(read, tensor.dtype, ir.Shape(shape))
