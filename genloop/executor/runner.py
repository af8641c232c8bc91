"""The base of the runners. A runner turns a `Pass` into the inputs of one kind of graph, over one cache.

A subclass lays the tokens out as its graph wants them. All else is here: embeddings, extra inputs, the binding, the
run, and handing the logits and extra outputs back to the chunks.
"""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from genloop.executor.bindings import CacheBindings
from genloop.executor.decoder_io import DecoderIO, HostInputs
from genloop.executor.embedder import Embedder
from genloop.executor.passes import Chunk, Pass
from genloop.kv.cache import Slot
from genloop.kv.prefixes import PrefixKeys
from genloop.kv.recurrent import RecurrentState
from genloop.loading.decoder import Decoder
from genloop.manifest import LOGIT_ROWS, TAIL_AXIS, TAIL_ROWS, WANTED_LAYERS
from genloop.runtime.device import Buffer, Device
from genloop.runtime.stage import Binding, Stage

_KEPT_LOGIT_ROWS = 32  # buffers for more rows than this are freed after their pass

# A binding with the cache attached, the positions at which steps may write through it, and any table of blocks.
StepBinding = tuple[Binding, range, list[int]]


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
        self._no_layers = np.zeros(len(names.layers), np.int64)
        self.snapshot_bytes = self._recurrent.snapshot_bytes if self._recurrent else 0
        self.bindings = bindings
        self.cache = bindings.cache
        self.io = DecoderIO(decoder)
        self.embedder = Embedder(decoder.embedding, decoder.stage, names) if decoder.embedding else None

    @abstractmethod
    def run(self, pass_: Pass) -> None:
        """Writes the chunks' keys and values into the cache, and fills their logits."""

    def bind_steps(self, slot: Slot, position: int) -> StepBinding:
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
        tail = wanted  # the same, of the tokens of which anything is wanted
        extra = _output_names(chunks)
        if extra:
            tail = sorted(
                {*wanted, *(row for pair in zip(chunks, offsets, strict=True) for row in _output_rows(*pair))}
            )
        logits_shape, picked = self._ask_for_rows(stage, inputs, wanted, tail)
        inputs[WANTED_LAYERS] = np.array([name in extra for name in names.layers]) if extra else self._no_layers

        device_inputs = {**self._decoder.tables[pass_.long_rope], **self.io.device_inputs(chunks[0].conditioning)}
        if self.io.inputs:
            inputs |= self.io.host_inputs(chunks[0])
        if self.embedder:
            device_inputs[names.embeds] = self.embedder.run(ids, chunks, offsets)
        inputs = {name: value for name, value in inputs.items() if name in stage.inputs}

        self.bindings.drop_if_outdated()
        buffer = None
        if not extra and self._may_replay() and self._shapes_recur(ids.shape, logits_shape[0] * logits_shape[1]):
            buffer = self.bindings.replay(cache_rows, inputs, device_inputs, logits_shape, pass_.max_positions)
        if buffer is None:
            buffer = self._logit_buffer(logits_shape)
            binding = self._binding_for(stage, chunks, cache_rows)
            fetched = self._bind_and_run(binding, chunks[0], inputs, device_inputs, buffer, extra)
            if extra:
                self._fill_outputs(stage, chunks, offsets, tail, fetched)

        logits = self._device.read_rows(buffer)  # [rows, vocab]
        if picked is not None:
            logits = logits[picked]
        first = 0
        for chunk in chunks:
            chunk.logits[:] = logits[first : first + len(chunk.logits)]
            first += len(chunk.logits)

    def _ask_for_rows(
        self, stage: Stage, inputs: HostInputs, wanted: list[int], tail: list[int]
    ) -> tuple[tuple[int, ...], list[int] | None]:
        """Adds the inputs that choose rows. Returns the logits' shape and, unless all are, which rows are wanted."""
        vocab = self._manifest.vocab_size
        if TAIL_ROWS not in stage.inputs:
            return (*inputs[self._manifest.names.ids].shape, vocab), wanted
        inputs[TAIL_ROWS] = np.array([tail or [0]], np.int64)
        within_tail = list(range(len(wanted))) if tail is wanted else np.searchsorted(tail, wanted).tolist()
        if LOGIT_ROWS not in stage.inputs:
            return (*inputs[TAIL_ROWS].shape, vocab), within_tail
        inputs[LOGIT_ROWS] = np.array([within_tail or [0]], np.int64)
        return (*inputs[LOGIT_ROWS].shape, vocab), None

    def _fill_outputs(
        self, stage: Stage, chunks: list[Chunk], offsets: list[int], tail: list[int], fetched: dict[str, NDArray[Any]]
    ) -> None:
        for chunk, offset in zip(chunks, offsets, strict=True):
            if chunk.outputs is None:
                continue
            rows = _output_rows(chunk, offset)
            for name in chunk.outputs.names:
                array = fetched[name]
                if not self.io.has_token_rows(name):
                    chunk.outputs.fill(name, self.io.single_token_output(name, array)[None])
                    continue
                has_only_tail = name in stage.outputs and stage.outputs[name].shape[1:2] == (TAIL_AXIS,)
                first = tail.index(rows.start) if has_only_tail else rows.start
                chunk.outputs.fill(name, array.reshape(-1, *array.shape[2:])[first : first + len(rows)])

    def _stage_for(self, chunks: list[Chunk]) -> Stage:
        return self._stage

    def _binding_for(self, stage: Stage, chunks: list[Chunk], cache_rows: range) -> Binding:
        """With the cache attached. Fetching extra outputs uses a binding up, so such a pass gets a new one."""
        return self.bindings.new(cache_rows) if _output_names(chunks) else self.bindings.kept(cache_rows)

    def _may_replay(self) -> bool:
        return self.bindings.captures and not (self.io.inputs or self._recurrent)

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
        self,
        binding: Binding,
        chunk: Chunk,
        inputs: HostInputs,
        device_inputs: dict[str, Buffer],
        logits: Buffer,
        extra: list[str],
    ) -> dict[str, NDArray[Any]]:
        """Returns the `extra` outputs. `chunk` is the pass's first: a pass with recurrent state has no other."""
        logits_name = self._manifest.names.logits
        if binding.attached.get(logits_name) is not logits:
            binding.attach_output(logits_name, logits)
        for name, buffer in device_inputs.items():
            binding.attach_held(name, buffer)
        new_state = self._recurrent.attach(binding, chunk.slot) if self._recurrent else []
        fetched = {}
        if computed := [name for name in extra if name not in device_inputs]:
            fetched = binding.fetch(inputs, computed, Device())
        else:
            binding.run(inputs)
        for name in extra:
            if name in device_inputs:  # the first layer's input is the embedding stage's result
                fetched[name] = self._stage.device.download(device_inputs[name])
        if self._recurrent:
            self._recurrent.add_snapshot(chunk.slot, chunk.end, new_state)
        return fetched


def _output_names(chunks: list[Chunk]) -> list[str]:
    """The extra outputs that any of them wants."""
    names: list[str] = []
    for chunk in chunks:
        if chunk.outputs:
            names += [name for name in dict.fromkeys(chunk.outputs.names) if name not in names]
    return names


def _output_rows(chunk: Chunk, offset: int) -> range:
    """The flat indices of its tokens whose extra outputs are wanted. `offset` is that of its first token."""
    positions = chunk.outputs.positions if chunk.outputs else range(0)
    return range(positions.start - chunk.start + offset, positions.stop - chunk.start + offset)
