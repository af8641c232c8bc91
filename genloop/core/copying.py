"""The safe path: the cache stays on the host, and each pass is a plain run with separate past and present."""

import numpy as np

from genloop.core.feed import Chunk, Feeds
from genloop.core.padded import PaddedFeed
from genloop.runtime.device import Buffer
from genloop.runtime.stage import Binding


class CopyingFeed(PaddedFeed):
    def run(self, chunks: list[Chunk]) -> None:
        for chunk in chunks:
            self._span = range(chunk.slot.cached, chunk.slot.cached + len(chunk.tokens))
            super().run([chunk])

    def _execute(self, rows: range, feeds: Feeds, shape: tuple[int, ...], is_step: bool) -> Buffer:
        start, end, row = self._span.start, self._span.stop, slice(rows.start, rows.stop)
        binding, logits = Binding(self._stage, self._device), self._new_output(shape)
        binding.attach_output(self._manifest.names.logits, logits)
        tensors = list(zip(self._manifest.names.cache, self.cache.buffers, strict=True))
        for (past, present), buffer in tensors:
            binding.attach_input(past, buffer[row, :, :start].copy())
            binding.attach_output(present, np.empty(buffer[row, :, :end].shape, buffer.dtype))
        binding.run(feeds)
        for (_, present), buffer in tensors:
            buffer[row, :, start:end] = binding.attached[present][:, :, start:end]
        return logits
