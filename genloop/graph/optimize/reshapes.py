"""Reshapes weights in the file, which onnxruntime would do at every load, by a copy that stays resident."""

import math

import onnx_ir as ir

from genloop.graph.nodes import constant, nodes_of
from genloop.graph.surgery import remove_dead_nodes


def fold_weight_reshapes(graph: ir.Graph) -> bool:
    found = False
    for node in nodes_of(graph, "Reshape"):
        tensor, target = map(constant, node.inputs)
        if not isinstance(tensor, ir.ExternalTensor) or target is None or node.outputs[0].is_graph_output():
            continue
        dims = target.numpy().tolist()
        name = f"{node.outputs[0].name}/folded"
        if min(dims, default=0) > 0 and math.prod(dims) == tensor.size:
            place = tensor.location, tensor.offset, tensor.length
            folded = ir.ExternalTensor(*place, tensor.dtype, shape=ir.Shape(dims), name=name, base_dir=tensor.base_dir)
            graph.register_initializer(ir.val(name, const_value=folded))
            node.outputs[0].replace_all_uses_with(graph.initializers[name])
            found = True
    remove_dead_nodes(graph)
    return found
