"""Gives a long rope the form that onnxruntime-genai's builder writes: an If on the mask's width picks the tables.

Other exports stack the two sets of tables, keep only one of them, or scale them wrongly.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from genloop.errors import ModelError
from genloop.graph.analysis import is_from_builder, is_grouped
from genloop.graph.nodes import (
    attribute,
    before_cast,
    both_orders,
    constant,
    input_at,
    integers,
    made_by,
    nodes_of,
    scalar,
)
from genloop.graph.normalize.probe import Mismatch
from genloop.graph.surgery import Writer, remove_dead_nodes
from genloop.manifest import COSINES, SINES, Manifest

Pair = Sequence[NDArray[Any]]  # cosines and sines
Tables = NDArray[np.float32]  # [2, positions, pairs]: cosines, then sines

_TABLE_INPUTS = {"GroupQueryAttention": (7, 8), "RotaryEmbedding": (2, 3)}  # the cosines and the sines


class Switch(NamedTuple):
    """An If that picks rotary tables. Each table is [positions, rotated pairs], and the cosines come first."""

    node: ir.Node
    threshold: int
    short: list[ir.TensorProtocol]
    long: list[ir.TensorProtocol]

    @property
    def long_positions(self) -> int:
        return self.long[0].shape.numpy()[0]


def normalize_long_rope(model: ir.Model, manifest: Manifest) -> Manifest:
    """Repairs the tables, and takes the threshold and the context from them where they tell."""
    graph = model.graph
    if switch := find_switch(graph, manifest.names.mask):
        if is_from_builder(model):
            _repair_magnitude(switch, manifest)
        return _with_lengths(manifest, switch.threshold, switch.long_positions)
    rows = _stacked_rows(graph)
    tables = _shared_tables(graph) if is_grouped(graph, manifest) else None
    if tables and rows:
        _unstack(graph, tables, rows[0], manifest)
    elif tables:
        _add_missing_tables(model, tables, manifest)
    return _with_lengths(manifest, *rows) if rows else manifest


def _with_lengths(manifest: Manifest, threshold: int, long_positions: int) -> Manifest:
    context = min(long_positions, manifest.context_length or long_positions)
    return dataclasses.replace(manifest, long_rope=threshold, context_length=context)


# The If.


def find_switch(graph: ir.Graph, mask: str) -> Switch | None:
    """The graph's one If over constant tables, if it goes by the sequence's length."""
    nodes = [node for node in nodes_of(graph, "If") if any(_uses(value) - {None} for value in node.outputs)]
    if len(nodes) != 1 or list(map(_uses, nodes[0].outputs)) != [{COSINES}, {SINES}]:
        return None
    node = nodes[0]
    condition = made_by(node.inputs[0], "Greater")
    if not condition or not _is_total_length(condition.inputs[0], graph, mask):
        return None
    threshold = scalar(condition.inputs[1])
    long, short = (_branch_constants(attribute(node, name)) for name in ("then_branch", "else_branch"))
    if threshold is None or [len(table.shape) for table in long + short] != [2] * 4:
        return None
    return Switch(node, int(threshold), short, long)


def switch_tables(graph: ir.Graph, tables: Sequence[ir.Value], short: Pair, long: Pair, threshold: int) -> None:
    """What reads `tables` gets `long` past the threshold, and else `short`. The graph has GroupQueryAttention."""
    new = Writer(graph, f"{tables[0].name}/switch")
    branches = {}
    for name, pair in {"then_branch": long, "else_branch": short}.items():
        branch = branches[name] = ir.Graph([], [], nodes=[], name=name)
        inner = Writer(branch, f"{tables[0].name}/{name}")
        branch.outputs.extend(inner.op("Identity", new.constant(table)) for table in pair)
    total_length = nodes_of(graph, "GroupQueryAttention")[0].inputs[6]
    is_long = new.op("Greater", total_length, new.constant(np.int32(threshold)))
    ir.convenience.replace_all_uses_with(tables, new.node("If", [is_long], branches, 2))
    graph.sort()
    remove_dead_nodes(graph)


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


def _repair_magnitude(switch: Switch, manifest: Manifest) -> None:
    """Builder 0.3.0 does not know the name "longrope", and multiplies such tables by the ratio of the two lengths."""
    ratio = switch.long_positions / switch.threshold if switch.threshold > 1 else 0
    if ratio <= 1 or "long_mscale" in manifest.long_rope_settings:
        return
    if not all(math.isclose(pair[0].numpy()[0, 0], ratio, rel_tol=1e-3) for pair in (switch.short, switch.long)):
        return
    factor = np.float32(math.sqrt(1 + math.log(ratio) / math.log(switch.threshold)) / ratio)
    for name, pair in {"then_branch": switch.long, "else_branch": switch.short}.items():
        branch = attribute(switch.node, name)
        new = Writer(branch, f"{switch.node.outputs[0].name}/{name}/scaled")
        for index, table in enumerate(pair):
            scaled = ir.Tensor((table.numpy() * factor).astype(table.dtype.numpy()))
            branch.outputs[index] = new.op("Constant", value=scaled)
        remove_dead_nodes(branch)


# Constant tables.


def _shared_tables(graph: ir.Graph) -> dict[ir.Value, NDArray[Any]] | None:
    """The cosines and the sines, if all layers read the same constant ones, and nothing else does."""
    nodes = [node for node in graph if node.op_type in _TABLE_INPUTS]
    pairs = {tuple(input_at(node, index) for index in _TABLE_INPUTS[node.op_type]) for node in nodes} - {(None, None)}
    if len(pairs) != 1:
        return None
    tables = {}
    for value, use in zip(pairs.pop(), (COSINES, SINES), strict=True):
        tensor = constant(value)
        if value is None or tensor is None or len(tensor.shape) != 2 or _uses(value) != {use}:
            return None
        tables[value] = tensor.numpy()
    return tables


def _stacked_rows(graph: ir.Graph) -> tuple[int, int] | None:
    """If the long tables are stored below the short ones, so that position 0 occurs twice: the rows of each."""
    sines = [input_at(node, 8) for node in nodes_of(graph, "GroupQueryAttention") if input_at(node, 8)]
    sines += [input_at(node, 3 if node.domain else 2) for node in nodes_of(graph, "RotaryEmbedding")]
    if not sines:
        return None
    lookup = made_by(sines[0], "Gather")
    table = constant(lookup.inputs[0] if lookup else sines[0])
    if table is None or len(table.shape) != 2:
        return None
    starts = np.flatnonzero(~table.numpy().any(axis=1))  # only position 0 has nothing but zeros for its sines
    if len(starts) != 2 or starts[0] != 0 or starts[1] < 2:
        return None
    return int(starts[1]), table.shape.numpy()[0] - int(starts[1])


def _unstack(graph: ir.Graph, tables: dict[ir.Value, NDArray[Any]], threshold: int, manifest: Manifest) -> None:
    """Switches between stacked tables.

    mobius has GroupQueryAttention read on from the short ones into the long ones. For DirectML, the builder shifts a
    pass's positions once the largest reaches the threshold, which is wrong for the first chunks of a long prompt.
    """
    unshifted = {node: _before_shift(node.inputs[1], threshold) for node in nodes_of(graph, "RotaryEmbedding")}
    if any(value is None or value.name != manifest.names.positions for value in unshifted.values()):
        return
    for node, positions in unshifted.items():
        node.replace_input_with(1, positions)
    short = [array[:threshold] for array in tables.values()]
    long = [array[threshold:] for array in tables.values()]
    switch_tables(graph, list(tables), short, long, threshold)


def _before_shift(value: ir.Value | None, threshold: int) -> ir.Value | None:
    """The x of `x + threshold * (max(x) >= threshold)`."""
    for positions, shift in both_orders(made_by(value, "Add"), "Add"):
        for is_long, size in both_orders(made_by(shift, "Mul"), "Mul"):
            test = made_by(before_cast(is_long), "GreaterOrEqual")
            largest = made_by(test.inputs[0], "ReduceMax") if test else None
            if test and largest and largest.inputs[0] is positions and scalar(size) == scalar(test.inputs[1]):
                return positions if scalar(size) == threshold else None
    return None


def _add_missing_tables(model: ir.Model, tables: dict[ir.Value, NDArray[Any]], manifest: Manifest) -> None:
    """For DirectML, builders from 0.4.0 on may write only the long tables, which are wrong up to the threshold."""
    cosines, sines = tables.values()
    if 0 < manifest.long_rope < len(cosines):
        try:
            both = both_from_config(np.stack([cosines, sines]).astype(np.float32), manifest)
        except Mismatch:
            if not is_from_builder(model):  # it has the short tables, and its context will end at the threshold
                return
        else:
            short, long = (list(pair.astype(cosines.dtype)) for pair in both)
            switch_tables(model.graph, list(tables), short, long, manifest.long_rope)
            return
    elif manifest.long_rope or not (is_from_builder(model) and manifest.family.startswith("phi") and cosines[0, 0] > 1):
        return  # of Phi's tables, only a long rope's are scaled
    raise ModelError(
        f"{manifest.decoder} has only the rotary tables for long sequences, and no config.json beside it gives those "
        f"for short ones. Copy the config.json of the checkpoint that it was exported from into {manifest.folder}."
    )


def both_from_config(known: Tables, manifest: Manifest) -> tuple[Tables, Tables]:
    """A long rope's short and long tables, of which a graph has kept one. The config must reproduce that one."""
    _, positions, pairs = known.shape
    rope = manifest.long_rope_settings

    def tables(factors: object) -> Tables:
        theta = np.float32(rope["rope_theta"])
        periods = np.asarray(factors, np.float32) * theta ** (np.arange(pairs, dtype=np.float32) / np.float32(pairs))
        angles = np.outer(np.arange(positions, dtype=np.float32), 1 / periods)
        return np.asarray(np.stack([np.cos(angles), np.sin(angles)]) * known[0, 0, 0], np.float32)

    def is_known(candidate: Tables) -> bool:  # early rows only: later ones magnify a frequency's last bit
        return np.allclose(candidate[:, :512], known[:, :512], rtol=0, atol=2e-3)

    try:
        short = tables(rope["short_factor"])
        long = tables(rope["long_factor"])
    except (KeyError, TypeError, ValueError) as error:
        raise Mismatch("its config's long-rope factors do not fit its heads") from error
    if rope.get("short_mscale") != rope.get("long_mscale") or not (is_known(short) or is_known(long)):
        raise Mismatch("its rotary tables are not those of its config")
    if is_known(short):
        return known[:, : manifest.long_rope], long
    return short[:, : manifest.long_rope], known
