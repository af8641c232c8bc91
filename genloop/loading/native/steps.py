"""The steps of a chain, as kernels/cpu/chain.h defines them.

While a graph is being rewritten, each step is a node of its own, with one of these objects in its metadata.
"""

import struct
from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from genloop.loading.manifest import NATIVE_DOMAIN
from genloop.loading.native.packing import Matrix, PackedWeights

NONE = -1
_WORDS = 16


@dataclass
class Linear:
    """Operands: x, and perhaps a residual. With two matrices, the result is SwiGLU of the first and the second."""

    matrices: list[Matrix]
    gain: ir.TensorProtocol | None = None  # of an RMS norm on x
    epsilon: float = 0.0

    def encode(self, y: int, operands: Sequence[int], weights: PackedWeights) -> bytes:
        x, residual = (*operands, NONE)[:2]
        first, packed = self.matrices[0], weights.add_matrices(self.matrices)
        gain = NONE if self.gain is None else weights.add(self.gain.numpy())
        form = first.inputs, first.columns, first.bits, first.depth, packed.zero_shifts, len(self.matrices) == 2
        bias = NONE if packed.bias is None else packed.bias
        return _words([0, y, x, residual, *form, packed.offset, gain, bias], packed.magnitude, self.epsilon)


@dataclass
class Attention:
    """Operands: q, k, v, cos, sin. Without k and v, q holds all three."""

    heads: int
    kv_heads: int
    window: int
    interleaved: bool
    first_key_head: int
    first_value_head: int
    scale: float

    def encode(self, y: int, operands: Sequence[int], weights: PackedWeights) -> bytes:
        heads = self.heads, self.kv_heads, self.window, self.interleaved, self.first_key_head, self.first_value_head
        return _words([1, y, *operands, *heads], self.scale)


@dataclass
class Select:
    """Operand: x, of which the wanted rows are kept."""

    def encode(self, y: int, operands: Sequence[int], weights: PackedWeights) -> bytes:
        return _words([2, y, *operands])


Step = Linear | Attention | Select


def _words(integers: Sequence[int], *floats: float) -> bytes:
    return struct.pack(f"<{len(integers)}q{len(floats)}d", *integers, *floats).ljust(8 * _WORDS, b"\0")


def step_of(node: ir.Node | None) -> Step | None:
    step: Step | None = None if node is None else node.meta.get("step")
    return step


def put_step(graph: ir.Graph, step: Step, operands: Sequence[ir.Value | None], replaced: ir.Value) -> ir.Node:
    """Puts a step where `replaced` is computed, and has it stand for that value. The old node is left dead."""
    old = replaced.producer()
    assert old is not None
    result = ir.Value(name=replaced.name, type=ir.TensorType(ir.DataType.FLOAT), shape=replaced.shape)
    node = ir.Node(NATIVE_DOMAIN, type(step).__name__, operands, outputs=[result])
    node.meta["step"] = step
    graph.insert_before(old, node)
    replaced.replace_all_uses_with(result, replace_graph_outputs=True)
    replaced.name = f"{replaced.name}/replaced"
    return node
