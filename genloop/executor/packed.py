"""The runner for the native attention: all tokens side by side, each with its block table and position. No padding."""

import numpy as np

from genloop.executor.decoder_io import HostInputs
from genloop.executor.passes import Chunk, Pass
from genloop.executor.runner import Runner, StepBinding
from genloop.kv.blocks import BLOCK, BlockCache
from genloop.kv.cache import Slot
from genloop.manifest import PLACES, TABLES

_WHOLE_CACHE = range(0)  # it has no rows to choose from


class PackedRunner(Runner):
    allows_prebound_steps = True
    cache: BlockCache

    def run(self, pass_: Pass) -> None:
        names = self._manifest.names
        chunks = pass_.chunks
        # Backwards, so that a tree's branches copy the last block, and the sequence itself keeps it.
        tables = [self._writable_blocks(chunk) for chunk in reversed(chunks)][::-1]
        width = max(map(len, tables))
        places: list[tuple[int, int, int]] = []
        offsets = []
        for row in range(len(chunks)):
            offsets.append(len(places))
            places += _places(chunks, row)
        inputs: HostInputs = {
            names.ids: np.concatenate([chunk.tokens for chunk in chunks])[None],  # [1, tokens]
            PLACES: np.array(places, np.int64),  # [tokens, 3]
            TABLES: np.array([table + table[-1:] * (width - len(table)) for table in tables], np.int64),
        }
        if names.positions in self._stage.inputs:
            inputs[names.positions] = inputs[PLACES][None, :, 1]  # [1, tokens]
        self._run_graph(pass_, _WHOLE_CACHE, inputs, offsets)

    def _writable_blocks(self, chunk: Chunk) -> list[int]:
        return self.cache.writable_blocks(chunk.slot, chunk.slot.cached if chunk.is_branch else chunk.start, chunk.end)

    def bind_steps(self, slot: Slot, position: int) -> StepBinding:
        table = self.cache.writable_blocks(slot, position, position + 1)
        first = position // BLOCK * BLOCK
        return self.bindings.new(_WHOLE_CACHE), range(first, first + BLOCK), table


def _places(chunks: list[Chunk], row: int) -> list[tuple[int, int, int]]:
    """For each token of that chunk: its row, its position, and how many rows from there on get its key and value."""
    chunk = chunks[row]
    rows = [1] * chunk.count
    shared = chunk.end  # the positions below this are on each branch so far
    for branch in chunks[row + 1 :]:
        shared = min(shared, branch.start)
        if not branch.is_branch or shared <= chunk.start:
            break
        for index in range(shared - chunk.start):
            rows[index] += 1
    return [(row, chunk.start + index, count) for index, count in enumerate(rows)]
