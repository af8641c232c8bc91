"""What every way of feeding the decoder shares: a pass over some chunks, and the way of its logits back to them."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from genloop.executor.bindings import Bindings, Feeds
from genloop.executor.capture import CapturePolicy
from genloop.executor.decoder_io import Ports
from genloop.executor.embedder import Embedder
from genloop.executor.passes import Chunk
from genloop.kv import recurrent
from genloop.kv.cache import Slot
from genloop.loading.decoder import Decoder
from genloop.manifest import LOGIT_ROWS
from genloop.runtime.device import Buffer, Device
from genloop.runtime.stage import Binding, Stage

_KEPT_LOGIT_ROWS = 32  # buffers for more rows than this are given back after their pass


class Feed(ABC):
    """Turns chunks into the inputs of one kind of graph, over one cache."""

    def __init__(self, decoder: Decoder, device: Device, policy: CapturePolicy[Binding] | None) -> None:
        stage, manifest = decoder.stage, decoder.manifest
        self._decoder, self._stage, self._manifest, self._device = decoder, stage, manifest, device
        self.ports = Ports(decoder)
        self.embedder = decoder.embedding and Embedder(decoder.embedding, stage, manifest.names)
        self._states = recurrent.States(stage, manifest.names.states, device) if manifest.names.states else None
        self._bindings, self._may_replay = Bindings(decoder, device, policy), policy is not None
        self.cache, self.stepper = self._bindings.cache, self._bindings.stepper
        self._outputs: dict[tuple[int, ...], Buffer] = {}

    @abstractmethod
    def run(self, chunks: list[Chunk]) -> None:
        """Writes the chunks' keys and values into the cache, and fills their logits."""

    def release(self, slot: Slot, label: Any) -> None:
        self._bindings.release(slot, label)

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

        self._bindings.forget_old_buffers()
        shape, logits = (*shape, self._manifest.vocab_size), None
        if is_step and self._may_replay and not (self.ports.inputs or self._states or chunks[0].outputs):
            logits = self._bindings.replay(rows, feeds, held, shape, self._most(slot.long))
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
        return self._bindings.new(rows) if fresh else self._bindings.kept(rows)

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
            output = self._device.allocate(shape, self._stage.outputs[name].dtype)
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
            recurrent.remember(chunk.slot, len(chunk.history), state)
        return output

    def _most(self, long: bool) -> int:
        """How many positions the rotary tables are sure to have, also for padding."""
        return self._manifest.context_length if long else self._manifest.long_rope or self._manifest.context_length
