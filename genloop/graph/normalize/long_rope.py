"""Gives a long rope the form that onnxruntime-genai's builder writes: an If on the mask's width picks the tables."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from genloop.graph.nodes import constant, given, input_at, made_by, nodes_of
from genloop.graph.surgery import Writer, remove_dead_nodes
from genloop.manifest import Manifest

Pair = Sequence[NDArray[Any]]  # cosines and sines


def switch_tables(graph: ir.Graph, tables: Sequence[ir.Value], short: Pair, long: Pair, threshold: int) -> None:
    """The GroupQueryAttention nodes that read `tables` get `long` past the threshold, and else `short`."""
    first = next(node for node in graph if tables[0] in node.inputs)
    new = Writer(graph, f"{tables[0].name}/switch", first)
    branches = {}
    for name, pair in {"then_branch": long, "else_branch": short}.items():
        branch = branches[name] = ir.Graph([], [], nodes=[], name=name)
        inner = Writer(branch, f"{tables[0].name}/{name}")
        branch.outputs.extend(inner.op("Identity", new.constant(table)) for table in pair)
    is_long = new.op("Greater", first.inputs[6], new.constant(np.int32(threshold)))
    ir.convenience.replace_all_uses_with(tables, new.node("If", [is_long], branches, 2))
    remove_dead_nodes(graph)


def read_stacked_tables(graph: ir.Graph, manifest: Manifest) -> Manifest:
    """Takes the threshold and the context from rotary tables that are stacked, if the graph has such."""
    rows = _stacked_rows(graph)
    if not rows:
        return manifest
    short_rows, long_rows = rows
    context = min(long_rows, manifest.context_length or long_rows)
    return dataclasses.replace(manifest, long_rope=short_rows, context_length=context)


def _stacked_rows(graph: ir.Graph) -> tuple[int, int] | None:
    """mobius stores the long tables below the short ones, so that position 0 occurs twice. Returns the rows of each."""
    sines = [input_at(node, 8) for node in nodes_of(graph, "GroupQueryAttention")]
    sines += [input_at(node, 3 if node.domain else 2) for node in nodes_of(graph, "RotaryEmbedding")]
    if not sines:
        return None
    lookup = made_by(sines[0], "Gather")
    table = constant(lookup.inputs[0] if lookup else sines[0])
    if table is None or len(table.shape) != 2:
        return None
    starts = np.flatnonzero(~table.numpy().any(axis=1))  # only position 0 has nothing but zeros for its sines
    if len(starts) != 2 or starts[0] != 0 or starts[1] < 2:
        return None
    return int(starts[1]), table.shape.numpy()[0] - int(starts[1])


def unstack_tables(graph: ir.Graph) -> None:
    """Switches between stacked tables, as GroupQueryAttention would read on from the short ones into the long ones."""
    pairs = {tuple(given(node)[-2:]) for node in nodes_of(graph, "GroupQueryAttention") if len(node.inputs) == 9}
    rows = _stacked_rows(graph) if len(pairs) == 1 else None
    if not rows:
        return
    threshold, _ = rows
    tables = pairs.pop()
    arrays = [tensor.numpy() for tensor in map(constant, tables) if tensor is not None]
    short = [array[:threshold] for array in arrays]
    long = [array[threshold:] for array in arrays]
    switch_tables(graph, tables, short, long, threshold)
