"""Some graphs give, or declare, logits for only the last token. Which rows are wanted is genloop's to say."""

import onnx_ir as ir

from genloop.graph.nodes import attribute, downstream, input_at, integers, made_by
from genloop.graph.optimize.hidden_states import head_of
from genloop.graph.surgery import remove_dead_nodes


def logits_for_every_token(graph: ir.Graph, logits: ir.Value) -> None:
    if logits.shape is None or len(logits.shape) != 3:
        return
    shape, head = ir.Shape([logits.shape[0], "sequence_length", logits.shape[2]]), head_of(logits)
    if head and (states := _before_last_token(head.inputs[0])):
        head.replace_input_with(0, states)
        remove_dead_nodes(graph)
        for value in downstream(graph, head.outputs):
            value.shape = None
    logits.shape = shape


def _before_last_token(value: ir.Value | None) -> ir.Value | None:
    """The x of `x[:, -1, None]` or `x[:, -1:]`."""
    if (spread := made_by(value, "Unsqueeze")) and (pick := made_by(spread.inputs[0], "Gather")):
        is_last = (integers(pick, 1), attribute(pick, "axis"), integers(spread, 1)) == ([-1], 1, [1])
        return pick.inputs[0] if is_last else None
    if (cut := made_by(value, "Slice")) and (not input_at(cut, 4) or integers(cut, 4) == [1]):
        return cut.inputs[0] if (integers(cut, 1), integers(cut, 3)) == ([-1], [1]) else None
    return None
