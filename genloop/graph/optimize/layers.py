"""Finds each layer's hidden states, as transformers numbers them, and makes them outputs of the graph.

A decoder's layers are told from its residual stream: a run of sums, each of which adds a block's result to that block's
input. A block that reads a past begins a layer. Any other structure is left alone, since a guess could be wrong.
"""

import onnx_ir as ir

from genloop.graph.nodes import attribute, constant, downstream, given, made_by, named, projection_of, scalar
from genloop.graph.optimize.head import SKIP_NORMS, head_of
from genloop.manifest import LAYER, Manifest

_TYPED_BY_SECOND_INPUT = {"CastLike", "SimplifiedLayerNormalization", "RMSNormalization"}


def expose_layers(graph: ir.Graph, manifest: Manifest) -> tuple[str, ...]:
    """Returns the names of the first layer's input, each further one's, and the last norm's result. Or none at all.

    No node is added, so a pass that does not fetch them does no more work. What is an input or an output already keeps
    its name.
    """
    states = _hidden_states(graph, manifest)
    types = _float_types(graph)
    if not all(value in types for value in states):
        return ()
    for index, value in enumerate(states):
        if not value.is_graph_input() and not value.is_graph_output():
            value.name = f"{LAYER}{index}"
            value.dtype = types[value]
            graph.outputs.append(value)
    return tuple(str(value.name) for value in states)


def _hidden_states(graph: ir.Graph, manifest: Manifest) -> list[ir.Value]:
    names = manifest.names
    inputs = named(graph.inputs)
    outputs = named(graph.outputs)
    head = head_of(outputs[names.logits])
    if head is None:
        return []
    flow = _TokenFlow(graph, [inputs[name] for name in (names.ids, names.embeds) if name in inputs])
    final = _before_scale(given(head)[0])
    blocks = flow.blocks_before(final)

    # A split export's graph for prompts has no pasts, so a block is known by the presents that it leads to.
    presents = [outputs[name] for _, name in names.cache + names.states if name in outputs]
    owners = [flow.owner(present, [nodes for _, nodes in blocks]) for present in presents]
    starts = sorted({owner for owner in owners if owner is not None})
    if not starts or None in owners or starts != list(range(0, len(blocks), len(blocks) // len(starts))):
        return []
    return [*(blocks[start][0] for start in starts), final]


def _before_scale(value: ir.Value) -> ir.Value:
    """Some models scale the last norm's result for a tied head. Their hidden states are from before that."""
    node = made_by(_before_casts(value), "Mul", "Div")
    unscaled = [operand for operand in given(node) if scalar(operand) is None] if node else []
    return unscaled[0] if len(unscaled) == 1 else value


class _TokenFlow:
    """Follows the values that depend on the tokens. Masks, positions and shapes are not among them."""

    def __init__(self, graph: ir.Graph, tokens: list[ir.Value]) -> None:
        self._varying = downstream(graph, tokens)
        self._order: dict[ir.Node | None, int] = {None: -1, **{node: index for index, node in enumerate(graph)}}

    def blocks_before(self, final: ir.Value) -> list[tuple[ir.Value, set[ir.Node]]]:
        """The input and the nodes of each block, in order. `final` is the last norm's result."""
        ancestors = self._nodes_between(None, final) or set()
        total = max(filter(self._is_sum, ancestors), key=self._order.__getitem__, default=None)
        last_norm = self._nodes_between(total, final)
        if last_norm is None or any(map(projection_of, last_norm)):
            return []
        blocks = []
        while total is not None and self._is_sum(total):
            x, update = sorted(map(_before_casts, given(total)[:2]), key=lambda value: self._order[value.producer()])
            total = x.producer()
            nodes = self._nodes_between(total, update)
            is_normalized = total is not None and total.op_type in SKIP_NORMS and x.index() == 0
            if not nodes or is_normalized:
                return []
            blocks.append((x, nodes))
        return blocks[::-1]

    def owner(self, present: ir.Value, blocks: list[set[ir.Node]]) -> int | None:
        """The number of the block that computes this present."""
        waiting = [present]
        while waiting:
            node = waiting.pop().producer()
            for index, nodes in enumerate(blocks):
                if node in nodes:
                    return index
            waiting += self._operands(node) if node else []
        return None

    def _operands(self, node: ir.Node) -> list[ir.Value]:
        return [value for value in given(node) if value in self._varying]

    def _is_sum(self, node: ir.Node) -> bool:
        return node.op_type in {"Add", *SKIP_NORMS} and self._varying.issuperset(given(node)[:2])

    def _nodes_between(self, source: ir.Node | None, result: ir.Value) -> set[ir.Node] | None:
        """Those that compute `result` from the outputs of `source`. None if it needs anything earlier."""
        found: set[ir.Node] = set()
        waiting = [result]
        while waiting:
            node = waiting.pop().producer()
            if self._order[node] < self._order[source]:
                return None
            if node is not None and node is not source and node not in found:
                found.add(node)
                waiting += self._operands(node)
        return found


def _before_casts(value: ir.Value) -> ir.Value:
    while node := made_by(value, "Cast", "Identity"):
        value = given(node)[0]
    return value


def _float_types(graph: ir.Graph) -> dict[ir.Value, ir.DataType]:
    """The types of the floating-point values, which not every exporter declares."""
    types: dict[ir.Value, ir.DataType] = {}

    def note(value: ir.Value, inferred: ir.DataType | None = None) -> None:
        tensor = constant(value)
        dtype = value.dtype or (inferred if tensor is None else tensor.dtype)
        if dtype is not None and dtype.is_floating_point():
            types[value] = dtype

    for value in (*graph.inputs, *graph.initializers.values()):
        note(value)
    for node in graph:
        operands = given(node)[1:] if node.op_type in _TYPED_BY_SECOND_INPUT else given(node)
        inherited = next((types[value] for value in operands if value in types), None)
        for value in node.outputs:
            note(value, ir.DataType(attribute(node, "to")) if node.op_type == "Cast" else inherited)
    return types
