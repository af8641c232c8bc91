"""Feeds onnxruntime's GroupQueryAttention: a rectangle of tokens, padded on the right, over neighbouring cache rows."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from genloop.core.feed import PASS_TOKENS, Chunk, Feed
from genloop.loading.manifest import TOKEN_COUNTS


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
            and width + max(chunk.slot.cached for chunk in chunks) <= self._manifest.context_length
        )

    def _run_rectangle(self, chunks: list[Chunk]) -> None:
        names, inputs, slots = self._manifest.names, self._stage.inputs, [chunk.slot for chunk in chunks]
        counts = [len(chunk.tokens) for chunk in chunks]
        width = max(counts)
        total = max(slot.cached for slot in slots) + width  # padding is written to the cache too
        self.cache.reserve(slots, total)
        rows = self.cache.gather(slots)

        ids, mask = np.zeros((len(rows), width), np.int64), np.zeros((len(rows), total), np.int64)
        starts, lengths = np.empty(len(rows), np.int64), np.empty(len(rows), np.int32)
        wanted = []
        for chunk, count in zip(chunks, counts, strict=True):
            index, start = chunk.slot.row - rows.start, chunk.slot.cached
            ids[index, :count], mask[index, : start + count] = chunk.tokens, 1
            starts[index], lengths[index] = start, count
            wanted += [(index, column) for column in range(count - len(chunk.logits), count)]
        feeds: dict[str, NDArray[Any]] = {names.ids: ids, names.mask: mask}
        if names.positions in inputs:
            feeds[names.positions] = starts[:, None] + np.arange(width)
        if TOKEN_COUNTS in inputs:
            feeds[TOKEN_COUNTS] = lengths
        self._pass(chunks, rows, feeds, wanted)
