"""Finds a layer's attention: the weightless nodes between its q, k and v projections and its output projection."""

from dataclasses import dataclass

import onnx_ir as ir

from genloop.graph.nodes import given, input_at, made_by, scalar
from genloop.graph.normalize.forms import form_of, seen_integers, token_width
from genloop.graph.normalize.mismatch import Mismatch
from genloop.graph.normalize.norms import RMS_NORM

FUSED = {"Attention": 4, "MultiHeadAttention": 6}  # with the index of the past keys among their inputs

# None of these has a threshold, so what random data shows of them holds for all data.
_KNOWN = {"Reshape", "Transpose", "Unsqueeze", "Squeeze", "Expand", "Tile", "Slice", "Split", "Concat", "Cast", "Neg"}
_KNOWN |= {
    "Add",
    "Sub",
    "Mul",
    "Div",
    "MatMul",
    "Softmax",
    "Tanh",
    "IsNaN",
    "Where",
    "RotaryEmbedding",
    RMS_NORM,
    *FUSED,
}


@dataclass(frozen=True)
class Region:
    query: ir.Value  # these four are [batch, tokens, width]
    key: ir.Value
    value: ir.Value
    result: ir.Value
    query_nodes: list[ir.Node]  # that see only the new queries
    key_nodes: list[ir.Node]  # that see only the new keys
    other_nodes: list[ir.Node]


def find_region(pasts: list[ir.Value], presents: list[ir.Value], data: set[ir.Value]) -> Region:
    """`pasts` and `presents` are one layer's keys and values. `data` is all that depends on which tokens were fed."""
    fresh = [_appended(past, present, index) for index, (past, present) in enumerate(zip(pasts, presents, strict=True))]
    result = _result(presents[0])
    nodes, sources = _behind(given(_producer(result)), data, pasts)
    (key_nodes, keys), (_, values) = (_behind([value], data, pasts) for value in fresh)
    queries = [source for source in sources if source not in keys + values]
    if [len(queries), len(keys), len(values)] != [1, 1, 1] or keys == values:
        raise Mismatch("its attention does not read one projection each for queries, keys and values")
    reached = set(pasts + keys + values)
    query_nodes, other_nodes = [], []
    for node in [*nodes, _producer(result)]:
        if node.op_type not in _KNOWN:
            raise Mismatch(f"its attention has a {node.op_type} node, which GroupQueryAttention cannot stand for")
        if not reached.intersection(node.inputs):
            query_nodes.append(node)
            continue
        reached.update(node.outputs)
        other_nodes += [node] * (node not in key_nodes)
    return Region(queries[0], keys[0], values[0], result, query_nodes, key_nodes, other_nodes)


def refuse_cuts(graph: ir.Graph, data: set[ir.Value]) -> None:
    """Keeping only the last so many positions changes nothing at the short lengths that are probed."""
    for node in graph:
        if node.op_type == "Slice" and node.inputs[0] in data:
            form, axes = form_of(node.inputs[0]), seen_integers(node, 3)
            if not form or not axes or any(form.fixed(axis) is None for axis in axes):
                raise Mismatch("it cuts its tokens or its cache to a length")


def _producer(value: ir.Value) -> ir.Node:
    node = value.producer()
    if node is None:
        raise Mismatch(f"its attention reads the input {value.name}")
    return node


def _appended(past: ir.Value, present: ir.Value, index: int) -> ir.Value:
    node = _producer(present)
    if node.op_type == "Concat" and len(node.inputs) == 2 and node.inputs[0] is past:
        return given(node)[1]
    if node.op_type in FUSED and input_at(node, FUSED[node.op_type] + index) is past:
        return given(node)[1 + index]
    raise Mismatch(f"{present.name} is not its past with the new tokens appended")


def _result(present: ir.Value) -> ir.Value:
    """The first value after the cache that has a row for each token again."""
    ends, seen, waiting = [], set(), list(_producer(present).outputs)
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


def _behind(ends: list[ir.Value], data: set[ir.Value], pasts: list[ir.Value]) -> tuple[list[ir.Node], list[ir.Value]]:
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
