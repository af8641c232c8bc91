"""Has an embedding graph put image features in place of some tokens' embeddings."""

import numpy as np
import onnx_ir as ir

from genloop.errors import ModelError
from genloop.graph.nodes import required_inputs
from genloop.graph.surgery import Writer, add_input, remove_dead_nodes, replace_output
from genloop.manifest import FEATURE_ROWS, FEATURES, TensorNames


def merge_features(graph: ir.Graph, names: TensorNames) -> None:
    """Leaves the decoder's names for the ids and the one output. A merge of the graph's own is given no features."""
    ids, *others = sorted(required_inputs(graph).values(), key=lambda value: "ids" not in str(value.name))
    _bypass_own_merge(graph, others)
    for value in others:
        if value.dtype is None or not value.dtype.is_floating_point() or value.shape is None:
            raise ModelError(f"The embedding graph needs the input {value.name!r}, which genloop cannot supply.")
        shape = [axis if isinstance(axis, int) else 0 for axis in value.shape]
        graph.inputs.remove(value)
        value.const_value, value.shape = ir.tensor(np.zeros(shape, value.dtype.numpy()), name=value.name), None
        graph.register_initializer(value)

    new = Writer(graph, "genloop.merge")
    embeds, *unused = graph.outputs
    for value in unused:
        graph.outputs.remove(value)
    features = add_input(graph, FEATURES, ir.DataType.FLOAT, "feature_rows", "hidden_size")
    rows = add_input(graph, FEATURE_ROWS, ir.DataType.INT64, "merged_batch", "merged_tokens")
    is_text = new.op("Reshape", new.op("Less", rows, new.integers(0)), new.integers(0, 0, 1))
    merged = new.op("Where", is_text, new.op("Cast", embeds, to=ir.DataType.FLOAT), new.op("Gather", features, rows))
    merged.dtype, merged.shape = ir.DataType.FLOAT, embeds.shape
    replace_output(graph, embeds, merged)
    ids.name, merged.name = names.ids, names.embeds
    remove_dead_nodes(graph)


def _bypass_own_merge(graph: ir.Graph, features: list[ir.Value]) -> None:
    """Else an image token that stands for no image, as a model may generate, would fail or be given zeros."""
    merged = set(features)
    for node in graph:
        side = {"Where": 2, "ScatterND": 0}.get(node.op_type)
        if not merged.isdisjoint(node.inputs):
            merged.update(node.outputs)
            if side is not None and node.outputs[0] is graph.outputs[0] and node.inputs[side] not in merged:
                node.op_type, text = "Identity", node.inputs[side]
                node.attributes.clear()
                node.resize_inputs(1)
                node.replace_input_with(0, text)
