"""Mirostat, version 2 (Basu et al., 2021)."""

import math
from collections.abc import Iterable

import numpy as np

from genloop import arguments
from genloop.arguments import Checked, number_that_is
from genloop.arrays import Logits, Tokens
from genloop.sampling.sampler import Processor, checked_processors, draw, greedy, process, weights_of
from genloop.sampling.stateful import StatefulSampler


class Mirostat(StatefulSampler):
    """Steers the mean surprise of its tokens to `tau` bits, at the rate `eta`.

    Its state is mu, the most surprise that a token may have.
    """

    tau = Checked(number_that_is("a positive number", lambda value: 0 < value < math.inf))
    eta = Checked(number_that_is("0 or a positive number", lambda value: 0 <= value < math.inf))
    processors = Checked(lambda name, value: checked_processors(value))

    @arguments.explains_options
    def __init__(
        self, tau: float = 5.0, eta: float = 0.1, seed: int | None = None, processors: Iterable[Processor] = ()
    ) -> None:
        super().__init__(seed)
        self.tau = tau
        self.eta = eta
        self.processors = processors

    def __repr__(self) -> str:
        return arguments.as_call(self, tau=self.tau, eta=self.eta, seed=self.seed, processors=self.processors)

    def start(self, tokens: Tokens) -> float:
        return 2 * self.tau

    def choose(self, tokens: Tokens, logits: Logits, state: float) -> tuple[int, float]:
        logits = process(self.processors, tokens, logits)
        best = greedy(tokens, logits)
        weights = weights_of(logits, logits[best])  # [vocab]
        ids = np.flatnonzero(weights >= float(weights.sum()) * 2 ** -max(state, 0))
        if not ids.size:
            ids = np.array([best])
        kept = weights[ids]
        index = draw(kept, self.rng.random())
        surprise = math.log2(float(kept.sum()) / float(kept[index]))  # among the tokens that were kept
        return int(ids[index]), state - self.eta * (surprise - self.tau)
