"""Feeds the native attention: all the tokens side by side, each with its cache row and position. Nothing is padded."""

import numpy as np

from genloop.executor.bindings import Feeds
from genloop.executor.passes import Chunk
from genloop.executor.runner import Feed
from genloop.manifest import PLACES


class PackedFeed(Feed):
    def run(self, chunks: list[Chunk]) -> None:
        names, inputs = self._manifest.names, self._stage.inputs
        places: list[tuple[int, int]] = []
        starts = []
        for chunk in chunks:
            starts.append(len(places))
            row, start = chunk.slot.row, chunk.slot.cached
            places += [(row, position) for position in range(start, start + len(chunk.tokens))]
        ids = chunks[0].tokens if len(chunks) == 1 else np.concatenate([chunk.tokens for chunk in chunks])
        feeds: Feeds = {names.ids: ids[None], PLACES: np.array(places, np.int64)}
        if names.positions in inputs:
            feeds[names.positions] = feeds[PLACES][None, :, 1]
        self._pass(chunks, range(self.cache.rows), feeds, starts)
