"""What a graph allows: whether past and present can share a buffer, how long a sequence can be, and its precision."""

from collections import Counter

import onnx_ir as ir

from genloop.errors import ModelError
from genloop.graph.nodes import attribute, constant, input_at, named, nodes_of
from genloop.graph.signature import DEFAULT_CONTEXT
from genloop.manifest import Manifest

_PRECISIONS = {ir.DataType.FLOAT: "fp32", ir.DataType.FLOAT16: "fp16", ir.DataType.BFLOAT16: "bf16"}
_PRECISIONS |= {ir.DataType.INT8: "int8", ir.DataType.UINT8: "int8"}
_INTEGER_PRODUCTS = {"MatMulInteger", "DynamicQuantizeMatMul", "MatMulIntegerToFloat", "QLinearMatMul"}


def writes_in_place(graph: ir.Graph, manifest: Manifest) -> bool:
    """Whether nothing but a GroupQueryAttention touches each cache tensor."""
    inputs, outputs = named(graph.inputs), named(graph.outputs)
    for node in nodes_of(graph, "GroupQueryAttention"):
        if attribute(node, "sliding_window_cache") or attribute(node, "causal", 1) != 1:
            raise ModelError(
                f"{manifest.decoder} has a windowed cache or non-causal attention, which cannot be rewound."
            )
    for past, present in manifest.names.cache:
        writer = outputs[present].producer()
        if writer is None or writer.op_type != "GroupQueryAttention" or inputs[past].consumers() != (writer,):
            return False
        if outputs[present].uses():
            return False
    return True


def has_windows(graph: ir.Graph) -> bool:
    return any(attribute(node, "local_window_size", -1) > 0 for node in nodes_of(graph, "GroupQueryAttention"))


def refuse_unknown_branches(graph: ir.Graph, manifest: Manifest) -> None:
    """An If that picks rotary tables would change them under the cache."""
    for node in nodes_of(graph, "If"):
        users = {user.op_type for value in node.outputs for user in value.consumers()}
        if users & {"GroupQueryAttention", "RotaryEmbedding"} and not manifest.long_rope:
            raise ModelError(f"{manifest.decoder} branches on a condition that genloop does not know, in {node.name}.")


def switches_at(graph: ir.Graph, threshold: int) -> bool:
    """Whether it compares anything with a long rope's threshold. Tracing keeps only one side's tables."""
    tests = (node for node in graph if node.op_type.startswith(("Greater", "Less")))
    bounds = (tensor for node in tests for tensor in map(constant, node.inputs) if tensor is not None)
    return any(bound.size == 1 and threshold - bound.numpy().item() in (0, 1) for bound in bounds)


def position_limit(graph: ir.Graph, manifest: Manifest, *more: int) -> int:
    """How many tokens the config and the rotary tables allow."""
    limits = [manifest.context_length, *more]
    for kind, index in (("GroupQueryAttention", 7), ("RotaryEmbedding", 2)):
        tables = (constant(input_at(node, index)) for node in nodes_of(graph, kind))
        limits += [table.shape.numpy()[0] for table in tables if table is not None and len(table.shape) == 2]
    return min(filter(None, limits), default=DEFAULT_CONTEXT)


def precision_of(graph: ir.Graph) -> str:
    """The type that most of the matrices have."""
    nodes = list(graph.all_nodes())
    kinds = Counter(f"int{attribute(node, 'bits', 4)}" for node in nodes if node.op_type == "MatMulNBits")
    kinds.update("int8" for node in nodes if node.op_type in _INTEGER_PRODUCTS)
    if not kinds:
        for value in graph.initializers.values():
            if (tensor := value.const_value) is not None and tensor.dtype in _PRECISIONS:
                kinds[_PRECISIONS[tensor.dtype]] += tensor.size
    return kinds.most_common(1)[0][0] if kinds else "fp32"
