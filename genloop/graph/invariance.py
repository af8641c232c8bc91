"""Whether a graph gives a token the same bits however many others share its pass.

A stock product or attention picks its kernel and its order of sums by the number of rows, and a function such as Tanh
may treat a vector's last elements by other code. So only operators that are known to be harmless are accepted.
"""

import onnx_ir as ir

from genloop.manifest import NATIVE_DOMAIN

_COPYING = {"Concat", "Constant", "ConstantOfShape", "Expand", "Flatten", "Gather", "GatherElements", "GatherND"}
_COPYING |= {"Identity", "Reshape", "Shape", "Size", "Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"}
_CHOOSING = {"Abs", "Clip", "Max", "Min", "Neg", "Relu", "Where", "And", "Not", "Or"}
_CHOOSING |= {"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"}
# Each element is one operation, whose result IEEE 754 fixes.
_CORRECTLY_ROUNDED = {"Add", "Sub", "Mul", "Div", "Cast", "CastLike", "DequantizeLinear"}
_HARMLESS = {("", kind) for kind in _COPYING | _CHOOSING | _CORRECTLY_ROUNDED}
_HARMLESS |= {(NATIVE_DOMAIN, "Chain"), ("com.microsoft", "GatherBlockQuantized")}
_EXACT_ON_INTEGERS = {("", kind) for kind in ("CumSum", "Mod", "Range", "ReduceMax", "ReduceMin", "ReduceSum")}


def is_invariant(graph: ir.Graph) -> bool:
    return all(map(_is_harmless, graph.all_nodes()))


def _is_harmless(node: ir.Node) -> bool:
    kind = node.domain, node.op_type
    if kind in _EXACT_ON_INTEGERS:
        types = [value.dtype for value in (node.inputs[0], node.outputs[0]) if value is not None]
        return any(dtype is not None and dtype.is_integer() for dtype in types)
    return kind in _HARMLESS
