"""The IOBindings that have a cache's buffers attached. A binding lasts until the cache grows."""

import threading
import weakref

from genloop.executor.cache_tensors import cache_tensors
from genloop.executor.capture import CapturePolicy
from genloop.executor.decoder_io import HostInputs
from genloop.kv.cache import Cache, Slot
from genloop.kv.prefixes import PrefixKeys
from genloop.loading.decoder import Decoder
from genloop.manifest import TOTAL_LENGTH
from genloop.runtime.device import Buffer, Device
from genloop.runtime.stage import NO_CAPTURE, Binding

_KEPT_BINDINGS = 64


class CacheBindings:
    """Binds one cache to the decoder. With a `capture` policy, it also captures passes and replays them."""

    def __init__(self, decoder: Decoder, device: Device, cache: Cache, capture: CapturePolicy[Binding] | None) -> None:
        self.cache = cache
        self._stage = decoder.stage
        self._logits_name = decoder.manifest.names.logits
        self._tensors = cache_tensors(decoder)
        self._device = device
        self._capture = capture
        self._kept: dict[range, Binding] = {}
        self._start_over()

    @property
    def captures(self) -> bool:
        return self._capture is not None

    def new(self, rows: range, graph_id: int = NO_CAPTURE) -> Binding:
        """A binding with these cache rows as both past and present. With no rows, it has the whole cache."""
        binding = Binding(self._stage, self._device, graph_id)
        for (past, present, _), buffer in zip(self._tensors, self.cache.buffers, strict=True):
            part = self._device.part(buffer, rows) if rows else buffer
            binding.attach_input(past, part)
            if present:
                binding.attach_output(present, part)
        return binding

    def kept(self, rows: range) -> Binding:
        """Like `new`, but made once."""
        if rows not in self._kept:
            if len(self._kept) == _KEPT_BINDINGS:
                self._kept.clear()
            self._kept[rows] = self.new(rows)
        return self._kept[rows]

    def replay(
        self,
        rows: range,
        host_inputs: HostInputs,
        device_inputs: dict[str, Buffer],
        logits_shape: tuple[int, ...],
        max_positions: int,
    ) -> Buffer | None:
        """Runs a pass as a captured graph, and returns its logits. None if the policy has no graph for it."""
        assert self._capture is not None
        stage = self._stage
        device = self._device

        def new_graph(graph_id: int) -> Binding:
            """Each input that changes gets a buffer of its own, since a replay reads fixed addresses."""
            binding = self.new(rows, graph_id)
            logits = device.allocate(logits_shape, stage.outputs[self._logits_name].dtype)
            binding.attach_output(self._logits_name, logits)
            for name in host_inputs.keys() - stage.host_inputs():
                binding.attach_input(name, device.allocate(host_inputs[name].shape, stage.inputs[name].dtype))
            for name, buffer in device_inputs.items():
                binding.attach_held(name, buffer)
            return binding

        thread = threading.get_ident() if device.captures_for_each_thread else None
        shapes = (array.shape for array in host_inputs.values())
        key = (rows, thread, *shapes, *map(id, device_inputs.values()))
        binding = self._capture.graph_for(self._owner, key, new_graph)
        if binding is None:
            return None
        for name in host_inputs.keys() & binding.attached.keys():
            device.write(binding.attached[name], stage.conform(name, host_inputs[name]))
        # A replay never sees a host input again, so there the total length is the most that it can become.
        capacity = self.cache.buffers[0].shape[2]
        longest = capacity if device.has_static_shapes else min(capacity, max_positions)
        binding.run({} if TOTAL_LENGTH in binding.attached else {TOTAL_LENGTH: [longest]})
        return binding.attached[self._logits_name]

    def release(self, slot: Slot, prefix_keys: PrefixKeys | None) -> None:
        self.cache.release(slot, prefix_keys)
        # Without views this cache was the slot's alone, and its graphs would keep it allocated.
        if not self._device.has_views and not self._device.has_static_shapes:
            self.cache.buffers = []
        with self._device.exclusive:
            self.drop_if_outdated()

    def drop_if_outdated(self) -> None:
        """Drops every binding and captured graph if the cache has new buffers."""
        if self._bound_buffers is not self.cache.buffers:
            if self._capture:
                self._retire_graphs()
            self._start_over()

    def _start_over(self) -> None:
        self._kept.clear()
        if self._capture:
            self._capture.sweep()
            self._owner = self._capture.new_owner()
            self._retire_graphs = weakref.finalize(self, self._capture.retire, self._owner)
        self._bound_buffers = self.cache.buffers
