"""Has an embedding graph put image features in place of some tokens' embeddings."""

import numpy as np
import onnx_ir as ir

from genloop.errors import ModelError
from genloop.graph.nodes import required_inputs
from genloop.graph.surgery import Writer, add_input, remove_dead_nodes, replace_output
from genloop.manifest import FEATURE_ROWS, FEATURES, TensorNames


def merge_features(graph: ir.Graph, names: TensorNames) -> None:
    """Adds the inputs FEATURES and FEATURE_ROWS, and gives the ids and the one output the decoder's names for them."""
    ids, *others = sorted(required_inputs(graph).values(), key=lambda value: "ids" not in str(value.name))
    _bypass_own_merge(graph, others)
    for value in others:  # the graph's own feature inputs become empty constants
        if value.dtype is None or not value.dtype.is_floating_point() or value.shape is None:
            raise ModelError(f"The embedding graph needs the input {value.name!r}, which genloop cannot supply.")
        shape = [axis if isinstance(axis, int) else 0 for axis in value.shape]
        graph.inputs.remove(value)
        value.const_value = ir.tensor(np.zeros(shape, value.dtype.numpy()), name=value.name)
        value.shape = None
        graph.register_initializer(value)

    new = Writer(graph, "genloop.merge")
    embeds, *unused = graph.outputs
    for value in unused:
        graph.outputs.remove(value)
    features = add_input(graph, FEATURES, ir.DataType.FLOAT, "feature_rows", "hidden_size")
    rows = add_input(graph, FEATURE_ROWS, ir.DataType.INT64, "merged_batch", "merged_tokens")
    is_text = new.op("Reshape", new.op("Less", rows, new.integers(0)), new.integers(0, 0, 1))
    merged = new.op("Where", is_text, new.op("Cast", embeds, to=ir.DataType.FLOAT), new.op("Gather", features, rows))
    merged.dtype = ir.DataType.FLOAT
    merged.shape = embeds.shape
    replace_output(graph, embeds, merged)
    ids.name = names.ids
    merged.name = names.embeds
    remove_dead_nodes(graph)


def _bypass_own_merge(graph: ir.Graph, features: list[ir.Value]) -> None:
    """Has the node that scatters the graph's own features pass the text's embeddings through.

    Otherwise an image token that stands for no image, as a model may generate, would fail or be given zeros.
    """
    from_features = set(features)
    for node in graph:
        if from_features.isdisjoint(node.inputs):
            continue
        from_features.update(node.outputs)
        text_input = {"Where": 2, "ScatterND": 0}.get(node.op_type)
        if text_input is None or node.outputs[0] is not graph.outputs[0]:
            continue
        text = node.inputs[text_input]
        if text not in from_features:
            node.op_type = "Identity"
            node.attributes.clear()
            node.resize_inputs(1)
            node.replace_input_with(0, text)
