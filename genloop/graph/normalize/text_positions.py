"""Multimodal rope gives a token three positions: in time, height and width. For text the three are the same."""

import onnx_ir as ir

from genloop.errors import ModelError
from genloop.graph.nodes import attribute, required_inputs
from genloop.graph.surgery import substitute, writer_at
from genloop.manifest import Manifest

_SECTION_ATTRIBUTES = ("mrope_section", "mrope_layout")  # which pairs turn by which of the three


def one_position_for_each_token(graph: ir.Graph, manifest: Manifest) -> None:
    """Gives a text model's graph the usual positions, [batch, tokens], and the usual rotary operator."""
    inputs = required_inputs(graph)
    positions = inputs.get(manifest.names.positions)
    if positions is None or positions.shape is None or len(positions.shape) != 3:
        return
    is_text_only = manifest.names.ids in inputs and "vision" not in manifest.stages
    if not is_text_only or not all(_is_rotation(node, index) for node, index in positions.uses()):
        raise ModelError(
            f"{manifest.decoder} takes several positions for each token, {positions.shape}. genloop supports that "
            "only for text, in onnxruntime-genai 0.18's form. Export the text model alone, with its embeddings."
        )
    positions.shape = ir.Shape(positions.shape[1:])
    for node in positions.consumers():
        attributes = {name: attribute(node, name) for name in node.attributes if name not in _SECTION_ATTRIBUTES}
        old = node.outputs[0]
        new = writer_at(node, "text").op("RotaryEmbedding", *node.inputs, **attributes)
        new.type = old.type
        new.shape = old.shape
        substitute(old, new)
        graph.remove(node, safe=True)


def _is_rotation(node: ir.Node, index: int) -> bool:
    return (node.domain, node.op_type, index) == ("com.microsoft", "MRotaryEmbedding", 1)
