"""Changes a graph's floating-point types: throughout, or at its inputs and outputs."""

from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np
import onnx_ir as ir

from genloop.graph.file import map_tensors
from genloop.graph.nodes import attribute, named
from genloop.graph.surgery import cast_output, drop_cast
from genloop.graph.weights import WeightFile
from genloop.manifest import LAYER, Pairs

_FLOAT = ir.DataType.FLOAT
_NARROW = {"float16": ir.DataType.FLOAT16, "bfloat16": ir.DataType.BFLOAT16}
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "stash_type", "softmax_precision")
# These give the type of their first input.
_KEEP_TYPE = {"MatMul", "MatMulNBits", "Add", "Mul", "Gather", "Concat", "GroupQueryAttention", "Reshape"}
_KEEP_TYPE |= {"SimplifiedLayerNormalization", "SkipSimplifiedLayerNormalization", "LayerNormalization", "Gelu"}


def widen(model: ir.Model, names: Collection[str], scratch: Path) -> list[str]:
    """Has a 16-bit graph compute in float32, for a processor that has no such arithmetic.

    Returns those of the named types that the graph had. The widened weights are written into `scratch`.
    """
    narrow = {_NARROW[name] for name in names}
    found: set[ir.DataType] = set()

    def widened(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if tensor.dtype not in narrow:
            return tensor
        found.add(tensor.dtype)
        return weights.add(tensor.name or "", tensor.numpy().astype(np.float32))

    with (scratch / "widened.data").open("wb") as file:
        weights = WeightFile(file)
        map_tensors(model, widened)
    for graph in model.graphs():
        for value in (*graph.inputs, *graph.initializers.values(), *(v for node in graph for v in node.outputs)):
            if value.dtype in narrow:
                found.add(value.dtype)
                value.dtype = _FLOAT
        for node in list(graph):
            for name in _TYPE_ATTRIBUTES:
                if attribute(node, name) in narrow:
                    found.add(ir.DataType(attribute(node, name)))
                    node.attributes[name] = ir.AttrInt64(name, _FLOAT)
    if found:
        _drop_idle_casts(model.graph)
    return [name for name, dtype in _NARROW.items() if dtype in found]


def _drop_idle_casts(graph: ir.Graph) -> None:
    """Casts between 16 and 32 bits now do nothing, and would hide patterns from later passes."""
    floats = {value for value in (*graph.inputs, *graph.initializers.values()) if value.dtype == _FLOAT}
    for node in list(graph):
        is_cast = node.op_type == "Cast" and attribute(node, "to") == _FLOAT
        floats.update(value for value in node.outputs if value.dtype == _FLOAT)
        if is_cast or (node.op_type in _KEEP_TYPE and node.inputs[0] in floats):
            floats.update(node.outputs)
        if is_cast and node.inputs[0] in floats:
            drop_cast(graph, node)


def cast_outputs(graph: ir.Graph, wanted: Mapping[str, int]) -> bool:
    """Casts each output, on the graph's device, to the ONNX type in `wanted`. Other 16-bit ones become float32.

    Layers' hidden states stay as they are: every pass would run those casts, and few passes want them.
    """
    found = False
    for output in list(graph.outputs):
        if str(output.name).startswith(LAYER):
            continue
        is_narrow = output.dtype in (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
        dtype = wanted.get(output.name or "", _FLOAT if is_narrow else output.dtype)
        if dtype is not None and dtype != output.dtype:
            cast_output(graph, output, ir.DataType(dtype))
            found = True
    return found


def one_type_for_each_pair(graph: ir.Graph, pairs: Pairs) -> dict[str, int]:
    """A present is the next pass's past, so the two need one type. Returns that of each present.

    A past that is only cast to its present's type is taken in that type, which rounds nothing that a run without a
    cache would not.
    """
    inputs = named(graph.inputs)
    outputs = named(graph.outputs)
    types = {}
    for past_name, present_name in pairs:
        past = inputs[past_name]
        present = outputs[present_name]
        casts = [node for node in past.consumers() if node.op_type != "Shape"]
        if past.dtype != present.dtype and all(attribute(node, "to") == present.dtype for node in casts):
            past.type = present.type
            for cast in casts:
                drop_cast(graph, cast)
        types[str(present.name)] = int(past.dtype or _FLOAT)
    return types
