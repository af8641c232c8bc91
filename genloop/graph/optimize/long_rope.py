"""Makes a long-rope graph's tables inputs.

Its If picks them by the width of the mask, which is wrong for the first chunks of a long prompt and for a short row
beside a long one. It also copies both tables at every pass.
"""

from pathlib import Path

import numpy as np
import onnx_ir as ir

from genloop.graph.nodes import attribute, before_cast, constant, input_at, integers, made_by, nodes_of, scalar
from genloop.graph.surgery import add_input, remove_dead_nodes
from genloop.manifest import COSINES, SINES, table_file

_TABLE_INPUTS = {"GroupQueryAttention": (7, 8), "RotaryEmbedding": (2, 3)}


def tables_as_inputs(graph: ir.Graph, mask: str, folder: Path) -> tuple[int, int] | None:
    """Writes the tables into `folder`. Returns the threshold, and how many positions the long tables have."""
    switches = [node for node in nodes_of(graph, "If") if any(_table_kinds(value) - {-1} for value in node.outputs)]
    if len(switches) != 1 or list(map(_table_kinds, switches[0].outputs)) != [{0}, {1}]:
        return None
    switch, test = switches[0], made_by(switches[0].inputs[0], "Greater")
    if not test or not _is_total_length(test.inputs[0], graph, mask) or (threshold := scalar(test.inputs[1])) is None:
        return None
    branches = {True: attribute(switch, "then_branch"), False: attribute(switch, "else_branch")}
    tables = {long: list(map(_branch_constant, branch.outputs)) for long, branch in branches.items()}
    found = {long: [table for table in pair if table is not None] for long, pair in tables.items()}
    if [len(table.shape) for pair in found.values() for table in pair] != [2] * 4:
        return None
    for index, name in enumerate((COSINES, SINES)):
        for long, pair in found.items():
            np.ascontiguousarray(pair[index].numpy()).view(np.uint8).tofile(table_file(folder, name, long))
        table = found[True][index]
        pairs = table.shape.numpy()[1]
        switch.outputs[index].replace_all_uses_with(add_input(graph, name, table.dtype, "positions", pairs))
    for branch in branches.values():
        for inner in reversed(branch):  # they may use the outer graph's initializers
            inner.resize_inputs(0)
    remove_dead_nodes(graph)
    return int(threshold), found[True][0].shape.numpy()[0]


def _is_total_length(value: ir.Value | None, graph: ir.Graph, mask: str) -> bool:
    """Whether it is what attention is told, or else the mask's width. The last position would be one less."""
    value = before_cast(value)
    if any(before_cast(input_at(node, 6)) is value for node in nodes_of(graph, "GroupQueryAttention")):
        return True
    pick = made_by(value, "Gather")
    shape = made_by(pick.inputs[0], "Shape") if pick and integers(pick, 1) in ([1], [-1]) else None
    source = before_cast(shape.inputs[0]) if shape and not shape.attributes else None
    return source is not None and source.name == mask


def _table_kinds(value: ir.Value) -> set[int]:
    """0 where it is used as cosines, 1 as sines, and -1 as anything else."""
    places = [(index, _TABLE_INPUTS.get(node.op_type, ())) for node, index in value.uses()]
    return {tables.index(index) if index in tables else -1 for index, tables in places}


def _branch_constant(value: ir.Value) -> ir.TensorProtocol | None:
    copy = made_by(value, "Identity")
    return constant(copy.inputs[0] if copy else value)
