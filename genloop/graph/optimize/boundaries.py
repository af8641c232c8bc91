"""Casts at a graph's edges, on its device, so that whatever reads an output gets the type that it declares."""

from collections.abc import Mapping

import onnx_ir as ir

from genloop.graph.nodes import attribute, named
from genloop.graph.surgery import cast_output, drop_cast
from genloop.manifest import Pairs

_FLOAT = ir.DataType.FLOAT


def cast_outputs(graph: ir.Graph, wanted: Mapping[str, int]) -> bool:
    """Each output gets the ONNX type that is wanted for it. Other 16-bit ones become float32."""
    found = False
    for output in list(graph.outputs):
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
    inputs, outputs, types = named(graph.inputs), named(graph.outputs), {}
    for past, present in ((inputs[past], outputs[present]) for past, present in pairs):
        casts = [node for node in past.consumers() if node.op_type != "Shape"]
        if past.dtype != present.dtype and all(attribute(node, "to") == present.dtype for node in casts):
            past.type = present.type
            for cast in casts:
                drop_cast(graph, cast)
        types[str(present.name)] = int(past.dtype or _FLOAT)
    return types
