"""The steps of a chain, as kernels/cpu/chain.h defines them.

While a graph is being rewritten, each step is a node of its own, with one of these objects in its metadata.
`encode` takes the registers of the result and of the operands, and gives the bytes of the step's C struct.
"""

import enum
import struct
from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from genloop.graph.native.matrices import Floats, Matrix
from genloop.graph.native.packing import PackedWeights
from genloop.manifest import CACHE, NATIVE_DOMAIN

NONE = -1  # for a register or an offset that is left out
_WORDS = 20  # 64-bit words in each step
_LINEAR, _ATTENTION, _SELECT, _ROWWISE, _UNMASKED, _TAP = range(6)  # a step's first word


class Activation(enum.IntEnum):
    NONE = 0
    SWISH = 1  # x * sigmoid(slope * x)
    GELU = 2
    TANH_GELU = 3
    RELU = 4


@dataclass(frozen=True, eq=False)
class Norm:
    gain: Floats
    shift: Floats | None  # None for an RMS norm
    epsilon: float


@dataclass(frozen=True)
class Linear:
    """Operands: x, and perhaps a residual. With two matrices, the first is activated and multiplies the second."""

    matrices: tuple[Matrix, ...]
    activation: Activation = Activation.NONE
    slope: float = 1.0
    norm: Norm | None = None  # of x
    narrow: bool = False  # lets AVX2 trade a third of a bit of the activations for speed with int8 weights

    def encode(self, y: int, operands: Sequence[int], weights: PackedWeights) -> bytes:
        x, residual = (*operands, NONE)[:2]
        first = self.matrices[0]
        packed = weights.add_matrices(self.matrices)
        is_gated = len(self.matrices) == 2
        form = first.inputs, first.columns, first.bits, first.depth, packed.zero_shifts, is_gated
        bias = NONE if packed.bias is None else packed.bias
        integers = [_LINEAR, y, x, residual, *form, self.activation, self.narrow, packed.offset, bias]
        return _step(_words(integers, packed.magnitude, self.slope), _norm(self.norm, weights))


@dataclass(frozen=True)
class Attention:
    """Operands: q, k, v, cos, sin. Without k and v, q holds all three."""

    heads: int
    kv_heads: int
    window: int
    interleaved: bool
    dim: int
    first_head: int  # in the cache, which has all layers' heads of this size
    scale: float
    q_norm: Norm | None = None
    k_norm: Norm | None = None
    cache: str = CACHE  # the graph's input

    def encode(self, y: int, operands: Sequence[int], weights: PackedWeights) -> bytes:
        heads = self.heads, self.kv_heads, self.window, self.interleaved, self.dim, self.first_head
        norms = _norm(self.q_norm, weights), _norm(self.k_norm, weights)
        return _step(_words([_ATTENTION, y, *operands, *heads], self.scale), *norms)


@dataclass(frozen=True)
class Select:
    """Operand: x, of which the wanted rows are kept."""

    for_head: bool = False  # these are the LOGIT_ROWS, and not the TAIL_ROWS

    def encode(self, y: int, operands: Sequence[int], weights: PackedWeights) -> bytes:
        return _step(_words([_SELECT, y, *operands, self.for_head]))


@dataclass(frozen=True)
class Tap:
    """Operand: x, which is copied to an output if its layer is wanted. Otherwise that output is not even made."""

    layer: int

    def encode(self, y: int, operands: Sequence[int], weights: PackedWeights) -> bytes:
        return _step(_words([_TAP, y, *operands, self.layer]))


@dataclass(frozen=True)
class Rowwise:
    """Operands: x, and perhaps a residual, which is added after the norm."""

    width: int
    norm: Norm | None = None

    def encode(self, y: int, operands: Sequence[int], weights: PackedWeights) -> bytes:
        x, residual = (*operands, NONE)[:2]
        return _step(_words([_ROWWISE, y, x, residual, self.width]), _norm(self.norm, weights))


@dataclass(frozen=True)
class Unmasked:
    """Operands: q, k, v. Without k and v, q holds all three."""

    heads: int
    rounded: bool  # to 16-bit integers, in an encoder
    scale: float  # 0 for the usual one

    def encode(self, y: int, operands: Sequence[int], weights: PackedWeights) -> bytes:
        return _step(_words([_UNMASKED, y, *operands, self.heads, self.rounded], self.scale))


Step = Linear | Attention | Select | Rowwise | Unmasked | Tap


def _words(integers: Sequence[int], *floats: float) -> bytes:
    return struct.pack(f"<{len(integers)}q{len(floats)}d", *integers, *floats)


def _norm(norm: Norm | None, weights: PackedWeights) -> bytes:
    if norm is None:
        return _words([NONE, NONE], 0.0)
    return _words([weights.add(norm.gain), NONE if norm.shift is None else weights.add(norm.shift)], norm.epsilon)


def _step(*parts: bytes) -> bytes:
    return b"".join(parts).ljust(8 * _WORDS, b"\0")


def step_of(node: ir.Node | None) -> Step | None:
    step: Step | None = None if node is None else node.meta.get("step")
    return step


def step_behind(value: ir.Value | None) -> Step | None:
    return None if value is None else step_of(value.producer())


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
