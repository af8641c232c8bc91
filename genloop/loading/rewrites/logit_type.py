"""Has a 16-bit graph give float32 logits, on its device."""

import onnx_ir as ir

from genloop.loading.manifest import Manifest


def float32_logits(graph: ir.Graph, manifest: Manifest) -> bool:
    index, logits = next((i, value) for i, value in enumerate(graph.outputs) if value.name == manifest.names.logits)
    if logits.dtype == ir.DataType.FLOAT:
        return False
    widened = ir.val(logits.name, ir.DataType.FLOAT, logits.shape)
    logits.name = f"{logits.name}/narrow"
    graph.append(ir.node("Cast", [logits], {"to": ir.DataType.FLOAT}, outputs=[widened]))
    graph.outputs[index] = widened
    return True
