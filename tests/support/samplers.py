"""Stateful samplers whose states can be worked out from the tokens."""

import numpy as np

import genloop


class Counting(genloop.StatefulSampler):
    """Its state is the (position, token) of each of its choices. Their count decides among the best three tokens."""

    def __init__(self, seed=0):
        super().__init__(seed)
        self.seen = []  # the state that each call got

    def start(self, tokens):
        return ()

    def choose(self, tokens, logits, state):
        self.seen.append(state)
        allowed = np.flatnonzero(logits > -np.inf)
        ranked = allowed[np.argsort(-logits[allowed], kind="stable")[:3]]
        token = int(ranked[(len(state) + self.rng.integers(2)) % len(ranked)])
        return token, (*state, (len(tokens), token))


def state_at_end(sequence, sampler):
    """The state that `sampler` would get next. The sequence stays as it is."""
    probe = sampler.spawn(0)
    seen = []
    vars(probe)["choose"] = lambda tokens, logits, state: (0, seen.append(state))
    with sequence.fork() as twin:
        twin.sample(probe)
    return seen[0]
