"""Feeds onnxruntime's GroupQueryAttention: a rectangle of tokens, padded on the right, over neighbouring cache rows."""

import numpy as np

from genloop.executor.bindings import Feeds
from genloop.executor.passes import PASS_TOKENS, Chunk
from genloop.executor.runner import Feed
from genloop.manifest import LAST_POSITIONS, TOKEN_COUNTS, TOTAL_LENGTH


class PaddedFeed(Feed):
    def run(self, chunks: list[Chunk]) -> None:
        if len(chunks) == 1 or self._fit_one_rectangle(chunks):
            groups = [chunks]
        else:
            groups = [[chunk for chunk in chunks if len(chunk.tokens) == 1]]
            groups += [[chunk] for chunk in chunks if len(chunk.tokens) > 1]
        for group in filter(None, groups):
            self._run_rectangle(group)

    def _fit_one_rectangle(self, chunks: list[Chunk]) -> bool:
        width = max(len(chunk.tokens) for chunk in chunks)
        return width == 1 or (
            TOKEN_COUNTS in self._stage.inputs
            and width * len(chunks) <= 2 * PASS_TOKENS
            and width + max(chunk.slot.cached for chunk in chunks) <= self._most(chunks[0].slot.long)
        )

    def _run_rectangle(self, chunks: list[Chunk]) -> None:
        names, inputs, slots = self._manifest.names, self._stage_for(chunks).inputs, [chunk.slot for chunk in chunks]
        counts = [len(chunk.tokens) for chunk in chunks]
        width = max(counts)
        total = max(slot.cached for slot in slots) + width  # padding is written to the cache too
        self.cache.reserve(slots, total)
        rows = self.cache.gather(slots)

        ids = np.zeros((len(rows), width), np.int64)
        starts, ends = np.empty(len(rows), np.int64), np.empty(len(rows), np.int64)
        firsts = []
        for chunk, count in zip(chunks, counts, strict=True):
            index = chunk.slot.row - rows.start
            ids[index, :count], starts[index], ends[index] = chunk.tokens, chunk.slot.cached, chunk.slot.cached + count
            firsts.append(index * width)
        feeds: Feeds = {names.ids: ids}
        if names.mask in inputs:
            feeds[names.mask] = np.arange(total) < ends[:, None]
        else:
            feeds[LAST_POSITIONS], feeds[TOTAL_LENGTH] = ends - 1, np.array([total])
        if names.positions in inputs:
            feeds[names.positions] = starts[:, None] + np.arange(width)
        if TOKEN_COUNTS in inputs:
            feeds[TOKEN_COUNTS] = ends - starts
        self._pass(chunks, rows, feeds, firsts)
