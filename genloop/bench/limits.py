"""What the machine allows: a decode step must read every weight once, and a prefill multiply by it for each token."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from genloop.bench.workloads import timed
from genloop.runtime.library import Library

_BYTES = 512 << 20  # far more than any cache


def read_bandwidth(threads: int) -> float:
    """Bytes a second that this many threads read from memory, at best."""
    pairs = [
        np.array_split(part, 2) for part in np.split(np.ones(_BYTES // 8 // threads * 2 * threads, np.float32), threads)
    ]
    with ThreadPoolExecutor(threads) as pool:
        # A dot product reads two places at once, which is faster than reading one.
        return _BYTES / min(timed(lambda: list(pool.map(lambda pair: np.dot(*pair), pairs))) for _ in range(7))


def multiply_rate(library: Library, threads: int) -> float:
    """Multiplications a second that this many threads make with the instructions of the int4 matmul, at best."""
    multiply, counts = ctypes.CDLL(str(library.path)).genloop_multiply_for, list[int]()
    multiply.argtypes, multiply.restype = [ctypes.c_int64], ctypes.c_int64
    turns = 1 << (12 if library.instruction_set == "portable" else 23)
    with ThreadPoolExecutor(threads) as pool:
        seconds = min(timed(lambda: counts.append(sum(pool.map(multiply, [turns] * threads)))) for _ in range(7))
    return counts[0] / seconds


def multiplies_per_token(graph: Path, vocab_size: int) -> int:
    """In the quantized matmuls but for the head, which a prefill needs only once. Attention is left out."""
    import onnx_ir as ir

    nodes = (node.attributes for node in ir.load(graph).graph if node.op_type == "MatMulNBits")
    sizes = ((node["K"].as_int(), node["N"].as_int()) for node in nodes)
    return sum(inputs * columns for inputs, columns in sizes if columns != vocab_size)
