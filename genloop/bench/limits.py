"""What the machine allows. A decode step must read the weights and the cache, and a prefill do its multiplications."""

import ctypes
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from genloop.bench.workloads import timed
from genloop.runtime.library import Library

_BYTES = 512 << 20  # far more than any processor's cache


def read_bandwidth(threads: int) -> float:
    """Bytes a second that this many threads read from memory, at best."""
    floats_per_thread = _BYTES // 8 // threads * 2  # an even number
    memory = np.ones(floats_per_thread * threads, np.float32)
    pairs = [np.split(part, 2) for part in np.split(memory, threads)]
    with ThreadPoolExecutor(threads) as pool:
        # A dot product reads two places at once, which is faster than reading one.
        return _BYTES / min(timed(lambda: list(pool.map(lambda pair: np.dot(*pair), pairs))) for _ in range(7))


def multiply_rate(library: Library, threads: int) -> float:
    """Multiplications a second that this many threads make with the instructions of the int4 matmul, at best."""
    multiply = ctypes.CDLL(str(library.path)).genloop_multiply_for  # returns its number of multiplications
    multiply.argtypes = [ctypes.c_int64]
    multiply.restype = ctypes.c_int64
    counts: list[int] = []
    turns = 1 << (12 if library.instruction_set == "portable" else 23)
    with ThreadPoolExecutor(threads) as pool:
        seconds = min(timed(lambda: counts.append(sum(pool.map(multiply, [turns] * threads)))) for _ in range(7))
    return counts[0] / seconds


class DecoderWork:
    """Counts what a decoder must do, from its graph. Attention counts where it is a fused operator."""

    def __init__(self, graph: Path, vocab_size: int, head_dim: int) -> None:
        import onnx_ir as ir

        self.matmul_multiplies = 0  # for a token, in the quantized matmuls. A prefill runs the head for only one
        self._attention: list[tuple[int, int]] = []  # for each layer, the width of its queries and its window
        for node in ir.load(graph).graph:
            sizes = node.attributes
            if node.op_type == "MatMulNBits" and sizes["N"].as_int() != vocab_size:
                self.matmul_multiplies += sizes["K"].as_int() * sizes["N"].as_int()
            elif node.op_type in ("GroupQueryAttention", "MultiHeadAttention", "Attention"):
                heads = sizes.get_int("num_heads", 0) or sizes.get_int("q_num_heads", 0)
                window = sizes.get_int("local_window_size", -1)
                self._attention.append((heads * head_dim, window if window > 0 else sys.maxsize))

    def positions_read(self, length: int) -> float:
        """How many cached positions a step at this length reads, on average over the layers."""
        return statistics.mean([min(length, window) for _, window in self._attention] or [length])

    def prefill_multiplies(self, length: int) -> dict[str, int]:
        """In attention, a token's queries meet each key that it sees, and its weights each value."""
        visible = np.arange(1, length + 1)
        attention = sum(2 * width * int(np.minimum(visible, window).sum()) for width, window in self._attention)
        return {"matmuls": length * self.matmul_multiplies, "attention": attention}
