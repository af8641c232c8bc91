"""The only caller of the decoder: `Executor.run` takes a `Pass`, fills the cache, and fills the chunks' logits."""

import math
import weakref
from collections.abc import Sized

import numpy as np
from numpy.typing import ArrayLike

from genloop.arrays import Logits
from genloop.errors import NumericsError
from genloop.executor.cache_placement import CachePlacement, Route
from genloop.executor.conditioning import Conditioning
from genloop.executor.passes import Chunk, Pass
from genloop.kv.cache import Cache, Slot
from genloop.kv.prefixes import PrefixKeys
from genloop.loading.decoder import Decoder
from genloop.manifest import CACHE, LAST_POSITIONS, LOGIT_ROWS, PLACES, TOKEN_COUNTS, TOTAL_LENGTH
from genloop.runtime.stage import Binding


class Executor:
    """Owns a decoder's caches and runners. The caller holds the lock.

    It knows slots, not sequences. `run` never raises a slot's `cached`: the context does that after it has succeeded.
    """

    def __init__(self, decoder: Decoder, route: Route) -> None:
        self._decoder = decoder
        self._logit_limit = decoder.logit_limit
        self._placement = CachePlacement(decoder, route)
        self._main_runner = self._placement.main_runner
        self.route = route
        self.device = self._placement.device  # of the caches and the logits
        self.cache = self._main_runner.cache  # on the CPU, and without adapters, the only one
        self.io = self._main_runner.io
        self.embedder = self._main_runner.embedder
        self._may_prebind = self._suits_prebound_steps()
        self._steps: weakref.WeakKeyDictionary[Slot, PreboundStep] = weakref.WeakKeyDictionary()
        self._step_buffers = self.cache.buffers  # those that the steps have attached

    def run(self, pass_: Pass) -> None:
        """Raises a NumericsError if a row of logits holds NaN or overflows."""
        first = pass_.chunks[0]
        if first.logits is None and self._may_prebind and first.conditioning.adapter is None:
            self._run_prebound(first)
            return
        with self.device.scope():
            if first.logits is None:
                first.logits = self.device.new_rows(1, self._decoder.manifest.vocab_size)
                self._run_chunks(pass_)
                self.device.frozen(first.logits)
            else:
                self._run_chunks(pass_)

    def place(self, slot: Slot, conditioning: Conditioning, length: int = 0) -> Cache:
        """Assigns the slot to a cache that suits `length` tokens, which may move its row, and returns that cache."""
        return self._placement.place(slot, conditioning, length).cache

    def release(self, slot: Slot, conditioning: Conditioning, prefix_keys: PrefixKeys | None) -> None:
        """Frees the slot's row. With `prefix_keys`, its content stays for a later sequence to adopt."""
        self._steps.pop(slot, None)
        self._placement.release(slot, conditioning, prefix_keys)
        self._drop_outdated_steps()

    def trim(self) -> None:
        """Gives back the memory that no slot's cached positions use."""
        for runner in self._placement.runners:
            runner.cache.trim()

    def close(self) -> None:
        """Frees the caches' memory, which slots and the context would otherwise keep. Nothing may be called after."""
        for runner in self._placement.runners:
            runner.cache.buffers = []

    def keep_caches_for(self, queue: Sized) -> None:
        """While that queue has members, an idle cache keeps its memory, and so the prefixes in it."""
        self._placement.queues.add(queue)

    def _run_chunks(self, pass_: Pass) -> None:
        first = pass_.chunks[0]
        runner = self._placement.place(first.slot, first.conditioning, first.end)
        runner.cache.reserve([chunk.slot for chunk in pass_.chunks], max(chunk.end for chunk in pass_.chunks))
        self._drop_outdated_steps()
        runner.run(pass_)
        for chunk in pass_.chunks:
            if len(chunk.logits) and not abs(float(chunk.logits.max())) <= self._logit_limit:  # NaN fails this too
                raise self._overflow(self.device.to_host(chunk.logits, copy=False), chunk.end)

    def _suits_prebound_steps(self) -> bool:
        """Whether a step's inputs are a few integers of fixed shapes, which the device reads in place."""
        manifest = self._decoder.manifest
        stage = self._decoder.stage
        has_other_inputs = manifest.long_rope or manifest.names.states or self.io.inputs or self.embedder
        takes_no_mask = PLACES in stage.inputs or TOTAL_LENGTH in stage.inputs
        is_supported = self._main_runner.allows_prebound_steps and stage.device.reads_inputs_in_place
        return is_supported and takes_no_mask and not has_other_inputs

    def _run_prebound(self, chunk: Chunk) -> None:
        slot = chunk.slot
        position = chunk.start
        step = self._steps.get(slot)
        is_current = step is not None and step.row == slot.row and self._step_buffers is self.cache.buffers
        if step is None or not is_current or position >= step.capacity:
            step = self._new_step(slot, position + 1)
        largest_logit = step.run(chunk.history.item(position), position)
        if not abs(largest_logit) <= self._logit_limit:  # NaN fails this too
            raise self._overflow(step.logits, position + 1)
        chunk.logits = step.logits

    def _new_step(self, slot: Slot, length: int) -> "PreboundStep":
        cache = self.cache
        bindings = self._main_runner.bindings
        cache.reserve([slot], length)
        bindings.drop_if_outdated()
        self._drop_outdated_steps()
        # The native attention is given the whole cache and told the row. GroupQueryAttention is given only that row.
        rows = range(cache.rows) if CACHE in self._decoder.stage.inputs else range(slot.row, slot.row + 1)
        step = PreboundStep(self._decoder, bindings.new(rows), slot.row, cache.capacity)
        self._steps[slot] = step
        return step

    def _drop_outdated_steps(self) -> None:
        if self._step_buffers is not self.cache.buffers:
            self._steps.clear()
            self._step_buffers = self.cache.buffers

    def _overflow(self, logits: Logits, end: int) -> NumericsError:
        """`logits` is [rows, vocab], and its last row follows `end` tokens."""
        peaks = logits.max(axis=1)
        row = next(row for row, peak in enumerate(peaks) if not abs(peak) <= self._logit_limit)
        if math.isnan(peaks[row]):
            found = "NaN"
        elif math.isinf(peaks[row]):
            found = f"{peaks[row]}"
        else:
            found = f"{peaks[row]:.3g}, past the range of float16"
        return NumericsError(
            f"The decoder's logits at position {end - len(logits) + row} are {found}. "
            "The weights are damaged or the model overflows: export it again, or at a higher precision."
        )


class PreboundStep:
    """The commonest pass, one token of one sequence on the CPU, with all its inputs and its output already bound.

    A step only overwrites a few integers. That matters because a pass streams the weights through the processor's
    caches, so the Python after it runs cold, at a tenth of its speed.
    """

    def __init__(self, decoder: Decoder, binding: Binding, row: int, capacity: int) -> None:
        """`binding` has the cache attached. The step is valid for that `row`, and for positions below `capacity`."""
        stage = decoder.stage
        names = decoder.manifest.names
        self._binding = binding
        self.row = row
        self.capacity = capacity

        at_position_zero: dict[str, ArrayLike] = {
            names.ids: [[0]],
            names.positions: [[0]],
            PLACES: [[row, 0]],
            LAST_POSITIONS: [0],
            TOTAL_LENGTH: [1],
            TOKEN_COUNTS: [1],
            LOGIT_ROWS: [[0]],
        }
        # Views of the elements that grow with the position, each with its value at position 0.
        self._position_cells: list[tuple[memoryview, int]] = []
        for name, value in at_position_zero.items():
            if name not in stage.inputs:
                continue
            array = stage.conform(name, value)
            binding.attach_input(name, array)
            last_cell = array.reshape(-1)[-1:].data  # a memoryview, which is quicker to write than an array
            if name == names.ids:
                self._token_cell = last_cell
            elif name in (names.positions, PLACES, LAST_POSITIONS, TOTAL_LENGTH):
                self._position_cells.append((last_cell, last_cell[0]))

        output = np.empty((1, 1, decoder.manifest.vocab_size), np.float32)
        binding.attach_output(names.logits, output)
        self._writable_row = output[0, 0]  # argmax would copy a read-only array
        self.logits = output[0]  # [1, vocab]: the bound buffer, which the next step overwrites
        self.logits.flags.writeable = False

    def run(self, token: int, position: int) -> float:
        """Returns the largest logit, or NaN if there is one."""
        self._token_cell[0] = token
        for cell, offset in self._position_cells:
            cell[0] = position + offset
        self._binding.run_attached()
        largest: float = self._writable_row.item(self._writable_row.argmax())  # argmax starts faster than max
        return largest
