"""Position embeddings that a graph picks by the length of its past, which a shared cache no longer tells."""

import numpy as np
import onnx_ir as ir

from genloop.graph.nodes import downstream, named, nodes_of
from genloop.graph.normalize.forms import token_width
from genloop.graph.normalize.mismatch import Mismatch
from genloop.graph.normalize.sides import Sides
from genloop.graph.surgery import add_input, writer_at


def look_up_positions(graph: ir.Graph, sides: Sides, context: int) -> None:
    """Each becomes a row of a table, chosen by the positions input."""
    names, inputs = sides.manifest.names, named(graph.inputs)
    pasts = [inputs[past] for past, _ in names.cache]
    lengths = [node.outputs[0] for past in pasts for node in past.consumers() if node.op_type == "Shape"]
    counted = downstream(graph, lengths + [value for name, value in inputs.items() if name == names.mask])
    for node in nodes_of(graph, "Add"):
        width = token_width(node.outputs[0])
        for value in counted.intersection(sides.operands(node)) if width else ():
            table = sides.at(value, 0, context)
            for past, tokens in ((0, 2), (context // 2, 1), (context - 3, 3)):
                part = sides.at(value, past, tokens).ravel()
                start, stop = past * table.shape[-1], (past + tokens) * table.shape[-1]
                if table.size != context * table.shape[-1] or not np.array_equal(part, table.ravel()[start:stop]):
                    raise Mismatch("it adds something to its tokens that depends on more than their positions")
            if names.positions not in inputs:
                inputs[names.positions] = add_input(graph, names.positions, ir.DataType.INT64, "batch_size", "tokens")
            new = writer_at(node, "positions")
            rows = new.op("Gather", new.constant(table.reshape(context, -1)), inputs[names.positions])
            if pasts[0].dtype != ir.DataType.FLOAT:
                rows = new.op("CastLike", rows, node.inputs[1 - node.inputs.index(value)])
            rows.meta.update(node.outputs[0].meta)
            node.replace_input_with(node.inputs.index(value), rows)
