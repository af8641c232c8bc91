"""Makes a long-rope graph's tables inputs.

Its If picks them by the width of the mask, which is wrong for the first chunks of a long prompt and for a short row
beside a long one. It also copies both tables at every pass.
"""

import dataclasses
from pathlib import Path

import numpy as np
import onnx_ir as ir

from genloop.graph import analysis
from genloop.graph.nodes import attribute, before_cast, constant, input_at, integers, made_by, nodes_of, scalar
from genloop.graph.surgery import add_input, remove_dead_nodes
from genloop.manifest import COSINES, SINES, Manifest, table_file

_TABLE_INPUTS = {"GroupQueryAttention": (7, 8), "RotaryEmbedding": (2, 3)}  # the cosines and the sines


def settle_long_rope(graph: ir.Graph, manifest: Manifest, folder: Path) -> tuple[Manifest, bool]:
    """Ends the context where the graph stops being right. Also returns whether a long rope's tables became inputs."""
    threshold, long_positions = tables_as_inputs(graph, manifest.names.mask, folder) or (manifest.long_rope, 0)
    analysis.refuse_unknown_branches(graph, manifest)
    limit = analysis.position_limit(graph, manifest, long_positions)
    if threshold and not long_positions:
        # The graph must pick the long tables itself, in one pass over the first positions.
        has_long_pass = not manifest.single_steps or manifest.first_pass
        if not (has_long_pass and analysis.switches_at(graph, threshold)):
            limit = min(limit, threshold)
    if threshold >= limit:
        threshold = 0
    return dataclasses.replace(manifest, context_length=limit, long_rope=threshold), bool(long_positions)


def tables_as_inputs(graph: ir.Graph, mask: str, folder: Path) -> tuple[int, int] | None:
    """Writes the tables into `folder`. Returns the threshold, and how many positions the long tables have."""
    switches = [node for node in nodes_of(graph, "If") if any(_uses(value) - {None} for value in node.outputs)]
    if len(switches) != 1 or list(map(_uses, switches[0].outputs)) != [{COSINES}, {SINES}]:
        return None
    switch = switches[0]
    condition = made_by(switch.inputs[0], "Greater")
    if not condition or not _is_total_length(condition.inputs[0], graph, mask):
        return None
    threshold = scalar(condition.inputs[1])
    if threshold is None:
        return None
    long_branch, short_branch = attribute(switch, "then_branch"), attribute(switch, "else_branch")
    long, short = _branch_constants(long_branch), _branch_constants(short_branch)
    if [len(table.shape) for table in long + short] != [2] * 4:  # each is [positions, rotated pairs]
        return None
    for index, name in enumerate((COSINES, SINES)):
        for is_long, table in ((True, long[index]), (False, short[index])):
            np.ascontiguousarray(table.numpy()).view(np.uint8).tofile(table_file(folder, name, is_long))
        pairs = long[index].shape.numpy()[1]
        switch.outputs[index].replace_all_uses_with(add_input(graph, name, long[index].dtype, "positions", pairs))
    for branch in (long_branch, short_branch):
        for inner in reversed(branch):  # they may use the outer graph's initializers
            inner.resize_inputs(0)
    remove_dead_nodes(graph)
    return int(threshold), long[0].shape.numpy()[0]


def _is_total_length(value: ir.Value | None, graph: ir.Graph, mask: str) -> bool:
    """Whether it is what attention is told, or else the mask's width. The last position would be one less."""
    value = before_cast(value)
    if any(before_cast(input_at(node, 6)) is value for node in nodes_of(graph, "GroupQueryAttention")):
        return True
    pick = made_by(value, "Gather")
    shape = made_by(pick.inputs[0], "Shape") if pick and integers(pick, 1) in ([1], [-1]) else None
    source = before_cast(shape.inputs[0]) if shape and not shape.attributes else None
    return source is not None and source.name == mask


def _uses(value: ir.Value) -> set[str | None]:
    """What it is used as: COSINES, SINES, or None for anything else."""
    found = set()
    for node, index in value.uses():
        tables = dict(zip(_TABLE_INPUTS.get(node.op_type, ()), (COSINES, SINES), strict=False))
        found.add(tables.get(index))
    return found


def _branch_constants(branch: ir.Graph) -> list[ir.TensorProtocol]:
    """Those of its outputs that are constant."""
    tensors = []
    for value in branch.outputs:
        copy = made_by(value, "Identity")
        tensors.append(constant(copy.inputs[0] if copy else value))
    return [tensor for tensor in tensors if tensor is not None]
