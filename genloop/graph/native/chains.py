"""Joins neighbouring steps into Chain nodes: within one there is no node overhead, and the threads stay at work."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx_ir as ir

from genloop.graph.native.packing import PackedWeights
from genloop.graph.native.rowwise import selected_from
from genloop.graph.native.steps import NONE, Attention, Linear, Select, Tap, put_step, step_behind, step_of
from genloop.graph.nodes import given, named, nodes_of
from genloop.graph.surgery import add_input, remove_dead_nodes, replace_output
from genloop.manifest import LAYER, LOGIT_ROWS, NATIVE_DOMAIN, PLACES, TABLES, TAIL_ROWS, WANTED_LAYERS

_MAX_OPERANDS = 160  # float inputs and outputs of a node; the kernel has 256 registers


def native_selects(graph: ir.Graph) -> None:
    """Gathering the wanted rows becomes a step too, where it would otherwise cut a chain in two."""
    for node in nodes_of(graph, "Gather"):
        x = selected_from(node)
        if x is not None and all(map(step_of, node.outputs[0].consumers())):
            put_step(graph, Select(for_head=given(node)[1].name == LOGIT_ROWS), [x], node.outputs[0])
    remove_dead_nodes(graph)


def _tap_layers(graph: ir.Graph) -> None:
    """Hidden states that only steps write and read stay in a chain's temporaries, and are copied out on demand."""
    tapped = [
        value
        for value in graph.outputs
        if str(value.name).startswith(LAYER) and step_behind(value) and all(map(step_of, value.consumers()))
    ]
    for value in tapped:
        producer = value.producer()
        assert producer is not None
        tap = ir.Node(NATIVE_DOMAIN, Tap.__name__, [value], outputs=[ir.Value(type=value.type, shape=value.shape)])
        tap.meta["step"] = Tap(int(str(value.name).removeprefix(LAYER)))
        graph.insert_after(producer, tap)
        replace_output(graph, value, tap.outputs[0])
    if tapped:
        add_input(graph, WANTED_LAYERS, ir.DataType.INT64, "layers")


def join_steps(graph: ir.Graph, path: Path, lanes: int, *, apart: bool) -> None:
    """Packs the weights into `path`. With `apart`, each step stays a node, which onnxruntime's profiler can time."""
    if not apart:
        _tap_layers(graph)
    blob = ir.val("genloop.weights", ir.DataType.UINT8)
    with path.open("wb") as file:
        weights = PackedWeights(file, lanes)
        for index, run in enumerate(list(_runs(graph, apart))):
            _replace_by_chain(graph, run, index, weights, blob)
        size = weights.size
    if size:
        blob.shape = ir.Shape([size])
        blob.const_value = ir.ExternalTensor(
            path.name, 0, size, ir.DataType.UINT8, shape=blob.shape, name="genloop.weights", base_dir=path.parent
        )
        graph.register_initializer(blob)
    graph.opset_imports[NATIVE_DOMAIN] = 1
    graph.sort()
    remove_dead_nodes(graph)


def _runs(graph: ir.Graph, apart: bool) -> Iterator[list[ir.Node]]:
    """The steps of each chain.

    A run ends where a step needs a stock node that needs the run. Other stock nodes can go before or after it.
    It also ends where attention needs another cache, since a chain has one.
    """
    run: list[ir.Node] = []
    inside: set[ir.Node] = set()  # the same nodes
    dependents: set[ir.Node] = set()  # the stock nodes that need the run
    operands: set[ir.Value] = set()  # what the run shares with the rest of the graph
    cache = None  # of the latest attention
    for node in graph:
        step = step_of(node)
        is_step = step is not None
        predecessors = set(node.predecessors())
        if is_step:
            ends = apart or bool(predecessors & dependents) or len(operands) >= _MAX_OPERANDS
        else:
            ends = node.op_type in ("If", "Loop", "Scan")  # their inputs do not tell all that they read
        if isinstance(step, Attention):
            ends = ends or cache not in (None, step.cache)
            cache = step.cache
        if run and ends:
            yield run
            run = []
            inside.clear()
            dependents.clear()
            operands.clear()
        if is_step:
            run.append(node)
            inside.add(node)
            operands.update(value for value in node.inputs if value is not None and value.producer() not in inside)
            result = node.outputs[0]
            if result.is_graph_output() or not all(map(step_of, result.consumers())):
                operands.add(result)
        elif predecessors & inside or predecessors & dependents:
            dependents.add(node)
    if run:
        yield run


def _replace_by_chain(graph: ir.Graph, run: list[ir.Node], index: int, weights: PackedWeights, blob: ir.Value) -> None:
    """`blob` is the graph's tensor of all packed weights."""
    steps = [step for step in map(step_of, run) if step]
    results = [node.outputs[0] for node in run]
    read = dict.fromkeys(value for node in run for value in node.inputs)
    inputs = [value for value in read if value is not None and value not in results]
    outputs = [v for v in results if v.is_graph_output() or any(user not in run for user in v.consumers())]
    registers = _assign_registers(run, inputs + outputs)

    packed_before = weights.size
    code = b""
    for node, step in zip(run, steps, strict=True):
        operands = [NONE if value is None else registers[value] for value in node.inputs]
        code += step.encode(registers[node.outputs[0]], operands, weights)

    graph_inputs = named(graph.inputs)
    kinds = set(map(type, steps))
    cache = next((graph_inputs[step.cache] for step in steps if isinstance(step, Attention)), None)
    fixed_inputs = [
        blob if weights.size > packed_before else None,
        graph_inputs[PLACES] if Attention in kinds else None,
        graph_inputs[TABLES] if Attention in kinds else None,
        graph_inputs[TAIL_ROWS] if Select(for_head=False) in steps else None,
        graph_inputs[LOGIT_ROWS] if Select(for_head=True) in steps else None,
        graph_inputs[WANTED_LAYERS] if Tap in kinds else None,
        cache,
    ]
    attributes = {"steps": np.frombuffer(code, "<i8").tolist(), "layout": [weights.lanes, max(registers.values()) + 1]}
    fresh = [ir.Value(name=value.name, type=value.type, shape=value.shape) for value in outputs]
    name = f"{_label(steps[0]) if len(steps) == 1 else 'chain'}#{index}"
    chain = ir.node("Chain", fixed_inputs + inputs, attributes, domain=NATIVE_DOMAIN, outputs=fresh, name=name)
    graph.insert_before(run[-1], chain)
    ir.convenience.replace_all_uses_with(outputs, fresh, replace_graph_outputs=True)
    graph.remove(run, safe=True)


def _assign_registers(run: list[ir.Node], operands: list[ir.Value]) -> dict[ir.Value, int]:
    """The chain's inputs and outputs come first. A temporary takes the lowest further register that is free by then."""
    registers = {value: number for number, value in enumerate(operands)}
    first_temporary = len(registers)
    last_use = {value: position for position, node in enumerate(run) for value in node.inputs}
    for position, node in enumerate(run):
        result = node.outputs[0]
        if result not in registers:
            busy = {number for value, number in registers.items() if last_use.get(value, -1) >= position}
            registers[result] = next(number for number in itertools.count(first_temporary) if number not in busy)
    return registers


def _label(step: object) -> str:
    if not isinstance(step, Linear):
        return type(step).__name__.lower()
    matrix = step.matrices[0]
    return f"{'gated' if len(step.matrices) == 2 else 'linear'} {matrix.inputs} to {matrix.columns}"
