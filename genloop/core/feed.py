"""What every way of feeding the decoder shares: chunks, and bindings that last until the cache grows."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from genloop.core.cache import Cache, Slot
from genloop.loading.manifest import Manifest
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


def deliver(logits: Buffer, chunks: list[Chunk]) -> None:
    """Copies a pass's rows, which are in the chunks' order, to where each chunk wants them."""
    start = 0
    for chunk in chunks:
        chunk.logits[:] = logits[start : start + len(chunk.logits)]
        start += len(chunk.logits)


class Feed(ABC):
    """Turns chunks into the inputs of one kind of graph."""

    def __init__(self, stage: Stage, manifest: Manifest, cache: Cache, device: Device) -> None:
        self._stage, self._manifest, self._cache, self._device = stage, manifest, cache, device
        self._bound = cache.buffers
        self._bindings: dict[range, Binding] = {}
        self._logit_shapes: dict[range, tuple[int, int]] = {}
        self._logits: Buffer = np.empty((0, manifest.vocab_size))

    @abstractmethod
    def run(self, chunks: list[Chunk]) -> None:
        """Writes the chunks' keys and values into the cache, and fills their logits."""

    def forget_old_buffers(self) -> None:
        if self._bound is not self._cache.buffers or len(self._bindings) > _KEPT_BINDINGS:
            self._logit_shapes.clear()
            self._bindings.clear()
            self._bound = self._cache.buffers

    def _pass(self, rows: range, feeds: Mapping[str, NDArray[Any]], logit_shape: tuple[int, int]) -> Buffer:
        """Runs the decoder on some rows of the cache. Returns flat logits, in a buffer that the next pass reuses."""
        self.forget_old_buffers()
        binding = self._bindings.get(rows) or self._bind(rows)
        count, name = logit_shape[0] * logit_shape[1], self._manifest.names.logits
        if count > len(self._logits):
            self._logit_shapes.clear()
            shape = (max(count, 2 * len(self._logits)), self._manifest.vocab_size)
            self._logits = self._device.allocate(shape, self._stage.outputs[name].dtype)
        if self._logit_shapes.get(rows) != logit_shape:
            self._logit_shapes.pop(rows, None)
            view = self._logits[:count].reshape(*logit_shape, -1)
            binding.attach_output(name, self._device.value(view, range(len(view))))
            self._logit_shapes[rows] = logit_shape
        binding.run(feeds)
        return self._logits

    def _bind(self, rows: range) -> Binding:
        binding = Binding(self._stage)
        for (past, present), buffer in zip(self._manifest.names.cache, self._cache.buffers, strict=True):
            value = self._device.value(buffer, rows)
            binding.attach_input(past, value)
            binding.attach_output(present, value)
        self._bindings[rows] = binding
        return binding
