"""The runner for a graph that concatenates its past with the new positions, and so cannot write in place.

Such a graph reads a past [1, heads, start, head_dim] and writes a present [1, heads, end, head_dim]. Aliasing the two
corrupts every head but the first. So there are two sets of flat buffers, which swap roles after each pass.

The cache's rows stay the truth. A pass's new positions are copied into them, and the past is copied out of them unless
the last pass left exactly that past in the buffers.
"""

import dataclasses
import math
import weakref
from typing import NamedTuple

from genloop.executor.bindings import CacheBindings
from genloop.executor.padded import PaddedRunner
from genloop.executor.passes import Chunk, Pass
from genloop.kv.cache import Slot
from genloop.kv.prefixes import PrefixKeys
from genloop.loading.decoder import Decoder
from genloop.runtime.device import Buffer, Device
from genloop.runtime.stage import Binding, Stage


class _Held(NamedTuple):
    """Says what the past buffers hold."""

    slot: weakref.ref[Slot]
    length: int
    cache_edits: int


class AlternatingRunner(PaddedRunner):
    allows_prebound_steps = False

    def __init__(self, decoder: Decoder, device: Device, bindings: CacheBindings) -> None:
        super().__init__(decoder, device, bindings)
        self._buffers: tuple[list[Buffer], list[Buffer]] = ([], [])  # for the next pass's past, and for its present
        self._presents: list[Buffer] = []  # views of the latter, in the shape of the current pass
        self._held: _Held | None = None

    def run(self, pass_: Pass) -> None:
        for chunk in pass_.chunks:
            super().run(dataclasses.replace(pass_, chunks=[chunk]))
            self._device.copy_row(self._presents, 0, self.cache.buffers, chunk.slot.row, range(chunk.start, chunk.end))
            self._buffers = self._buffers[::-1]
            self._held = _Held(weakref.ref(chunk.slot), chunk.end, self.cache.edits)

    def release(self, slot: Slot, prefix_keys: PrefixKeys | None) -> None:
        super().release(slot, prefix_keys)
        if not self.cache.buffers:
            self._held = None
            self._buffers = ([], [])
            self._presents = []

    def _stage_for(self, chunks: list[Chunk]) -> Stage:
        """A split export has a second graph, without a past, for the first pass."""
        first_pass = self._decoder.first_pass
        if first_pass and chunks[0].start == 0 and self.io.first_pass_gives(chunks[0].outputs):
            return first_pass
        return self._stage

    def _binding_for(self, stage: Stage, chunks: list[Chunk], cache_rows: range) -> Binding:
        [chunk] = chunks
        held = self._held
        self._held = None  # until this pass has succeeded
        size = math.prod(self.cache.buffers[0].shape[1:])
        if not self._buffers[0] or self._buffers[0][0].shape != (size,):
            self._buffers = (self._allocate(), self._allocate())
            held = None
        pasts = self._views(self._buffers[0], chunk.start)
        self._presents = self._views(self._buffers[1], chunk.end)
        if chunk.start and held != _Held(weakref.ref(chunk.slot), chunk.start, self.cache.edits):
            self._device.copy_row(self.cache.buffers, chunk.slot.row, pasts, 0, range(chunk.start))

        binding = Binding(stage, self._device)
        for (past_name, present_name), past, present in zip(
            self._manifest.names.cache, pasts, self._presents, strict=True
        ):
            if past_name in stage.inputs:
                binding.attach_input(past_name, past)
            binding.attach_output(present_name, present)
        return binding

    def _allocate(self) -> list[Buffer]:
        return [self._device.allocate((math.prod(buffer.shape[1:]),), buffer.dtype) for buffer in self.cache.buffers]

    def _views(self, buffers: list[Buffer], length: int) -> list[Buffer]:
        shapes = [(1, heads, length, head_dim) for heads, head_dim in self._manifest.cache_shapes]
        return [self._device.shaped(buffer, shape) for buffer, shape in zip(buffers, shapes, strict=True)]
