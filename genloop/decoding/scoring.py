"""The log-probabilities of a given continuation."""

import numpy as np
from numpy.typing import NDArray

from genloop.core.context import Context
from genloop.core.logits import logits_before, next_logits
from genloop.core.state import CheckedContent, SequenceState
from genloop.executor.passes import PASS_TOKENS
from genloop.sampling.sampler import logprob


def score(context: Context, state: SequenceState, content: CheckedContent) -> NDArray[np.float32]:
    """[tokens]. The state keeps its tokens."""
    ids = content.ids
    start = state.length
    state.require_room(len(ids))
    if not len(ids):
        return np.empty(0, np.float32)
    scores = [logprob(context.device.to_host(next_logits(context, state), copy=False), ids[0])]
    # Images and extra inputs cannot be written ahead, so such content is appended to a fork.
    reader = context.fork(state) if content.images or content.token_inputs else state
    try:
        if reader is state:
            state.write_ahead(ids)
        else:
            reader.extend(content)
        for offset in range(1, len(ids), PASS_TOKENS):  # piecewise, since all the rows at once can be gigabytes
            targets = ids[offset : offset + PASS_TOKENS]
            rows = logits_before(context, reader, start + offset - 1 + len(targets), len(targets))
            scores += map(logprob, rows, targets)
    finally:
        state.slot.cached = min(state.slot.cached, start)
    return np.array(scores, np.float32)
