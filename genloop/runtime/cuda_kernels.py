"""Launches kernels/cuda, which CuPy compiles at first use. The caller has made the device and its stream current."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from genloop.errors import DeviceError
from genloop.runtime import nvidia
from genloop.storage.files import kernel_sources

# What a kernel gives in place of a token, as in kernels/cuda/block.cuh.
NO_TOKEN_LEFT = -1
NAN_LOGIT = -2
OPTIONS = ("--std=c++17",)
THREADS = 1024  # of the kernels that run as a single block
_BLOCK = 256  # threads in each block of the other kernels
_WORD = 16  # bytes that a thread of copy_rows moves at a time


def source_of(kernel: str) -> str:
    """With the header pasted in, so that CuPy's cache of compiled kernels notices a change to it."""
    folder = kernel_sources("cuda")
    header = (folder / "block.cuh").read_text("utf-8")
    return (folder / f"{kernel}.cu").read_text("utf-8").replace('#include "block.cuh"', header)


class CudaKernels:
    """`logits` are float32 `[vocab]` on the device.

    A choice is two 32-bit words on the device: a token or a negative code, and its log-probability.
    """

    def __init__(self, cupy: Any) -> None:
        self.cupy = cupy
        self._compiled: dict[str, Any] = {}

    def _launch(self, name: str, grid: tuple[int, ...], threads: int, *arguments: Any) -> None:
        if name not in self._compiled:
            kernel = self.cupy.RawKernel(source_of(name), name, options=OPTIONS)
            try:
                kernel.compile()
            except Exception as error:
                raise DeviceError(
                    f"CuPy cannot compile the kernel {name}: {error} It needs NVRTC; run {nvidia.commands()}."
                ) from error
            self._compiled[name] = kernel
        self._compiled[name](grid, (threads,), arguments)

    def new_choice(self) -> Any:
        return self.cupy.empty(2, np.int32)

    def choice_of(self, token: int) -> Any:
        return self.cupy.asarray(np.array([token, 0], np.int32))

    def read_choice(self, choice: Any) -> tuple[int, float]:
        words = choice.get()
        return int(words[0]), float(words.view(np.float32)[1])

    def argmax(self, logits: Any) -> Any:
        choice = self.new_choice()
        self._launch("argmax", (1,), THREADS, logits, np.int32(logits.size), choice)
        return choice

    def sample(
        self, logits: Any, inverse_temperature: float, top_k: int, top_p: float, min_p: float, draw: float
    ) -> Any:
        choice = self.new_choice()
        scratch = self.cupy.empty(logits.size + THREADS, np.int64)
        filters = (
            np.float32(inverse_temperature),
            np.int32(min(top_k, logits.size)),
            np.float64(top_p),
            np.float64(min_p),
        )
        self._launch(
            "sample", (1,), THREADS, logits, np.int32(logits.size), *filters, np.float64(draw), scratch, choice
        )
        return choice

    def logprob(self, logits: Any, choice: Any) -> None:
        self._launch("logprob", (1,), THREADS, logits, np.int32(logits.size), choice)

    def penalize(self, logits: Any, tokens: NDArray[Any], shifts: NDArray[Any], factor: float) -> None:
        count = len(tokens)
        if not count:
            return
        lists = self.cupy.asarray(tokens.astype(np.int32)), self.cupy.asarray(shifts.astype(np.float32))
        grid = (math.ceil(count / _BLOCK),)
        self._launch("penalize", grid, _BLOCK, logits, *lists, np.int32(count), np.float32(factor))

    def bitmask(self, logits: Any, allowed: NDArray[Any]) -> None:
        """`allowed` has a bit for every token, in 32-bit words."""
        grid = (math.ceil(logits.size / _BLOCK),)
        self._launch("bitmask", grid, _BLOCK, logits, self.cupy.asarray(allowed), np.int32(logits.size))

    def copy_rows(self, pairs: Sequence[tuple[Any, Any]], length: int) -> None:
        """Copies the first `length` positions between `[heads, capacity, head_dim]` arrays."""
        rows = []  # for each pair: both addresses, both strides from head to head, and a head's words to copy
        for source, target in pairs:
            head_strides = source.strides[0] // _WORD, target.strides[0] // _WORD
            words = length * source.strides[1] // _WORD
            rows.append((source.data.ptr, target.data.ptr, *head_strides, words))
        most_words = max(row[-1] for row in rows)
        blocks_per_head = min(max(most_words // (4 * _BLOCK), 1), 32)
        heads = pairs[0][0].shape[0]
        table = self.cupy.asarray(np.array(rows, np.uint64))
        self._launch("copy_rows", (blocks_per_head, len(pairs), heads), _BLOCK, table)
