"""What every way of feeding the decoder shares: chunks, and bindings that last until the cache grows."""

import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from genloop.core.cache import Cache, Slot
from genloop.core.capture import CapturePolicy
from genloop.core.stepper import Stepper
from genloop.loading.manifest import CACHE, LOGIT_ROWS, TOTAL_LENGTH, Manifest
from genloop.runtime.device import Buffer, Device, Rows
from genloop.runtime.stage import NO_CAPTURE, Binding, Stage

PASS_TOKENS = 256  # the most tokens in one pass: bounds scratch memory, and the wait after Ctrl-C
_KEPT_BINDINGS = 64
_KEPT_LOGIT_ROWS = 32  # buffers for more rows than this are given back after their pass

Feeds = dict[str, NDArray[Any]]


@dataclass(slots=True)
class Chunk:
    """Tokens of one sequence that go through the decoder together. They follow the slot's cached ones."""

    slot: Slot
    tokens: NDArray[np.int64]
    logits: Rows  # [k, vocab], to be filled for the last k tokens; k may be 0


class Feed(ABC):
    """Turns chunks into the inputs of one kind of graph, over one cache."""

    def __init__(self, stage: Stage, manifest: Manifest, device: Device, policy: CapturePolicy[Binding] | None) -> None:
        self._stage, self._manifest, self._device, self._policy = stage, manifest, device, policy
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
                self._stage, self._bind(rows, NO_CAPTURE), self._manifest, slot.row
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

    def _pass(self, chunks: list[Chunk], rows: range, feeds: Feeds, wanted: list[int]) -> None:
        """Runs the decoder on some cache rows. `wanted` has the flat index of each logit row of the chunks."""
        selects, shape = LOGIT_ROWS in self._stage.inputs, feeds[self._manifest.names.ids].shape
        is_step = shape[1] == 1 and len(wanted) == shape[0]
        if selects:
            feeds[LOGIT_ROWS] = np.array([wanted or [0]], np.int64)
            shape = feeds[LOGIT_ROWS].shape
        logits = self._device.read_rows(self._execute(rows, feeds, (*shape, self._manifest.vocab_size), is_step))
        logits, start = logits if selects else logits[wanted], 0
        for chunk in chunks:
            chunk.logits[:] = logits[start : start + len(chunk.logits)]
            start += len(chunk.logits)

    def _execute(self, rows: range, feeds: Feeds, shape: tuple[int, ...], is_step: bool) -> Buffer:
        """Returns the logits' buffer, which the next pass may reuse."""
        self._forget_old_buffers()
        name = self._manifest.names.logits
        if is_step and self._policy and (replay := self._replay(self._policy, rows, feeds, shape)):
            return replay.attached[name]
        if rows not in self._bindings:
            if len(self._bindings) == _KEPT_BINDINGS:
                self._bindings.clear()
            self._bindings[rows] = self._bind(rows, NO_CAPTURE)
        binding = self._bindings[rows]
        output = self._outputs.get(shape)
        if output is None:
            output = self._new_output(shape)
            if shape[0] * shape[1] <= _KEPT_LOGIT_ROWS:
                self._outputs[shape] = output
        if binding.attached.get(name) is not output:
            binding.attach_output(name, output)
        binding.run(feeds)
        return output

    def _replay(
        self, policy: CapturePolicy[Binding], rows: range, feeds: Feeds, shape: tuple[int, ...]
    ) -> Binding | None:
        """Runs the step as a captured graph, if the policy has one. Its inputs are fixed buffers, written in place."""

        def capture(graph_id: int) -> Binding:
            binding, on_host = self._bind(rows, graph_id), self._stage.host_inputs()
            binding.attach_output(self._manifest.names.logits, self._new_output(shape))
            for name in feeds.keys() - on_host:
                binding.attach_input(name, self._device.allocate(feeds[name].shape, self._stage.inputs[name].dtype))
            return binding

        binding = policy.graph_for(self._owner, (rows, threading.get_ident()), capture)
        if binding is not None:
            for name in feeds.keys() & binding.attached.keys():
                self._device.write(binding.attached[name], self._stage.conform(name, feeds[name]))
            # A replay never sees a host input again, so there the total length is the most that it can become.
            most = min(self.cache.capacity, self._manifest.context_length)
            binding.run({} if TOTAL_LENGTH in binding.attached else {TOTAL_LENGTH: [most]})
        return binding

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
