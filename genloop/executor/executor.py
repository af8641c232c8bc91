"""The commonest pass, one token of one sequence on the CPU, with nothing left to build or bind.

A pass streams the weights through the processor's caches, so the Python after it runs cold, at a tenth of its speed.
"""

import numpy as np
from numpy.typing import ArrayLike

from genloop.manifest import LAST_POSITIONS, LOGIT_ROWS, PLACES, TOKEN_COUNTS, TOTAL_LENGTH, Manifest
from genloop.runtime.stage import Binding, Stage


class Stepper:
    """`binding` has the cache attached. The CPU reads bound inputs in place, so a step only writes a few words."""

    def __init__(self, stage: Stage, binding: Binding, manifest: Manifest, row: int, limit: float) -> None:
        names = manifest.names
        at_position_zero: dict[str, ArrayLike] = {
            names.ids: [[0]],
            names.positions: [[0]],
            PLACES: [[row, 0]],
            LAST_POSITIONS: [0],
            TOTAL_LENGTH: [1],
            TOKEN_COUNTS: [1],
            LOGIT_ROWS: [[0]],
        }
        arrays = {name: stage.conform(name, value) for name, value in at_position_zero.items() if name in stage.inputs}
        for name, array in arrays.items():
            binding.attach_input(name, array)
        last_words = {name: array.reshape(-1)[-1:].data for name, array in arrays.items()}
        moving = last_words.keys() & {names.positions, PLACES, LAST_POSITIONS, TOTAL_LENGTH}
        self._moving = [(last_words[name], last_words[name][0]) for name in moving]
        self._token, self._binding, self.row = last_words[names.ids], binding, row

        self._limit = limit
        output = np.empty((1, 1, manifest.vocab_size), np.float32)
        binding.attach_output(names.logits, output)
        self._logits = output[0, 0]
        self.logits = output[0, 0]  # the bound buffer, which the next step overwrites
        self.logits.flags.writeable = False

    def run(self, token: int, position: int) -> bool:
        """Returns whether the largest logit is within the limit, as NaN never is."""
        self._token[0] = token
        for word, offset in self._moving:
            word[0] = position + offset
        self._binding.run_attached()
        # argmax stops at a NaN, and starts faster than max. It would copy a read-only array.
        return bool(abs(self._logits.item(self._logits.argmax())) <= self._limit)
