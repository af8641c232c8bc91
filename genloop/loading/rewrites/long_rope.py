"""Makes a long-rope graph's tables inputs.

Its If picks them by the width of the mask, which is wrong for the first chunks of a long prompt and for a short row
beside a long one. It also copies both tables at every pass.
"""

from pathlib import Path

import numpy as np
import onnx_ir as ir

from genloop.loading.manifest import COSINES, SINES, table_file
from genloop.loading.rewrites.nodes import attribute, constant, nodes_of
from genloop.loading.rewrites.surgery import add_input, remove_dead_nodes

_TABLE_INPUTS = {"GroupQueryAttention": (7, 8), "RotaryEmbedding": (2, 3)}


def tables_as_inputs(graph: ir.Graph, folder: Path) -> tuple[int, int] | None:
    """Writes the tables into `folder`. Returns the threshold, and how many positions the long tables have."""
    for node in nodes_of(graph, "If"):
        test = node.inputs[0].producer() if node.inputs[0] else None
        threshold = constant(test.inputs[1]) if test and test.op_type == "Greater" else None
        if threshold is None or list(map(_table_kind, node.outputs)) != [{0}, {1}]:
            continue
        branches = {True: attribute(node, "then_branch"), False: attribute(node, "else_branch")}
        tables = {long: list(map(_branch_constant, branch.outputs)) for long, branch in branches.items()}
        found = {long: [table for table in pair if table is not None] for long, pair in tables.items()}
        if [len(table.shape) for pair in found.values() for table in pair] != [2] * 4:
            continue
        for index, name in enumerate((COSINES, SINES)):
            for long, pair in found.items():
                np.ascontiguousarray(pair[index].numpy()).view(np.uint8).tofile(table_file(folder, name, long))
            table = found[True][index]
            pairs = table.shape.numpy()[1]
            node.outputs[index].replace_all_uses_with(add_input(graph, name, table.dtype, "positions", pairs))
        for branch in branches.values():
            for inner in reversed(branch):  # they may use the outer graph's initializers
                inner.resize_inputs(0)
        remove_dead_nodes(graph)
        return int(threshold.numpy().item()), found[True][0].shape.numpy()[0]
    return None


def _table_kind(value: ir.Value) -> set[int]:
    """0 where it is used as cosines, 1 as sines, and -1 as anything else."""
    places = [(index, _TABLE_INPUTS.get(node.op_type, ())) for node, index in value.uses()]
    return {tables.index(index) if index in tables else -1 for index, tables in places}


def _branch_constant(value: ir.Value) -> ir.TensorProtocol | None:
    node = value.producer()
    return constant(node.inputs[0] if node is not None and node.op_type == "Identity" else value)
