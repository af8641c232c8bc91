"""Long rope in the way of onnxruntime-genai's builder: an If on the mask's width picks the tables."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from genloop.graph.nodes import constant, given, input_at, made_by, nodes_of
from genloop.graph.surgery import Writer, remove_dead_nodes

Pair = Sequence[NDArray[Any]]  # cosines and sines


def switch_tables(graph: ir.Graph, tables: Sequence[ir.Value], short: Pair, long: Pair, threshold: int) -> None:
    """The GroupQueryAttention nodes that read `tables` get `long` past the threshold, and else `short`."""
    first = next(node for node in graph if tables[0] in node.inputs)
    new, branches = Writer(graph, f"{tables[0].name}/switch", first), {}
    for name, pair in {"then_branch": long, "else_branch": short}.items():
        branch = branches[name] = ir.Graph([], [], nodes=[], name=name)
        inner = Writer(branch, f"{tables[0].name}/{name}")
        branch.outputs.extend(inner.op("Identity", new.constant(table)) for table in pair)
    is_long = new.op("Greater", first.inputs[6], new.constant(np.int32(threshold)))
    ir.convenience.replace_all_uses_with(tables, new.node("If", [is_long], branches, 2))
    remove_dead_nodes(graph)


def stacked_rows(graph: ir.Graph) -> tuple[int, int] | None:
    """mobius stores the long tables below the short ones, so that position 0 occurs twice. Returns the rows of each."""
    sines = [input_at(node, 8) for node in nodes_of(graph, "GroupQueryAttention")]
    sines += [input_at(node, 3 if node.domain else 2) for node in nodes_of(graph, "RotaryEmbedding")]
    lookup = made_by(sines[0], "Gather") if sines else None
    table = constant(lookup.inputs[0] if lookup else next(iter(sines), None))
    if table is None or len(table.shape) != 2:
        return None
    starts = np.flatnonzero(~table.numpy().any(axis=1))
    if len(starts) != 2 or starts[0] != 0 or starts[1] < 2:
        return None
    return int(starts[1]), table.shape.numpy()[0] - int(starts[1])


def unstack_tables(graph: ir.Graph) -> None:
    """GroupQueryAttention would read on from the end of the short tables into the start of the long ones."""
    pairs = {tuple(given(node)[-2:]) for node in nodes_of(graph, "GroupQueryAttention") if len(node.inputs) == 9}
    if len(pairs) == 1 and (rows := stacked_rows(graph)):
        tables, threshold = pairs.pop(), rows[0]
        arrays = [tensor.numpy() for tensor in map(constant, tables) if tensor is not None]
        switch_tables(graph, tables, [a[:threshold] for a in arrays], [a[threshold:] for a in arrays], threshold)
