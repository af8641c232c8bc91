"""Reads a layer's rotary tables off the graph, for every position of the context."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from genloop.graph.nodes import attribute, given, input_at
from genloop.graph.normalize.mismatch import Mismatch
from genloop.graph.normalize.norms import RMS_NORM
from genloop.graph.normalize.regions import Region
from genloop.graph.normalize.sides import Sides
from genloop.loading.layouts import configs
from genloop.manifest import Manifest

Tables = NDArray[np.float32]  # [2, positions, pairs]: cosines, then sines
_UNKNOWN = "it rotates or scales its queries and keys in an unknown way"


@dataclass(frozen=True, eq=False)
class Rotary:
    tables: Tables  # what the graph uses at short lengths
    interleaved: bool
    long_rope: tuple[Tables, Tables] | None  # the right ones up to the threshold, and past it

    def equals(self, other: "Rotary") -> bool:
        mine, others = ((each.tables, *(each.long_rope or ())) for each in (self, other))
        is_alike = (self.interleaved, len(mine)) == (other.interleaved, len(others))
        return is_alike and all(map(np.array_equal, mine, others))


class RotaryReader:
    """Layers that rotate alike get the same object."""

    def __init__(self, sides: Sides, context: int) -> None:
        self._sides, self._context = sides, context
        self._found: dict[object, Rotary] = {}

    def read(self, region: Region) -> Rotary | None:
        of_queries, of_keys = map(self._applied, (region.query_nodes, region.key_nodes))
        if of_queries is not of_keys:
            raise Mismatch("it rotates its queries and its keys differently")
        return of_keys

    def _applied(self, nodes: list[ir.Node]) -> Rotary | None:
        factors = self._factors(nodes)
        if not factors:
            return None
        if len(factors) != 2:
            raise Mismatch(_UNKNOWN)
        key = frozenset(factors), *(attribute(node, "interleaved", 0) for node, _ in factors.values())
        if key not in self._found:
            rotary = self._rotary(list(factors.values()))
            self._found[key] = next(filter(rotary.equals, self._found.values()), rotary)
        return self._found[key]

    def _factors(self, nodes: list[ir.Node]) -> dict[object, tuple[ir.Node, ir.Value]]:
        found: dict[object, tuple[ir.Node, ir.Value]] = {}
        for node in (node for node in nodes if node.op_type != RMS_NORM):
            for value in self._sides.operands(node):
                if node.op_type in ("Mul", "Div") and self._sides.number(value, self._context) is not None:
                    continue
                if node.op_type not in ("Mul", "RotaryEmbedding"):
                    raise Mismatch(_UNKNOWN)
                positions = _positions(node)
                found[self._sides.identity(value), positions and self._sides.identity(positions)] = node, value
        return found

    def _rotary(self, factors: list[tuple[ir.Node, ir.Value]]) -> Rotary:
        def rows(past: int, tokens: int) -> Tables:
            tables = []
            for node, value in factors:
                table, positions = self._sides.at(value, past, tokens), _positions(node)
                if positions is not None:
                    places = self._sides.at(positions, past, tokens)
                    if places.max() >= len(table):
                        raise Mismatch("its rotary tables are shorter than its context")
                    table = table[places]
                if table.size != tokens * table.shape[-1]:
                    raise Mismatch(_UNKNOWN)
                tables.append(table.reshape(tokens, -1).astype(np.float32))
            if tables[0].shape != tables[1].shape:
                raise Mismatch(_UNKNOWN)
            return np.stack(tables)

        context, threshold = self._context, self._sides.manifest.long_rope
        threshold = threshold if 0 < threshold < context else context
        whole = rows(0, context)
        short = rows(0, threshold) if threshold < context else whole
        for past, tokens in ((0, 3), (threshold - 2, 2), (context // 2, 1), (context - 3, 3)):
            table = short if past + tokens <= threshold else whole
            if not np.allclose(rows(past, tokens), table[:, past : past + tokens], rtol=0, atol=1e-5):
                raise Mismatch("its rotary tables change with the length")

        node, columns = factors[0][0], slice(None)
        interleaved, half = bool(attribute(node, "interleaved")), whole.shape[2] // 2
        if node.op_type == "Mul" and np.array_equal(whole[..., :half], whole[..., half:]):
            columns = slice(half)
        elif node.op_type == "Mul" and np.array_equal(whole[..., ::2], whole[..., 1::2]):
            columns, interleaved = slice(None, None, 2), True
        order = slice(None, None, 1 if whole[0, 0].any() else -1)  # the sine of position 0 is 0
        short, whole = short[order, :, columns], whole[order, :, columns]
        if threshold == context:
            return Rotary(whole, interleaved, None)
        if not np.array_equal(short, whole[:, :threshold]):
            return Rotary(short, interleaved, (short, whole))
        return Rotary(whole, interleaved, _both_from_config(whole, self._sides.manifest))


def _positions(node: ir.Node) -> ir.Value | None:
    if node.op_type != "RotaryEmbedding":
        return None
    return given(node)[1] if node.domain else input_at(node, 3)


def _both_from_config(traced: Tables, manifest: Manifest) -> tuple[Tables, Tables]:
    """Tracing keeps only one of a long-rope model's tables. The config gives both, if it reproduces that one."""
    config, (_, positions, pairs) = configs.text_config(manifest.folder), traced.shape
    rope = configs.rope_settings(config)

    def tables(factors: object) -> Tables:
        theta = np.float32(rope.get("rope_theta") or config.get("rope_theta") or 10000)
        periods = np.asarray(factors, np.float32) * theta ** (np.arange(pairs, dtype=np.float32) / np.float32(pairs))
        angles = np.outer(np.arange(positions, dtype=np.float32), 1 / periods)
        return np.asarray(np.stack([np.cos(angles), np.sin(angles)]) * traced[0, 0, 0], np.float32)

    def is_traced(candidate: Tables) -> bool:  # early rows only: later ones magnify a frequency's last bit
        return np.allclose(candidate[:, :512], traced[:, :512], rtol=0, atol=2e-3)

    try:
        short, long = tables(rope["short_factor"]), tables(rope["long_factor"])
    except (KeyError, TypeError, ValueError) as error:
        raise Mismatch("its config's long-rope factors do not fit its heads") from error
    if rope.get("short_mscale") != rope.get("long_mscale") or not (is_traced(short) or is_traced(long)):
        raise Mismatch("its rotary tables are not those of its config")
    return (traced[:, : manifest.long_rope], long) if is_traced(short) else (short[:, : manifest.long_rope], traced)
