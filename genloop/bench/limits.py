"""What the machine allows: a decode step must read every weight once, and a prefill multiply by it for each token."""

import ctypes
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


def multiplies_per_token(graph: Path, vocab_size: int) -> int:
    """Counts the quantized matmuls. It leaves out attention, and the head, which a prefill runs for one token only."""
    import onnx_ir as ir

    nodes = (node.attributes for node in ir.load(graph).graph if node.op_type == "MatMulNBits")
    sizes = ((node["K"].as_int(), node["N"].as_int()) for node in nodes)
    return sum(inputs * columns for inputs, columns in sizes if columns != vocab_size)
