"""What every way of feeding the decoder shares: chunks, and bindings that last until the cache grows."""

import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from genloop.core import states
from genloop.core.cache import Cache, Slot
from genloop.core.capture import CapturePolicy
from genloop.core.chunks import Chunk
from genloop.core.embedder import Embedder
from genloop.core.ports import Ports
from genloop.core.stepper import Stepper
from genloop.loading.decoder import Decoder
from genloop.loading.manifest import CACHE, LOGIT_ROWS, TOTAL_LENGTH
from genloop.runtime.device import Buffer, Device
from genloop.runtime.stage import NO_CAPTURE, Binding, Stage

_KEPT_BINDINGS = 64
_KEPT_LOGIT_ROWS = 32  # buffers for more rows than this are given back after their pass

Feeds = dict[str, NDArray[Any]]


class Feed(ABC):
    """Turns chunks into the inputs of one kind of graph, over one cache."""

    def __init__(self, decoder: Decoder, device: Device, policy: CapturePolicy[Binding] | None) -> None:
        stage, manifest = decoder.stage, decoder.manifest
        self._decoder, self._stage, self._manifest, self._device = decoder, stage, manifest, device
        self._policy, self.ports = policy, Ports(decoder)
        self.embedder = decoder.embedding and Embedder(decoder.embedding, stage, manifest.names)
        self._states = states.States(stage, manifest.names.states, device) if manifest.names.states else None
        # (input, output) for each of the cache's buffers. The native kernels have one, and write it with no output.
        self._tensors: Sequence[tuple[str, str | None]] = manifest.names.cache
        heads = manifest.kv_heads
        if CACHE in stage.inputs:
            self._tensors, heads = [(CACHE, None)], heads * len(self._tensors)
        dtypes = [stage.inputs[name].dtype for name, _ in self._tensors]
        self.cache = Cache(device, dtypes, heads, manifest.head_dim, manifest.context_length)
        self._bindings: dict[range, Binding] = {}
        self._outputs: dict[tuple[int, ...], Buffer] = {}
        self._steppers: weakref.WeakKeyDictionary[Slot, Stepper] = weakref.WeakKeyDictionary()
        self._adopt_buffers()

    @abstractmethod
    def run(self, chunks: list[Chunk]) -> None:
        """Writes the chunks' keys and values into the cache, and fills their logits."""

    def stepper(self, slot: Slot, length: int) -> Stepper:
        """The slot's own, with room for `length` tokens."""
        stepper = self._steppers.get(slot)
        if (
            not stepper
            or stepper.row != slot.row
            or self._bound is not self.cache.buffers
            or length > self.cache.capacity
        ):
            self.cache.reserve([slot], length)
            self._forget_old_buffers()
            rows = range(self.cache.rows) if CACHE in self._stage.inputs else range(slot.row, slot.row + 1)
            stepper = self._steppers[slot] = Stepper(
                self._stage, self._bind(rows, NO_CAPTURE), self._manifest, slot.row, self._decoder.logit_limit
            )
        return stepper

    def release(self, slot: Slot, label: Any) -> None:
        self._steppers.pop(slot, None)
        self.cache.release(slot, label)
        if not self._device.has_views:  # this cache was the slot's alone, and its graphs would keep it allocated
            self.cache.buffers = []
        with self._device.exclusive:
            self._forget_old_buffers()

    def _adopt_buffers(self) -> None:
        self._bindings.clear()
        self._steppers.clear()
        if self._policy:
            self._policy.sweep()
            self._owner = self._policy.new_owner()
            self._retire = weakref.finalize(self, self._policy.retire, self._owner)
        self._bound = self.cache.buffers

    def _forget_old_buffers(self) -> None:
        if self._bound is not self.cache.buffers:
            if self._policy:
                self._retire()
            self._adopt_buffers()

    def _pass(self, chunks: list[Chunk], rows: range, feeds: Feeds, starts: list[int]) -> None:
        """Runs the decoder on some cache rows. `starts` has the flat index of each chunk's first token."""
        names, stage, slot = self._manifest.names, self._stage_for(chunks), chunks[0].slot
        wanted = [
            index
            for chunk, start in zip(chunks, starts, strict=True)
            for index in range(start + len(chunk.tokens) - len(chunk.logits), start + len(chunk.tokens))
        ]
        selects, shape = LOGIT_ROWS in stage.inputs, feeds[names.ids].shape
        is_step = shape[1] == 1 and len(wanted) == shape[0]
        if selects:
            feeds[LOGIT_ROWS] = np.array([wanted or [0]], np.int64)
            shape = feeds[LOGIT_ROWS].shape
        held = {**self._decoder.tables[slot.long], **self.ports.held(slot.given)}
        if self.ports.inputs:
            feeds |= self.ports.feeds(slot.given, chunks[0].history, slot.cached)
        if self.embedder:
            held[names.embeds] = self.embedder.run(feeds[names.ids], chunks, starts)
        feeds = {name: value for name, value in feeds.items() if name in stage.inputs}

        self._forget_old_buffers()
        shape, logits = (*shape, self._manifest.vocab_size), None
        if is_step and self._policy and not (self.ports.inputs or self._states or chunks[0].outputs):
            logits = self._replay(self._policy, rows, feeds, held, shape, slot.long)
        if logits is None:
            logits = self._execute(stage, chunks, rows, feeds, held, shape)
        logits = self._device.read_rows(logits)
        logits, start = logits if selects else logits[wanted], 0
        for chunk in chunks:
            chunk.logits[:] = logits[start : start + len(chunk.logits)]
            start += len(chunk.logits)

    def _stage_for(self, chunks: list[Chunk]) -> Stage:
        return self._stage

    def _binding_for(self, stage: Stage, chunks: list[Chunk], rows: range, *, fresh: bool) -> Binding:
        if fresh:
            return self._bind(rows, NO_CAPTURE)
        if rows not in self._bindings:
            if len(self._bindings) == _KEPT_BINDINGS:
                self._bindings.clear()
            self._bindings[rows] = self._bind(rows, NO_CAPTURE)
        return self._bindings[rows]

    def _execute(
        self,
        stage: Stage,
        chunks: list[Chunk],
        rows: range,
        feeds: Feeds,
        held: dict[str, Buffer],
        shape: tuple[int, ...],
    ) -> Buffer:
        """Returns the logits' buffer, which the next pass may reuse."""
        name, chunk = self._manifest.names.logits, chunks[0]
        binding = self._binding_for(stage, chunks, rows, fresh=bool(chunk.outputs))
        output = self._outputs.get(shape)
        if output is None:
            output = self._new_output(shape)
            if shape[0] * shape[1] <= _KEPT_LOGIT_ROWS:
                self._outputs[shape] = output
        if binding.attached.get(name) is not output:
            binding.attach_output(name, output)
        for held_name, buffer in held.items():
            binding.attach_held(held_name, buffer)
        state = self._states and self._states.attach(binding, chunk.slot)
        if chunk.outputs:
            arrays = binding.fetch(feeds, list(chunk.outputs), Device())
            chunk.outputs.update({each: self.ports.at_token(each, array) for each, array in arrays.items()})
        else:
            binding.run(feeds)
        if state:
            states.remember(chunk.slot, len(chunk.history), state)
        return output

    def _replay(
        self,
        policy: CapturePolicy[Binding],
        rows: range,
        feeds: Feeds,
        held: dict[str, Buffer],
        shape: tuple[int, ...],
        long: bool,
    ) -> Buffer | None:
        """Runs the step as a captured graph, if the policy has one. Its inputs are fixed buffers, written in place."""

        def capture(graph_id: int) -> Binding:
            binding, on_host = self._bind(rows, graph_id), self._stage.host_inputs()
            binding.attach_output(self._manifest.names.logits, self._new_output(shape))
            for name in feeds.keys() - on_host:
                binding.attach_input(name, self._device.allocate(feeds[name].shape, self._stage.inputs[name].dtype))
            for name, buffer in held.items():
                binding.attach_held(name, buffer)
            return binding

        binding = policy.graph_for(self._owner, (rows, threading.get_ident(), *map(id, held.values())), capture)
        if binding is not None:
            for name in feeds.keys() & binding.attached.keys():
                self._device.write(binding.attached[name], self._stage.conform(name, feeds[name]))
            # A replay never sees a host input again, so there the total length is the most that it can become.
            most = min(self.cache.capacity, self._most(long))
            binding.run({} if TOTAL_LENGTH in binding.attached else {TOTAL_LENGTH: [most]})
        return binding and binding.attached[self._manifest.names.logits]

    def _most(self, long: bool) -> int:
        """How many positions the rotary tables are sure to have, also for padding."""
        return self._manifest.context_length if long else self._manifest.long_rope or self._manifest.context_length

    def _new_output(self, shape: tuple[int, ...]) -> Buffer:
        return self._device.allocate(shape, self._stage.outputs[self._manifest.names.logits].dtype)

    def _bind(self, rows: range, graph_id: int) -> Binding:
        binding = Binding(self._stage, self._device, graph_id)
        for (past, present), buffer in zip(self._tensors, self.cache.buffers, strict=True):
            part = self._device.part(buffer, rows)
            binding.attach_input(past, part)
            if present:
                binding.attach_output(present, part)
        return binding
