"""Reads what a layer does to its attention scores: their scale, their cap, and which positions they may see."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from genloop.graph.nodes import attribute, input_at, made_by
from genloop.graph.normalize.mismatch import Mismatch
from genloop.graph.normalize.regions import FUSED, Region
from genloop.graph.normalize.sides import Sides

_HIDDEN = -1e4  # a score this low has no weight
_CHUNK = 5
_CAUSAL = ("is_causal", "unidirectional")

Mask = tuple[ir.Value, bool]  # and whether a true element hides its position


@dataclass(frozen=True)
class Scores:
    scale: float
    softcap: float
    window: int  # how many positions a token sees, itself included, or 0 for all


def read_scores(region: Region, sides: Sides, context: int) -> Scores:
    """The scale and the cap are only candidates, to be tried on random data. The window is checked here."""
    scale, softcap, masks, is_causal = 1.0, 0.0, list[Mask](), False
    for node in region.query_nodes:
        numbers = [sides.number(value, context) for value in sides.operands(node) if node.op_type in ("Mul", "Div")]
        for number in filter(None, numbers):
            scale *= number if node.op_type == "Mul" else 1 / number
    for node in region.other_nodes:
        operands = sides.operands(node)
        numbers = [sides.number(value, context) for value in operands]
        if node.op_type in FUSED:
            mask = input_at(node, 3 if node.op_type == "Attention" else 5)
            if [value for value in node.inputs if value and value.name and value not in sides.data] not in ([], [mask]):
                raise Mismatch(f"its {node.op_type} has a bias or a padding mask")
            scale *= attribute(node, "scale") or sides.manifest.head_dim**-0.5
            softcap, is_causal = attribute(node, "softcap", 0.0), any(map(node.attributes.get_int, _CAUSAL))
            masks += [(mask, False)] if mask else []
            if any("window" in name and attribute(node, name) >= 0 for name in node.attributes):
                raise Mismatch(f"its {node.op_type} has a window of its own")
        elif node.op_type in ("Mul", "Div") and numbers and numbers[0]:
            scale *= numbers[0] if node.op_type == "Mul" else 1 / numbers[0]
            softcap = numbers[0] if any(made_by(value, "Tanh") for value in node.inputs) else softcap
        elif node.op_type == "Add" and operands:
            masks.append((operands[0], False))
        elif node.op_type == "Where" and node.inputs[0] in operands and (numbers[-1] or 0) <= _HIDDEN:
            masks.append((operands[0], node.inputs[2] in sides.data))
        elif operands and not (node.op_type == "Where" and made_by(node.inputs[0], "IsNaN")):
            raise Mismatch(f"its attention has a {node.op_type} node that is neither a scale nor a mask")
    return Scores(scale, softcap, _window(masks, is_causal, sides, context))


def _window(masks: list[Mask], is_causal: bool, sides: Sides, context: int) -> int:
    def distances(past: int, tokens: int) -> NDArray[np.int64]:
        return np.arange(past, past + tokens)[:, None] - np.arange(past + tokens)

    def seen(past: int, tokens: int) -> NDArray[np.bool_]:
        visible = (distances(past, tokens) >= 0) | (not is_causal)
        for value, hides in masks:
            mask = sides.at(value, past, tokens)
            if mask.dtype != bool and not ((mask == 0) | (mask <= _HIDDEN)).all():
                raise Mismatch("it adds a bias to its attention scores")
            if mask.size not in (1, past + tokens, visible.size):
                raise Mismatch("its heads have different masks")
            allowed = mask != hides if mask.dtype == bool else mask == 0
            visible &= allowed.reshape(-1, past + tokens if mask.size > 1 else 1)
        return visible

    window = int(seen(context - 1, 1).sum())
    chunks = [(0, min(context, 256)), (context - 1, 1)]
    chunks += [
        (past, _CHUNK) for past in (window - 3, 2 * window - 3, context // 3, context // 2 - 2, context - _CHUNK)
    ]
    for past, tokens in chunks:
        if past >= 0 and past + tokens <= context:
            apart = distances(past, tokens)
            if not np.array_equal(seen(past, tokens), (apart >= 0) & (apart < window)):
                raise Mismatch("its mask is neither causal nor a sliding window")
    return window if window < context else 0
