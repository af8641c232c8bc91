"""The runner for a device with static shapes, which compiles the graph anew for each shape and each total length.

Its cache has one row of a fixed capacity, and the total length is always that capacity. A pass is either one token or
a sequence's first pass. The latter is padded on the right to one of a few widths, so that the shapes recur.
"""

from genloop.executor.padded import PaddedRunner
from genloop.executor.passes import FIRST_PASS_TOKENS, Pass

_WIDTHS = (64, 256, 512, 1024, FIRST_PASS_TOKENS)
_WIDEST_REPLAY = 256  # a captured graph keeps its scratch memory, which grows with the width


class StaticRunner(PaddedRunner):
    allows_prebound_steps = False

    def _rectangle(self, pass_: Pass) -> tuple[int, int]:
        [chunk] = pass_.chunks
        assert chunk.count == 1 or chunk.start == 0, "the attention would write these tokens at position 0"
        capacity = self.cache.capacity
        # Padding would enter a recurrent state, and extra inputs have no values for it.
        if chunk.count == 1 or self._recurrent or self.io.inputs:
            return chunk.count, capacity
        width = next((width for width in _WIDTHS if width >= chunk.count), chunk.count)
        return min(width, capacity, pass_.max_positions, self._stage.pass_tokens or width), capacity

    def _shapes_recur(self, ids_shape: tuple[int, ...], logit_rows: int) -> bool:
        width = ids_shape[1]
        return logit_rows == 1 and (width == 1 or (width <= _WIDEST_REPLAY and not self.embedder))
