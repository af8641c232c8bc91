"""Gives a decoder's inputs their usual names and types, and removes those that are mere bookkeeping."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from genloop.errors import ModelError
from genloop.graph.nodes import attribute, constant, nodes_of, required_inputs
from genloop.graph.surgery import Writer, remove_dead_nodes
from genloop.manifest import Manifest

_INT64 = ir.DataType.INT64


def plain_inputs(graph: ir.Graph, manifest: Manifest) -> Manifest:
    names, inputs = manifest.names, required_inputs(graph)
    if names.ids not in inputs and "decoder_input_ids" in inputs:
        inputs["decoder_input_ids"].name = names.ids
        inputs = required_inputs(graph)
    tokens = inputs.get(names.ids) or inputs.get(names.embeds)
    if tokens is None:
        raise ModelError(
            f"{manifest.decoder} is not a decoder: it takes {', '.join(list(inputs)[:6])}, and no {names.ids!r}. "
            "Pass the model's folder, or its decoder."
        )
    _forget_shared_buffers(graph)
    start = Writer(graph, "genloop.inputs", graph[0])
    _compute_bookkeeping(graph, tokens, start)
    for name in (names.ids, names.mask, names.positions):
        if (value := inputs.get(name)) is not None and value.dtype == ir.DataType.INT32:
            users = list(value.uses())
            value.dtype, narrow = _INT64, Writer(graph, name, graph[0]).op("Cast", value, to=ir.DataType.INT32)
            for node, index in users:
                node.replace_input_with(index, narrow)
    return _within_position_tables(inputs.get(names.positions), manifest)


def _forget_shared_buffers(graph: ir.Graph) -> None:
    """A cache as short as the window, or one that beams share, cannot be rewound. An ordinary one computes the same."""
    for node in nodes_of(graph, "GroupQueryAttention"):
        if attribute(node, "sliding_window_cache") and attribute(node, "local_window_size", -1) > 0:
            del node.attributes["sliding_window_cache"]
            _free_lengths(node.inputs[3:5], node.outputs[1:3])
    for node in nodes_of(graph, "MultiHeadAttention"):
        if any(value is not None and value.name for value in node.inputs[8:]):
            node.resize_inputs(8)
            _free_lengths(node.inputs[6:8], node.outputs[1:3])


def _free_lengths(pasts: Sequence[ir.Value | None], presents: Sequence[ir.Value]) -> None:
    for values, length in ((pasts, "past_sequence_length"), (presents, "total_sequence_length")):
        for value in values:
            if value is not None and value.shape is not None and len(value.shape) == 4:
                value.shape = ir.Shape([*value.shape[:2], length, value.shape[3]])


def _compute_bookkeeping(graph: ir.Graph, tokens: ir.Value, start: Writer) -> None:
    inputs = required_inputs(graph)
    pasts = [value for name, value in inputs.items() if name.startswith("past") and _has_free_length(value)]
    known = ["num_logits_to_keep", "logits_to_keep", "cache_indirection", "cache_position", "past_sequence_length"]
    found = [(name, inputs[name]) for name in known if name in inputs]
    if not found or not pasts:
        return

    def length(value: ir.Value, axis: int) -> ir.Value:
        return start.op("Gather", start.op("Shape", value), start.constant(np.int64(axis)))

    past = length(pasts[0], 2)
    for name, value in found:
        if name == "cache_position":
            made = start.op("Range", past, start.op("Add", past, length(tokens, 1)), start.constant(np.int64(1)))
        elif name == "past_sequence_length":
            made = start.op("Reshape", past, start.integers(*[1] * len(value.shape or ())))
        elif name.endswith("logits_to_keep"):
            made = start.constant(np.zeros([1] * len(value.shape or ()), np.int64))  # 0 keeps all
        elif value.uses():
            continue
        if value.uses():
            value.replace_all_uses_with(start.op("Cast", made, to=value.dtype))
        graph.inputs.remove(value)
    remove_dead_nodes(graph)


def _has_free_length(past: ir.Value) -> bool:
    """A recurrent state may have four axes too, of fixed sizes."""
    return past.shape is not None and len(past.shape) == 4 and not isinstance(past.shape[2], int)


def _within_position_tables(positions: ir.Value | None, manifest: Manifest) -> Manifest:
    """Some configs promise more positions than the graph has rows for."""
    users = [node for node in (positions.consumers() if positions else ()) if node.op_type == "Gather"]
    tables = [constant(node.inputs[0]) for node in users if attribute(node, "axis", 0) == 0]
    limits = [table.shape.numpy()[0] for table in tables if table is not None]
    return dataclasses.replace(
        manifest, context_length=min(filter(None, [manifest.context_length, *limits]), default=0)
    )
