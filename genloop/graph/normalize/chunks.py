"""A graph that was traced with one new token may lack the causal mask. Fed several, it is wrong without a word."""

import numpy as np
import onnx_ir as ir

from genloop.graph.normalize.evaluate import Arrays
from genloop.graph.normalize.mismatch import Mismatch
from genloop.graph.normalize.weightless import Hollow, Sizes, agree
from genloop.manifest import Manifest

_CHUNKS = (3, 4)


def takes_chunks(model: ir.Model, manifest: Manifest) -> bool:
    """Whether chunks give what their tokens give one at a time. Raises Mismatch if that cannot be tried."""
    hollow = Hollow(model, model.graph, manifest)
    presents = [present for _, present in manifest.names.cache + manifest.names.states]

    def feed(chunks: tuple[int, ...]) -> Arrays:
        runs: list[Arrays] = []
        for index, tokens in enumerate(chunks):
            runs.append(hollow.run(Sizes(1, tokens, sum(chunks[:index])), carried=runs[-1] if runs else None))
        joined = {name: np.concatenate([run[name].ravel() for run in runs]) for name in runs[0]}
        return joined | {name: runs[-1][name] for name in presents}

    steps = feed((1,) * sum(_CHUNKS))
    try:
        chunked = feed(_CHUNKS)
    except Mismatch:
        return False
    return all(agree(steps[name], chunked[name]) for name in steps)
