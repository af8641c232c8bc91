"""Feeds a graph that concatenates: each pass reads one buffer, and writes past and new positions into the other.

A head's stride follows the length there, so the buffers are flat and seen in each pass's shape. Aliasing the two
corrupts every head but the first. The cache rows stay the truth: a pass's new positions are copied into them, and the
past is copied from them whenever the last pass was not the one before this.
"""

import math
import weakref
from typing import Any

from genloop.executor.padded import PaddedFeed
from genloop.executor.passes import Chunk
from genloop.kv.cache import Slot
from genloop.runtime.device import Buffer
from genloop.runtime.stage import Binding, Stage


class AlternatingFeed(PaddedFeed):
    _pair: tuple[list[Buffer], list[Buffer]] = [], []  # the one with the last present comes first
    _holds: tuple[weakref.ref[Slot], int, int] | None = None  # whose present, its length, and the cache's `edits`
    _presents: list[Buffer]

    def run(self, chunks: list[Chunk]) -> None:
        for chunk in chunks:
            slot, end = chunk.slot, len(chunk.history)
            super().run([chunk])
            self._device.copy_row(self._presents, 0, self.cache.buffers, slot.row, range(slot.cached, end))
            self._pair, self._holds = self._pair[::-1], (weakref.ref(slot), end, self.cache.edits)

    def release(self, slot: Slot, label: Any) -> None:
        super().release(slot, label)
        if not self.cache.buffers:
            self._pair, self._presents, self._holds = ([], []), [], None

    def _stage_for(self, chunks: list[Chunk]) -> Stage:
        first = self._decoder.first_pass
        return first if first and not chunks[0].slot.cached and not chunks[0].outputs else self._stage

    def _binding_for(self, stage: Stage, chunks: list[Chunk], rows: range, *, fresh: bool) -> Binding:
        slot, end, device = chunks[0].slot, len(chunks[0].history), self._device
        start, holds, self._holds = slot.cached, self._holds, None
        size = math.prod(self.cache.buffers[0].shape[1:])
        if not self._pair[0] or self._pair[0][0].shape != (size,):
            first, second = ([device.allocate((size,), buffer.dtype) for buffer in self.cache.buffers] for _ in "12")
            self._pair, holds = (first, second), None
        pasts, self._presents = self._seen(self._pair[0], start), self._seen(self._pair[1], end)
        if start and holds != (weakref.ref(slot), start, self.cache.edits):
            device.copy_row(self.cache.buffers, slot.row, pasts, 0, range(start))
        binding = Binding(stage, device)
        for (past, present), before, after in zip(self._manifest.names.cache, pasts, self._presents, strict=True):
            if past in stage.inputs:
                binding.attach_input(past, before)
            binding.attach_output(present, after)
        return binding

    def _seen(self, buffers: list[Buffer], length: int) -> list[Buffer]:
        shape = (1, self._manifest.kv_heads, length, self._manifest.head_dim)
        return [self._device.shaped(buffer, shape) for buffer in buffers]
