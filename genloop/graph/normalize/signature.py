"""Gives every exporter's decoder the same inputs, and logits for all of its tokens."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from genloop.errors import ModelError
from genloop.graph.nodes import (
    attribute,
    constant,
    downstream,
    input_at,
    integers,
    made_by,
    named,
    nodes_of,
    required_inputs,
)
from genloop.graph.optimize.head import head_of
from genloop.graph.surgery import Writer, remove_dead_nodes
from genloop.manifest import Manifest

# Inputs that follow from the other inputs.
_BOOKKEEPING = ("num_logits_to_keep", "logits_to_keep", "cache_indirection", "cache_position", "past_sequence_length")


def plain_inputs(graph: ir.Graph, manifest: Manifest) -> Manifest:
    """Gives the inputs their usual names and types, and removes those that are mere bookkeeping."""
    names = manifest.names
    inputs = required_inputs(graph)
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
        value = inputs.get(name)
        if value is not None and value.dtype == ir.DataType.INT32:
            users = list(value.uses())
            value.dtype = ir.DataType.INT64
            narrow = Writer(graph, name, graph[0]).op("Cast", value, to=ir.DataType.INT32)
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
    """Has the graph compute its _BOOKKEEPING inputs itself. `start` writes at its beginning."""
    inputs = required_inputs(graph)
    pasts = [value for name, value in inputs.items() if name.startswith("past") and _has_free_length(value)]
    found = [(name, inputs[name]) for name in _BOOKKEEPING if name in inputs]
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
        elif value.uses():  # a cache_indirection can go only if nothing reads it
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
    context_length = min(filter(None, [manifest.context_length, *limits]), default=0)
    return dataclasses.replace(manifest, context_length=context_length)


def logits_for_every_token(graph: ir.Graph, manifest: Manifest) -> None:
    """Some graphs give, or declare, logits for only the last token. Which rows are wanted is genloop's to say."""
    logits = named(graph.outputs)[manifest.names.logits]
    if logits.shape is None or len(logits.shape) != 3:
        return
    shape = ir.Shape([logits.shape[0], "sequence_length", logits.shape[2]])
    head = head_of(logits)
    states = _before_last_token(head.inputs[0]) if head else None
    if head and states:
        head.replace_input_with(0, states)
        remove_dead_nodes(graph)
        for value in downstream(graph, head.outputs):
            value.shape = None
    logits.shape = shape


def _before_last_token(value: ir.Value | None) -> ir.Value | None:
    """The x of `x[:, -1, None]` or `x[:, -1:]`."""
    unsqueeze = made_by(value, "Unsqueeze")
    pick = made_by(unsqueeze.inputs[0], "Gather") if unsqueeze else None
    if unsqueeze and pick:
        is_last = (integers(pick, 1), attribute(pick, "axis"), integers(unsqueeze, 1)) == ([-1], 1, [1])
        return pick.inputs[0] if is_last else None
    cut = made_by(value, "Slice")
    if cut and (not input_at(cut, 4) or integers(cut, 4) == [1]):
        return cut.inputs[0] if (integers(cut, 1), integers(cut, 3)) == ([-1], [1]) else None
    return None
