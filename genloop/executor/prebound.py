"""A decode step with nothing left to bind."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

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


class PreboundStep:
    """The commonest pass, one token of one sequence on the CPU, with all its inputs and its output already bound.

    A step only overwrites a few integers. That matters because a pass streams the weights through the processor's
    caches, so the Python after it runs cold, at a tenth of its speed.
    """

    def __init__(self, decoder: Decoder, binding: Binding, positions: range, table: Sequence[int] = ()) -> None:
        """`binding` has the cache attached. The step may write at these positions. `table` is for a cache of blocks."""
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
