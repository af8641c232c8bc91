"""A cache and what is bound to its buffers: plain bindings, steppers and captured graphs. All last until it grows."""

import threading
import weakref
from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from genloop.executor.capture import CapturePolicy
from genloop.executor.executor import Stepper
from genloop.kv.cache import Cache, Slot
from genloop.loading.decoder import Decoder
from genloop.manifest import CACHE, TOTAL_LENGTH
from genloop.runtime.device import Buffer, Device
from genloop.runtime.stage import NO_CAPTURE, Binding

_KEPT = 64

Feeds = dict[str, NDArray[Any]]


class Bindings:
    def __init__(self, decoder: Decoder, device: Device, policy: CapturePolicy[Binding] | None) -> None:
        stage, manifest = decoder.stage, decoder.manifest
        self._decoder, self._stage, self._device, self._policy = decoder, stage, device, policy
        # (input, output) for each of the cache's buffers. The native kernels have one, and write it with no output.
        self._tensors: Sequence[tuple[str, str | None]] = manifest.names.cache
        heads = manifest.kv_heads
        if CACHE in stage.inputs:
            self._tensors, heads = [(CACHE, None)], heads * len(self._tensors)
        dtypes = [stage.inputs[name].dtype for name, _ in self._tensors]
        self.cache = Cache(device, dtypes, heads, manifest.head_dim, manifest.context_length)
        self._kept: dict[range, Binding] = {}
        self._steppers: weakref.WeakKeyDictionary[Slot, Stepper] = weakref.WeakKeyDictionary()
        self._adopt_buffers()

    def new(self, rows: range, graph_id: int = NO_CAPTURE) -> Binding:
        binding = Binding(self._stage, self._device, graph_id)
        for (past, present), buffer in zip(self._tensors, self.cache.buffers, strict=True):
            part = self._device.part(buffer, rows)
            binding.attach_input(past, part)
            if present:
                binding.attach_output(present, part)
        return binding

    def kept(self, rows: range) -> Binding:
        if rows not in self._kept:
            if len(self._kept) == _KEPT:
                self._kept.clear()
            self._kept[rows] = self.new(rows)
        return self._kept[rows]

    def stepper(self, slot: Slot, length: int) -> Stepper:
        """The slot's own, with room for `length` tokens."""
        stepper, cache = self._steppers.get(slot), self.cache
        if not stepper or stepper.row != slot.row or self._bound is not cache.buffers or length > cache.capacity:
            cache.reserve([slot], length)
            self.forget_old_buffers()
            rows = range(cache.rows) if CACHE in self._stage.inputs else range(slot.row, slot.row + 1)
            stepper = self._steppers[slot] = Stepper(
                self._stage, self.new(rows), self._decoder.manifest, slot.row, self._decoder.logit_limit
            )
        return stepper

    def replay(
        self, rows: range, feeds: Feeds, held: dict[str, Buffer], shape: tuple[int, ...], longest: int
    ) -> Buffer | None:
        """The logits of a step, if the policy has a captured graph for it. Its inputs are written in place."""
        stage, device, logits = self._stage, self._device, self._decoder.manifest.names.logits

        def capture(graph_id: int) -> Binding:
            binding = self.new(rows, graph_id)
            binding.attach_output(logits, device.allocate(shape, stage.outputs[logits].dtype))
            for name in feeds.keys() - stage.host_inputs():
                binding.attach_input(name, device.allocate(feeds[name].shape, stage.inputs[name].dtype))
            for name, buffer in held.items():
                binding.attach_held(name, buffer)
            return binding

        key = rows, threading.get_ident(), *map(id, held.values())
        if not self._policy or (binding := self._policy.graph_for(self._owner, key, capture)) is None:
            return None
        for name in feeds.keys() & binding.attached.keys():
            device.write(binding.attached[name], stage.conform(name, feeds[name]))
        # A replay never sees a host input again, so there the total length is the most that it can become.
        binding.run({} if TOTAL_LENGTH in binding.attached else {TOTAL_LENGTH: [min(self.cache.capacity, longest)]})
        return binding.attached[logits]

    def release(self, slot: Slot, label: Any) -> None:
        self._steppers.pop(slot, None)
        self.cache.release(slot, label)
        if not self._device.has_views:  # this cache was the slot's alone, and its graphs would keep it allocated
            self.cache.buffers = []
        with self._device.exclusive:
            self.forget_old_buffers()

    def forget_old_buffers(self) -> None:
        if self._bound is not self.cache.buffers:
            if self._policy:
                self._retire()
            self._adopt_buffers()

    def _adopt_buffers(self) -> None:
        self._kept.clear()
        self._steppers.clear()
        if self._policy:
            self._policy.sweep()
            self._owner = self._policy.new_owner()
            self._retire = weakref.finalize(self, self._policy.retire, self._owner)
        self._bound = self.cache.buffers
