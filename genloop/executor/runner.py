"""The base of the runners. A runner turns a `Pass` into the inputs of one kind of graph, over one cache.

A subclass lays the tokens out as its graph wants them. All else is here: embeddings, extra inputs, the binding, the
run, and handing the logits back to the chunks.
"""

from abc import ABC, abstractmethod

import numpy as np

from genloop.executor.bindings import CacheBindings
from genloop.executor.decoder_io import DecoderIO, HostInputs
from genloop.executor.embedder import Embedder
from genloop.executor.passes import Chunk, Pass
from genloop.executor.prebound import PreboundStep
from genloop.kv.cache import Slot
from genloop.kv.prefixes import PrefixKeys
from genloop.kv.recurrent import RecurrentState, add_snapshot
from genloop.loading.decoder import Decoder
from genloop.manifest import LOGIT_ROWS
from genloop.runtime.device import Buffer, Device
from genloop.runtime.stage import Binding, Stage

_KEPT_LOGIT_ROWS = 32  # buffers for more rows than this are freed after their pass


class Runner(ABC):
    """Runs passes over one cache. `device` holds that cache and the logits."""

    allows_prebound_steps = False  # whether `PreboundStep` knows this graph's inputs, and so may bypass `run`

    def __init__(self, decoder: Decoder, device: Device, bindings: CacheBindings) -> None:
        names = decoder.manifest.names
        self._decoder = decoder
        self._stage = decoder.stage
        self._manifest = decoder.manifest
        self._device = device
        self._recurrent = RecurrentState(decoder.stage, names.states, device) if names.states else None
        self._logit_buffers: dict[tuple[int, ...], Buffer] = {}  # by shape
        self.bindings = bindings
        self.cache = bindings.cache
        self.io = DecoderIO(decoder)
        self.embedder = Embedder(decoder.embedding, decoder.stage, names) if decoder.embedding else None

    @abstractmethod
    def run(self, pass_: Pass) -> None:
        """Writes the chunks' keys and values into the cache, and fills their logits."""

    def prebound_step(self, slot: Slot, position: int) -> PreboundStep:
        """Only if `allows_prebound_steps`. The cache has reserved that position."""
        raise NotImplementedError

    def release(self, slot: Slot, prefix_keys: PrefixKeys | None) -> None:
        self.bindings.release(slot, prefix_keys)

    def _run_graph(self, pass_: Pass, cache_rows: range, inputs: HostInputs, offsets: list[int]) -> None:
        """`inputs` has the ids [batch, tokens] and their positions. `offsets` has each chunk's flat index there."""
        names = self._manifest.names
        chunks = pass_.chunks
        stage = self._stage_for(chunks)
        ids = inputs[names.ids]

        wanted: list[int] = []  # the flat indices of the tokens whose logits are wanted
        for chunk, offset in zip(chunks, offsets, strict=True):
            end = offset + chunk.count
            wanted += range(end - len(chunk.logits), end)
        computes_only_wanted = LOGIT_ROWS in stage.inputs
        logits_shape = (*ids.shape, self._manifest.vocab_size)
        if computes_only_wanted:
            inputs[LOGIT_ROWS] = np.array([wanted or [0]], np.int64)
            logits_shape = (*inputs[LOGIT_ROWS].shape, self._manifest.vocab_size)

        device_inputs = {**self._decoder.tables[pass_.long_rope], **self.io.device_inputs(chunks[0].conditioning)}
        if self.io.inputs:
            inputs |= self.io.host_inputs(chunks[0])
        if self.embedder:
            device_inputs[names.embeds] = self.embedder.run(ids, chunks, offsets)
        inputs = {name: value for name, value in inputs.items() if name in stage.inputs}

        self.bindings.drop_if_outdated()
        buffer = None
        if self._may_replay(chunks[0]) and self._shapes_recur(ids.shape, logits_shape[0] * logits_shape[1]):
            buffer = self.bindings.replay(cache_rows, inputs, device_inputs, logits_shape, pass_.max_positions)
        if buffer is None:
            buffer = self._logit_buffer(logits_shape)
            binding = self._binding_for(stage, chunks[0], cache_rows)
            self._bind_and_run(binding, chunks[0], inputs, device_inputs, buffer)

        logits = self._device.read_rows(buffer)  # [rows, vocab]
        if not computes_only_wanted:
            logits = logits[wanted]
        first = 0
        for chunk in chunks:
            chunk.logits[:] = logits[first : first + len(chunk.logits)]
            first += len(chunk.logits)

    def _stage_for(self, chunks: list[Chunk]) -> Stage:
        return self._stage

    def _binding_for(self, stage: Stage, chunk: Chunk, cache_rows: range) -> Binding:
        """With the cache attached. Fetching extra outputs uses a binding up, so such a pass gets a new one."""
        return self.bindings.new(cache_rows) if chunk.outputs else self.bindings.kept(cache_rows)

    def _may_replay(self, chunk: Chunk) -> bool:
        return self.bindings.captures and not (self.io.inputs or self._recurrent or chunk.outputs)

    def _shapes_recur(self, ids_shape: tuple[int, ...], logit_rows: int) -> bool:
        """Whether such a pass is worth capturing: a decode step is."""
        return ids_shape == (logit_rows, 1)

    def _logit_buffer(self, shape: tuple[int, ...]) -> Buffer:
        buffer = self._logit_buffers.get(shape)
        if buffer is None:
            buffer = self._device.allocate(shape, self._stage.outputs[self._manifest.names.logits].dtype)
            if shape[0] * shape[1] <= _KEPT_LOGIT_ROWS:
                self._logit_buffers[shape] = buffer
        return buffer

    def _bind_and_run(
        self, binding: Binding, chunk: Chunk, inputs: HostInputs, device_inputs: dict[str, Buffer], logits: Buffer
    ) -> None:
        """`chunk` is the pass's first. A pass with recurrent state or extra outputs has no other."""
        logits_name = self._manifest.names.logits
        if binding.attached.get(logits_name) is not logits:
            binding.attach_output(logits_name, logits)
        for name, buffer in device_inputs.items():
            binding.attach_held(name, buffer)
        new_state = self._recurrent.attach(binding, chunk.slot) if self._recurrent else None
        if chunk.outputs:
            for name, array in binding.fetch(inputs, list(chunk.outputs), Device()).items():
                chunk.outputs[name] = self.io.single_token_output(name, array)
        else:
            binding.run(inputs)
        if new_state:
            add_snapshot(chunk.slot, chunk.end, new_state)
