"""A `Sampler`'s settings as processors, for applying them in another order. Each edits its logits in place."""

import math

import numpy as np
from numpy.typing import NDArray

from genloop import arguments
from genloop.arguments import Checked, integer_from
from genloop.arrays import Logits, Tokens
from genloop.sampling.sampler import (
    MIN_P,
    TEMPERATURE,
    TOP_P,
    greedy,
    inverse_temperature,
    losing_ties,
    nucleus_edge,
    top_ids,
    weights_of,
)


class Temperature:
    """Divides the logits by `t`. At 0, only the likeliest token is left."""

    t = Checked(TEMPERATURE)

    @arguments.explains_options
    def __init__(self, t: float) -> None:
        self.t = t

    def __repr__(self) -> str:
        return arguments.as_call(self, self.t)

    def __call__(self, tokens: Tokens, logits: Logits) -> Logits:
        best = greedy(tokens, logits)
        if self.t == 0:
            return _keep_only(np.array([best]), logits)
        scale = inverse_temperature(self.t)
        with np.errstate(over="ignore", under="ignore"):
            if np.isfinite(logits[best]) and np.isinf(logits[best] * scale):  # it would tie with others that overflow
                logits -= logits[best]
            logits *= scale
        return logits


class TopK:
    """Keeps the `k` likeliest tokens."""

    k = Checked(integer_from(1))

    @arguments.explains_options
    def __init__(self, k: int) -> None:
        self.k = k

    def __repr__(self) -> str:
        return arguments.as_call(self, self.k)

    def __call__(self, tokens: Tokens, logits: Logits) -> Logits:
        greedy(tokens, logits)  # raises for a NaN, which would otherwise be dropped in silence
        return _keep_only(top_ids(logits, self.k), logits)


class TopP:
    """Keeps the fewest likeliest tokens whose probabilities add up to `p`."""

    p = Checked(TOP_P)

    @arguments.explains_options
    def __init__(self, p: float) -> None:
        self.p = p

    def __repr__(self) -> str:
        return arguments.as_call(self, self.p)

    def __call__(self, tokens: Tokens, logits: Logits) -> Logits:
        if self.p == 1:
            return logits
        weights = weights_of(logits, logits[greedy(tokens, logits)])
        count, least = nucleus_edge(weights, self.p)
        logits[losing_ties(weights, count, least)] = -math.inf
        weights -= least
        ceilings = np.copysign(np.float32(math.inf), weights, out=weights)  # several times faster than a mask
        return np.minimum(logits, ceilings, out=logits)


class MinP:
    """Keeps the tokens that are at least `p` times as likely as the likeliest."""

    p = Checked(MIN_P)

    @arguments.explains_options
    def __init__(self, p: float) -> None:
        self.p = p

    def __repr__(self) -> str:
        return arguments.as_call(self, self.p)

    def __call__(self, tokens: Tokens, logits: Logits) -> Logits:
        if self.p == 0:
            return logits
        least = logits[greedy(tokens, logits)] + math.log(self.p)
        return _keep_only(np.flatnonzero(logits >= least), logits)


def _keep_only(ids: NDArray[np.intp], logits: Logits) -> Logits:
    kept = logits[ids]
    logits.fill(-math.inf)
    logits[ids] = kept
    return logits
