"""The only caller of the decoder: `Executor.run` takes a `Pass`, fills the cache, and fills the chunks' logits."""

import math
from collections.abc import Sequence, Sized

import numpy as np
from numpy.typing import ArrayLike

from genloop.arrays import Logits
from genloop.errors import NumericsError
from genloop.executor.cache_placement import CachePlacement, Route
from genloop.executor.conditioning import Conditioning
from genloop.executor.passes import Chunk, Pass
from genloop.kv.cache import Cache, Slot
from genloop.kv.prefixes import PrefixKeys
from genloop.kv.recurrent import held_snapshot_bytes
from genloop.kv.rows import RowCache
from genloop.loading.decoder import Decoder
from genloop.manifest import (
    LAST_POSITIONS,
    LOGIT_ROWS,
    PLACES,
    TABLES,
    TAIL_ROWS,
    TOKEN_COUNTS,
    TOTAL_LENGTH,
    WANTED_LAYERS,
)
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
        self.device = self._placement.device  # of the caches and the logits
        self.cache = self._main_runner.cache  # on the native kernels, and without adapters, the only one
        self.io = self._main_runner.io
        self.embedder = self._main_runner.embedder
        self.snapshot_bytes = self._main_runner.snapshot_bytes  # of one sequence's recurrent state, or 0
        self._may_prebind = self._suits_prebound_steps()

    def run(self, pass_: Pass) -> None:
        """Raises a NumericsError if a row of logits holds NaN or overflows."""
        first = pass_.chunks[0]
        if first.logits is None and self._may_prebind and first.conditioning.adapter is None:
            self._run_prebound(first)
            return
        with self.device.scope():
            if first.logits is None:
                self.place(first.slot, first.conditioning, first.end).reserve([first.slot], first.end)
                first.logits = self.device.new_rows(1, self._decoder.manifest.vocab_size)
                self._run_chunks(pass_)
                self.device.frozen(first.logits)
            else:
                self._run_chunks(pass_)

    def place(self, slot: Slot, conditioning: Conditioning, length: int = 0) -> Cache:
        """Assigns the slot to a cache that suits `length` tokens, which may move its row, and returns that cache."""
        return self._placement.place(slot, conditioning, length).cache

    def peers(self, cache: Cache, conditioning: Conditioning) -> list[Cache]:
        """That cache, and the others from which it can take what closed sequences have left."""
        return self._placement.pool_for(conditioning).peers(cache)

    def room_to_copy(self, source: Slot) -> int:
        """The least capacity of a cache that takes a copy from this slot. Some devices copy only whole buffers."""
        return source.cache.capacity if isinstance(source.cache, RowCache) and not self.device.has_views else 0

    def release(self, slot: Slot, prefix_keys: PrefixKeys | None) -> None:
        """Frees the slot's place. With `prefix_keys`, its content may serve a later sequence."""
        self._placement.release(slot, prefix_keys)

    def bytes_in_use(self) -> int:
        caches = [runner.cache for runner in self._placement.runners]
        recurrent = held_snapshot_bytes(slot for cache in caches for slot in cache.slots)
        return recurrent + sum(cache.bytes_in_use() for cache in caches)

    def trim(self) -> None:
        """Gives back the memory that no slot's cached positions use."""
        for runner in self._placement.runners:
            runner.cache.trim()

    def close(self) -> None:
        """Frees the caches' memory, which slots and the context would otherwise keep. Nothing may be called after."""
        for runner in self._placement.runners:
            runner.cache.close()

    def keep_caches_for(self, queue: Sized) -> None:
        """While that queue has members, an idle cache keeps its memory, and so the prefixes in it."""
        self._placement.queues.add(queue)

    def _run_chunks(self, pass_: Pass) -> None:
        first = pass_.chunks[0]
        self._placement.place(first.slot, first.conditioning, first.end).run(pass_)
        for chunk in pass_.chunks:
            if len(chunk.logits) and not abs(float(chunk.logits.max())) <= self._logit_limit:  # NaN fails this too
                raise self._overflow(self.device.to_host(chunk.logits, copy=False), chunk.end)

    def _suits_prebound_steps(self) -> bool:
        """Whether a step's inputs are a few integers of fixed shapes, which the device reads in place."""
        manifest = self._decoder.manifest
        stage = self._decoder.stage
        has_other_inputs = manifest.long_rope or manifest.names.states or self.io.inputs or self.embedder
        takes_no_mask = self._decoder.has_blocks or TOTAL_LENGTH in stage.inputs
        is_supported = self._main_runner.allows_prebound_steps and stage.device.reads_inputs_in_place
        return is_supported and takes_no_mask and not has_other_inputs

    def _run_prebound(self, chunk: Chunk) -> None:
        slot = chunk.slot
        position = chunk.start
        step = slot.bound_step
        if step is None or position not in step.positions:
            runner = self._placement.place(slot, chunk.conditioning, position + 1)
            runner.cache.reserve([slot], position + 1)
            runner.bindings.drop_if_outdated()
            step = PreboundStep(self._decoder, *runner.bind_steps(slot, position))
            slot.bound_step = step
        largest_logit = step.run(chunk.history.item(position), position)
        if not abs(largest_logit) <= self._logit_limit:  # NaN fails this too
            raise self._overflow(step.logits, position + 1)
        chunk.logits = step.logits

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

    def __init__(self, decoder: Decoder, binding: Binding, positions: range, table: Sequence[int]) -> None:
        """`binding` has the cache attached. The step may write at these positions. `table` is for native attention."""
        stage = decoder.stage
        names = decoder.manifest.names
        self._binding = binding
        self.positions = positions

        at_position_zero: dict[str, ArrayLike] = {
            names.ids: [[0]],
            names.positions: [[0]],
            PLACES: [[0, 0, 1]],
            TABLES: [table],
            LAST_POSITIONS: [0],
            TOTAL_LENGTH: [1],
            TOKEN_COUNTS: [1],
            TAIL_ROWS: [[0]],
            LOGIT_ROWS: [[0]],
            WANTED_LAYERS: [0] * len(names.layers),
        }
        # Views of the elements that grow with the position, each with its value at position 0.
        self._position_cells: list[tuple[memoryview, int]] = []
        for name, value in at_position_zero.items():
            if name not in stage.inputs:
                continue
            array = stage.conform(name, value)
            binding.attach_input(name, array)
            cell = array.reshape(-1)[1 if name == PLACES else 0 :].data  # a memoryview is quicker to write
            if name == names.ids:
                self._token_cell = cell
            elif name in (names.positions, PLACES, LAST_POSITIONS, TOTAL_LENGTH):
                self._position_cells.append((cell, cell[0]))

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
