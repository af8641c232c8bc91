"""The runner for the native attention: all tokens side by side, each with its cache row and position. No padding."""

import numpy as np

from genloop.executor.decoder_io import HostInputs
from genloop.executor.passes import Pass
from genloop.executor.runner import Runner
from genloop.manifest import PLACES


class PackedRunner(Runner):
    allows_prebound_steps = True

    def run(self, pass_: Pass) -> None:
        names = self._manifest.names
        places: list[tuple[int, int]] = []
        offsets = []
        for chunk in pass_.chunks:
            offsets.append(len(places))
            row = chunk.slot.row
            places += [(row, position) for position in range(chunk.start, chunk.end)]
        inputs: HostInputs = {
            names.ids: np.concatenate([chunk.tokens for chunk in pass_.chunks])[None],  # [1, tokens]
            PLACES: np.array(places, np.int64),  # [tokens, 2]
        }
        if names.positions in self._stage.inputs:
            inputs[names.positions] = inputs[PLACES][None, :, 1]  # [1, tokens]
        self._run_graph(pass_, range(self.cache.rows), inputs, offsets)
