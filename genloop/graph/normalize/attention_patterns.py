"""Finds a layer's spelt-out attention, and reads its scale, its soft cap and its window off the graph."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from genloop.graph.nodes import attribute, given, input_at, made_by, scalar
from genloop.graph.normalize.fusions import RMS_NORM
from genloop.graph.normalize.position_values import PositionValues
from genloop.graph.normalize.probe import Mismatch
from genloop.graph.normalize.shapes import observation_of, seen_integers, token_width

_FUSED = {"Attention": 4, "MultiHeadAttention": 6}  # with the index of the past keys among their inputs

# What attention may consist of. None has a threshold, so what random data shows of them holds for all data.
_KNOWN = {"Reshape", "Transpose", "Unsqueeze", "Squeeze", "Expand", "Tile", "Slice", "Split", "Concat", "Cast", "Neg"}
_KNOWN |= {"Add", "Sub", "Mul", "Div", "MatMul", "Softmax", "Tanh", "IsNaN", "Where"}
_KNOWN |= {"RotaryEmbedding", RMS_NORM, *_FUSED}
_HIDDEN = -1e4  # a score this low has no weight
_CHUNK = 5  # tokens in each probe of a mask
_CAUSAL = ("is_causal", "unidirectional")

Mask = tuple[ir.Value, bool]  # and whether a true element hides its position


@dataclass(frozen=True)
class AttentionRegion:
    """The weightless nodes between a layer's q, k and v projections and its output projection."""

    query: ir.Value  # these four are [batch, tokens, width]
    key: ir.Value
    value: ir.Value
    result: ir.Value
    query_nodes: list[ir.Node]  # that see only the new queries
    key_nodes: list[ir.Node]  # that see only the new keys
    other_nodes: list[ir.Node]


def find_region(pasts: list[ir.Value], presents: list[ir.Value], data: set[ir.Value]) -> AttentionRegion:
    """`pasts` and `presents` are one layer's keys and values. `data` is all that depends on which tokens were fed."""
    new_keys = _appended(pasts[0], presents[0], 0)
    new_values = _appended(pasts[1], presents[1], 1)
    result = _result(presents[0])
    nodes, sources = _trace_back(given(_producer(result)), data, pasts)
    key_nodes, keys = _trace_back([new_keys], data, pasts)
    _, values = _trace_back([new_values], data, pasts)
    queries = [source for source in sources if source not in keys + values]
    if [len(queries), len(keys), len(values)] != [1, 1, 1] or keys == values:
        raise Mismatch("its attention does not read one projection each for queries, keys and values")
    reached = set(pasts + keys + values)
    query_nodes = []
    other_nodes = []
    for node in [*nodes, _producer(result)]:
        if node.op_type not in _KNOWN:
            raise Mismatch(f"its attention has a {node.op_type} node, which GroupQueryAttention cannot stand for")
        if not reached.intersection(node.inputs):
            query_nodes.append(node)
            continue
        reached.update(node.outputs)
        if node not in key_nodes:
            other_nodes.append(node)
    return AttentionRegion(queries[0], keys[0], values[0], result, query_nodes, key_nodes, other_nodes)


def refuse_cuts(graph: ir.Graph, data: set[ir.Value]) -> None:
    """Refuses a graph that keeps only its last so many positions, as the short probes would not show that."""
    for node in graph:
        if node.op_type == "Slice" and node.inputs[0] in data:
            observed = observation_of(node.inputs[0])
            axes = seen_integers(node, 3)
            if not observed or not axes or any(observed.fixed(axis) is None for axis in axes):
                raise Mismatch("it cuts its tokens or its cache to a length")


def _producer(value: ir.Value) -> ir.Node:
    node = value.producer()
    if node is None:
        raise Mismatch(f"its attention reads the input {value.name}")
    return node


def _appended(past: ir.Value, present: ir.Value, index: int) -> ir.Value:
    """What `present` adds to `past`. `index` is 0 for keys, and 1 for values."""
    node = _producer(present)
    if node.op_type == "Concat" and len(node.inputs) == 2 and node.inputs[0] is past:
        return given(node)[1]
    if node.op_type in _FUSED and input_at(node, _FUSED[node.op_type] + index) is past:
        return given(node)[1 + index]
    raise Mismatch(f"{present.name} is not its past with the new tokens appended")


def _result(present: ir.Value) -> ir.Value:
    """The first value after the cache that has a row for each token again."""
    ends = []
    seen = set()
    waiting = list(_producer(present).outputs)
    while waiting:
        value = waiting.pop()
        if value not in seen:
            seen.add(value)
            if token_width(value):
                ends.append(value)
            else:
                waiting += [made for user in value.consumers() if user.op_type != "Shape" for made in user.outputs]
    if len(ends) != 1:
        raise Mismatch(f"{present.name} is not read by exactly one attention")
    return ends[0]


def _trace_back(
    ends: list[ir.Value], data: set[ir.Value], pasts: list[ir.Value]
) -> tuple[list[ir.Node], list[ir.Value]]:
    """The nodes that lead to `ends`, each after those that it reads, and the projections that they start from."""
    nodes: dict[ir.Node, None] = {}
    sources: dict[ir.Value, None] = {}

    def visit(value: ir.Value) -> None:
        if value not in data or value in pasts or value.producer() in nodes:
            return
        scaling = made_by(value, "Mul", "Div")
        is_inner = made_by(value, "RotaryEmbedding") or (scaling and scalar(scaling.inputs[1]) is not None)
        if token_width(value) and not is_inner:
            sources[value] = None
            return
        for each in given(_producer(value)):
            visit(each)
        nodes[_producer(value)] = None

    for end in ends:
        visit(end)
    return list(nodes), list(sources)


@dataclass(frozen=True)
class ScoreSettings:
    """What a layer does to its attention scores."""

    scale: float
    softcap: float
    window: int  # how many positions a token sees, itself included, or 0 for all


def read_scores(region: AttentionRegion, positional: PositionValues, context: int) -> ScoreSettings:
    """The scale and the cap are only candidates, to be tried on random data. The window is checked here."""
    scale = _query_scale(region, positional, context)
    softcap = 0.0
    is_causal = False
    masks: list[Mask] = []
    for node in region.other_nodes:
        operands = positional.operands(node)
        numbers = [positional.number(value, context) for value in operands]
        if node.op_type in _FUSED:
            if mask := _mask_of_fused(node, positional.data):
                masks.append((mask, False))
            scale *= attribute(node, "scale") or positional.manifest.head_dim**-0.5
            softcap = attribute(node, "softcap", 0.0)
            is_causal = any(map(node.attributes.get_int, _CAUSAL))
        elif node.op_type in ("Mul", "Div") and numbers and numbers[0]:
            scale *= numbers[0] if node.op_type == "Mul" else 1 / numbers[0]
            if any(made_by(value, "Tanh") for value in node.inputs):  # cap * tanh(scores / cap)
                softcap = numbers[0]
        elif node.op_type == "Add" and operands:
            masks.append((operands[0], False))
        elif node.op_type == "Where" and node.inputs[0] in operands and (numbers[-1] or 0) <= _HIDDEN:
            masks.append((operands[0], node.inputs[2] in positional.data))
        elif operands and not (node.op_type == "Where" and made_by(node.inputs[0], "IsNaN")):
            raise Mismatch(f"its attention has a {node.op_type} node that is neither a scale nor a mask")
    return ScoreSettings(scale, softcap, _window(masks, is_causal, positional, context))


def _query_scale(region: AttentionRegion, positional: PositionValues, context: int) -> float:
    scale = 1.0
    for node in region.query_nodes:
        if node.op_type in ("Mul", "Div"):
            for value in positional.operands(node):
                if number := positional.number(value, context):
                    scale *= number if node.op_type == "Mul" else 1 / number
    return scale


def _mask_of_fused(node: ir.Node, data: set[ir.Value]) -> ir.Value | None:
    """The mask of an Attention or a MultiHeadAttention, if it has one. Any other limit on what it sees is refused."""
    mask = input_at(node, 3 if node.op_type == "Attention" else 5)
    if [value for value in given(node) if value not in data] not in ([], [mask]):
        raise Mismatch(f"its {node.op_type} has a bias or a padding mask")
    if any("window" in name and attribute(node, name) >= 0 for name in node.attributes):
        raise Mismatch(f"its {node.op_type} has a window of its own")
    return mask


def _window(masks: list[Mask], is_causal: bool, positional: PositionValues, context: int) -> int:
    """The sliding window that the masks amount to, or 0 if they are only causal."""

    def distances(past: int, tokens: int) -> NDArray[np.int64]:
        """`[tokens, past + tokens]`: how far each position lies behind each new token."""
        return np.arange(past, past + tokens)[:, None] - np.arange(past + tokens)

    def seen(past: int, tokens: int) -> NDArray[np.bool_]:
        """`[tokens, past + tokens]`: whether each new token attends to each position."""
        visible = (distances(past, tokens) >= 0) | (not is_causal)
        for value, hides in masks:
            mask = positional.at(value, past, tokens)
            if mask.dtype != bool and not ((mask == 0) | (mask <= _HIDDEN)).all():
                raise Mismatch("it adds a bias to its attention scores")
            if mask.ndim == 4 and (mask == mask[:, :1]).all():  # a copy for each head
                mask = mask[:, :1]
            if mask.size not in (1, past + tokens, visible.size):
                raise Mismatch("its heads have different masks")
            allowed = mask != hides if mask.dtype == bool else mask == 0
            visible &= allowed.reshape(-1, past + tokens if mask.size > 1 else 1)
        return visible

    window = int(seen(context - 1, 1).sum())
    chunks = [(0, min(context, 256)), (context - 1, 1)]
    for past in (window - 3, 2 * window - 3, context // 3, context // 2 - 2, context - _CHUNK):
        chunks.append((past, _CHUNK))
    for past, tokens in chunks:
        if past >= 0 and past + tokens <= context:
            apart = distances(past, tokens)
            if not np.array_equal(seen(past, tokens), (apart >= 0) & (apart < window)):
                raise Mismatch("its mask is neither causal nor a sliding window")
    return window if window < context else 0
