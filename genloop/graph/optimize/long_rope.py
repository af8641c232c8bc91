"""Makes a long-rope graph's tables inputs.

Its If picks them by the width of the mask, which is wrong for the first chunks of a long prompt and for a short row
beside a long one. It also copies both tables at every pass.
"""

import dataclasses
from pathlib import Path

import numpy as np
import onnx_ir as ir

from genloop.graph import analysis
from genloop.graph.nodes import attribute
from genloop.graph.normalize.long_rope import find_switch
from genloop.graph.surgery import add_input, remove_dead_nodes
from genloop.manifest import COSINES, SINES, Manifest, table_file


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
    switch = find_switch(graph, mask)
    if switch is None:
        return None
    for name, output, short, long in zip((COSINES, SINES), switch.node.outputs, switch.short, switch.long, strict=True):
        for is_long, table in ((True, long), (False, short)):
            np.ascontiguousarray(table.numpy()).view(np.uint8).tofile(table_file(folder, name, is_long))
        output.replace_all_uses_with(add_input(graph, name, long.dtype, "positions", long.shape.numpy()[1]))
    for branch in ("then_branch", "else_branch"):
        for inner in reversed(attribute(switch.node, branch)):  # they may use the outer graph's initializers
            inner.resize_inputs(0)
    remove_dead_nodes(graph)
    return switch.threshold, switch.long_positions
