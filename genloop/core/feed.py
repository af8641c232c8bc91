"""What every way of feeding the decoder shares: chunks, and bindings that last until the cache grows."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from genloop.core.cache import Cache, Slot
from genloop.loading.manifest import CACHE, LOGIT_ROWS, Manifest
from genloop.runtime.device import Buffer, Device
from genloop.runtime.stage import Binding, Stage

PASS_TOKENS = 256  # the most tokens in one pass: bounds scratch memory, and the wait after Ctrl-C
_KEPT_BINDINGS = 64


@dataclass(slots=True)
class Chunk:
    """Tokens of one sequence that go through the decoder together. They follow the slot's cached ones."""

    slot: Slot
    tokens: NDArray[np.int64]
    logits: NDArray[np.float32]  # [k, vocab], to be filled for the last k tokens; k may be 0


class Feed(ABC):
    """Turns chunks into the inputs of one kind of graph."""

    def __init__(self, stage: Stage, manifest: Manifest, device: Device) -> None:
        self._stage, self._manifest, self._device = stage, manifest, device
        # (input, output) for each of the cache's buffers. The native kernels have one, and write it with no output.
        self._tensors: Sequence[tuple[str, str | None]] = manifest.names.cache
        heads = manifest.kv_heads
        if CACHE in stage.inputs:
            self._tensors, heads = [(CACHE, None)], heads * len(self._tensors)
        dtypes = [stage.inputs[name].dtype for name, _ in self._tensors]
        self.cache = Cache(device, dtypes, heads, manifest.head_dim, manifest.context_length)
        self._bound = self.cache.buffers
        self._bindings: dict[range, Binding] = {}
        self._logit_shapes: dict[range, tuple[int, ...]] = {}
        self._logits: Buffer = np.empty((0, manifest.vocab_size))

    @abstractmethod
    def run(self, chunks: list[Chunk]) -> None:
        """Writes the chunks' keys and values into the cache, and fills their logits."""

    def forget_old_buffers(self) -> None:
        if self._bound is not self.cache.buffers or len(self._bindings) > _KEPT_BINDINGS:
            self._logit_shapes.clear()
            self._bindings.clear()
            self._bound = self.cache.buffers

    def _pass(
        self, chunks: list[Chunk], rows: range, feeds: dict[str, NDArray[Any]], wanted: list[tuple[int, int]]
    ) -> None:
        """Runs the decoder on some cache rows. `wanted` has the (batch, token) of each logit row of the chunks."""
        self.forget_old_buffers()
        binding = self._bindings.get(rows) or self._bind(rows)
        selects = LOGIT_ROWS in self._stage.inputs
        if selects:
            feeds[LOGIT_ROWS] = np.array([wanted or [(0, 0)]], np.int64)
        shape = (1, len(wanted) or 1) if selects else feeds[self._manifest.names.ids].shape
        if self._logit_shapes.get(rows) != shape:
            self._bind_logits(binding, rows, shape)
        binding.run(feeds)
        logits = self._logits if selects else self._logits[[batch * shape[1] + token for batch, token in wanted]]
        start = 0
        for chunk in chunks:
            chunk.logits[:] = logits[start : start + len(chunk.logits)]
            start += len(chunk.logits)

    def _bind(self, rows: range) -> Binding:
        binding = Binding(self._stage)
        for (past, present), buffer in zip(self._tensors, self.cache.buffers, strict=True):
            value = self._device.value(buffer, rows)
            binding.attach_input(past, value)
            if present:
                binding.attach_output(present, value)
        self._bindings[rows] = binding
        return binding

    def _bind_logits(self, binding: Binding, rows: range, shape: tuple[int, ...]) -> None:
        count, name = shape[0] * shape[1], self._manifest.names.logits
        self._logit_shapes.pop(rows, None)
        if count > len(self._logits):
            self._logit_shapes.clear()
            size = (max(count, 2 * len(self._logits)), self._manifest.vocab_size)
            self._logits = self._device.allocate(size, self._stage.outputs[name].dtype)
        view = self._logits[:count].reshape(*shape, -1)
        binding.attach_output(name, self._device.value(view, range(len(view))))
        self._logit_shapes[rows] = shape
