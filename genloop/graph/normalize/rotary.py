"""Reads a layer's rotary tables off the graph, for every position of the context."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from genloop.graph.nodes import attribute, given, input_at
from genloop.graph.normalize.attention_patterns import AttentionRegion
from genloop.graph.normalize.fusions import RMS_NORM
from genloop.graph.normalize.long_rope import Tables, both_from_config
from genloop.graph.normalize.position_values import PositionValues
from genloop.graph.normalize.probe import Mismatch

Factor = tuple[ir.Node, ir.Value]  # a Mul or a RotaryEmbedding, and the cosines or the sines that it reads
_UNKNOWN = "it rotates or scales its queries and keys in an unknown way"


@dataclass(frozen=True, eq=False)
class Rotary:
    tables: Tables  # what the graph uses at short lengths
    interleaved: bool
    long_rope: tuple[Tables, Tables] | None  # the right ones up to the threshold, and past it

    def equals(self, other: "Rotary") -> bool:
        mine = (self.tables, *(self.long_rope or ()))
        theirs = (other.tables, *(other.long_rope or ()))
        is_alike = self.interleaved == other.interleaved and len(mine) == len(theirs)
        return is_alike and all(map(np.array_equal, mine, theirs))


class RotaryReader:
    """Layers that rotate alike get the same object."""

    def __init__(self, positional: PositionValues, context: int) -> None:
        self._positional = positional
        self._context = context
        self._found: dict[object, Rotary] = {}

    def read(self, region: AttentionRegion) -> Rotary | None:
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

    def _factors(self, nodes: list[ir.Node]) -> dict[object, Factor]:
        """The tables that these nodes multiply by, keyed by how they are computed. Scalars do not count."""
        found: dict[object, Factor] = {}
        for node in nodes:
            if node.op_type == RMS_NORM:
                continue
            for value in self._positional.operands(node):
                if node.op_type in ("Mul", "Div") and self._positional.number(value, self._context) is not None:
                    continue
                if node.op_type not in ("Mul", "RotaryEmbedding"):
                    raise Mismatch(_UNKNOWN)
                positions = _positions(node)
                positions_identity = None if positions is None else self._positional.identity(positions)
                found[self._positional.identity(value), positions_identity] = node, value
        return found

    def _rows(self, factors: list[Factor], past: int, tokens: int) -> Tables:
        """`[2, tokens, width]`: what the graph multiplies those tokens by, in the order of `factors`."""
        tables = []
        for node, value in factors:
            table = self._positional.at(value, past, tokens)
            positions = _positions(node)
            if positions is not None:
                indices = self._positional.at(positions, past, tokens)
                if indices.max() >= len(table):
                    raise Mismatch("its rotary tables are shorter than its context")
                table = table[indices]
            if table.size != tokens * table.shape[-1]:
                raise Mismatch(_UNKNOWN)
            tables.append(table.reshape(tokens, -1).astype(np.float32))
        if tables[0].shape != tables[1].shape:
            raise Mismatch(_UNKNOWN)
        return np.stack(tables)

    def _rotary(self, factors: list[Factor]) -> Rotary:
        context = self._context
        manifest = self._positional.manifest
        threshold = manifest.long_rope if 0 < manifest.long_rope < context else context
        whole = self._rows(factors, 0, context)
        short = self._rows(factors, 0, threshold) if threshold < context else whole
        for past, tokens in ((0, 3), (threshold - 2, 2), (context // 2, 1), (context - 3, 3)):
            table = short if past + tokens <= threshold else whole
            if not np.allclose(self._rows(factors, past, tokens), table[:, past : past + tokens], rtol=0, atol=1e-5):
                raise Mismatch("its rotary tables change with the length")

        # The tables of a Mul hold each angle twice: in two halves, or side by side if the pairs are interleaved.
        node, _ = factors[0]
        interleaved = bool(attribute(node, "interleaved"))
        half = whole.shape[2] // 2
        columns = slice(None)
        if node.op_type == "Mul" and np.array_equal(whole[..., :half], whole[..., half:]):
            columns = slice(half)
        elif node.op_type == "Mul" and np.array_equal(whole[..., ::2], whole[..., 1::2]):
            columns = slice(None, None, 2)
            interleaved = True
        if not whole[0, 0].any():  # the sine of position 0 is 0, so the sines came first
            short = short[::-1]
            whole = whole[::-1]
        short = short[..., columns]
        whole = whole[..., columns]

        if threshold == context:
            return Rotary(whole, interleaved, None)
        if not np.array_equal(short, whole[:, :threshold]):
            return Rotary(short, interleaved, (short, whole))
        return Rotary(whole, interleaved, both_from_config(whole, manifest))


def _positions(node: ir.Node) -> ir.Value | None:
    """The position ids of a RotaryEmbedding, be it onnxruntime's or the standard one."""
    if node.op_type != "RotaryEmbedding":
        return None
    return given(node)[1] if node.domain else input_at(node, 3)
