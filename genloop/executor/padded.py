"""The runner for onnxruntime's GroupQueryAttention: a rectangle of tokens over neighbouring cache rows.

Rows are padded on the right. Padding on the left gives wrong results without an error. If only some layers are
stock, the native ones get each row as a table of one block. Such a graph takes no token counts, so nothing is padded.
"""

import dataclasses

import numpy as np

from genloop.executor.decoder_io import HostInputs
from genloop.executor.passes import PASS_TOKENS, Pass
from genloop.executor.runner import Runner, StepBinding
from genloop.kv.cache import Slot
from genloop.kv.rows import RowCache
from genloop.manifest import LAST_POSITIONS, PLACES, TABLES, TOKEN_COUNTS, TOTAL_LENGTH


class PaddedRunner(Runner):
    allows_prebound_steps = True
    cache: RowCache

    def run(self, pass_: Pass) -> None:
        if self._fits_one_rectangle(pass_):
            self._run_rectangle(pass_)
            return
        single_tokens = [chunk for chunk in pass_.chunks if chunk.count == 1]
        longer = [[chunk] for chunk in pass_.chunks if chunk.count > 1]
        for chunks in (single_tokens, *longer):
            if chunks:
                self._run_rectangle(dataclasses.replace(pass_, chunks=chunks))

    def bind_steps(self, slot: Slot, position: int) -> StepBinding:
        return self.bindings.new(range(slot.row, slot.row + 1)), range(self.cache.capacity), [0]

    def _fits_one_rectangle(self, pass_: Pass) -> bool:
        chunks = pass_.chunks
        width = max(chunk.count for chunk in chunks)
        if len(chunks) == 1 or width == 1:
            return True
        takes_ragged_rows = TOKEN_COUNTS in self._stage.inputs
        is_small = width * len(chunks) <= 2 * PASS_TOKENS
        padded_end = max(chunk.start for chunk in chunks) + width
        return takes_ragged_rows and is_small and padded_end <= pass_.max_positions

    def _rectangle(self, pass_: Pass) -> tuple[int, int]:
        """The width of the ids, and the total length that attention is told. Padding is written to the cache too."""
        width = max(chunk.count for chunk in pass_.chunks)
        return width, max(chunk.start for chunk in pass_.chunks) + width

    def _run_rectangle(self, pass_: Pass) -> None:
        names = self._manifest.names
        chunks = pass_.chunks
        slots = [chunk.slot for chunk in chunks]
        width, total_length = self._rectangle(pass_)
        self.cache.reserve(slots, total_length)
        cache_rows = self.cache.gather(slots)

        ids = np.zeros((len(cache_rows), width), np.int64)  # [batch, tokens]
        starts = np.empty(len(cache_rows), np.int64)  # [batch]
        ends = np.empty(len(cache_rows), np.int64)  # [batch]
        offsets = []
        for chunk in chunks:
            row = chunk.slot.row - cache_rows.start
            ids[row, : chunk.count] = chunk.tokens
            starts[row] = chunk.start
            ends[row] = chunk.end
            offsets.append(row * width)

        declared = self._stage_for(chunks).inputs
        inputs: HostInputs = {names.ids: ids}
        if names.mask in declared:
            inputs[names.mask] = np.arange(total_length) < ends[:, None]  # [batch, total_length]
        else:
            inputs[LAST_POSITIONS] = ends - 1
            inputs[TOTAL_LENGTH] = np.array([total_length])
        if names.positions in declared:
            inputs[names.positions] = starts[:, None] + np.arange(width)  # [batch, tokens]
        if TOKEN_COUNTS in declared:
            inputs[TOKEN_COUNTS] = ends - starts
        if PLACES in declared:
            places = [(row, start + index, 1) for row, start in enumerate(starts) for index in range(width)]
            inputs[PLACES] = np.array(places, np.int64)  # [batch * tokens, 3]
            inputs[TABLES] = np.arange(len(cache_rows))[:, None]
        self._run_graph(pass_, cache_rows, inputs, offsets)
