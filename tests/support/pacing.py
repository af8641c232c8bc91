"""Generations on a simulated clock, for judging the pacer. Time is in plain steps."""

from dataclasses import dataclass

import numpy as np

from genloop.core.pass_cost import PassCost
from genloop.decoding.speculation.pacer import FIRST_CONFIDENCE, Pacer

_ROWS = [1, 2, 3, 4, 6, 8, 12, 16, 32, 64]
# What a pass costs by its rows. The first two were measured on SmolLM2-1.7B in int4.
MACHINES = {
    "avx512": [1, 1, 1, 1, 1.1, 1.5, 2, 2.4, 5, 10],
    "avx2": [1, 1, 1.15, 1.3, 2, 2.5, 3.7, 5, 9.4, 19],
    "flat": [1 + 0.01 * (rows - 1) for rows in _ROWS],
    "linear": _ROWS,
    "jump": [1] + [2 + 0.03 * rows for rows in _ROWS[1:]],
}


def pass_cost(machine, rows):
    return np.interp(rows, _ROWS, MACHINES[machine])


@dataclass
class Simulated:
    """A drafter. `text(rng, count)` gives its true chance of being right at each position."""

    text: object
    call_cost: float = 0.0
    token_cost: float = 0.0
    confidence: object = None  # what it says, given those chances
    stops_early: bool = False
    least: float = 0.0  # it proposes no token whose chance is lower


def steady(chance):
    return lambda rng, count: np.full(count, chance)


def small_model(rng, count):
    """Sure of half of the tokens, and unsure of the rest."""
    return np.where(rng.random(count) < 0.5, rng.beta(9, 1, count), rng.beta(2, 3, count))


def repeats(rng, count):
    """Mostly poor, with runs that are copied."""
    chances = rng.beta(1, 5, count)
    for start in np.flatnonzero(rng.random(count) < 0.04):
        run = chances[start : start + rng.geometric(1 / 7)]
        run[:] = np.minimum(0.5 + 0.15 * np.arange(len(run)), 0.95)
    return chances


def speed(drafter, machine, generations=12, length=128, seed=0, cost=None):
    """Tokens for each plain step's time. The clock is noisy, stalls, and runs at another rate for each prompt."""
    rng = np.random.default_rng(seed)
    cost = cost or PassCost()
    tokens = clock = 0
    for _ in range(generations):
        chances = drafter.text(rng, length + 64)
        is_right = rng.random(len(chances)) < chances
        stated = drafter.confidence(chances) if drafter.confidence else np.full(len(chances), FIRST_CONFIDENCE)
        prompt = int(rng.integers(30, 1000))
        pacer = Pacer(cost, stops_early=drafter.stops_early)
        done = 0
        while done < length:
            step_seconds = 0.04 * (1 + (prompt + done) / 3000)
            confidence, kept, spent = [], 0, 0
            if limit := min(pacer.limit(), length - done - 1):
                while len(confidence) < limit and chances[done + len(confidence)] >= drafter.least:
                    confidence.append(float(stated[done + len(confidence)]))
                    if drafter.stops_early and not pacer.wants_more(confidence, drafter.token_cost * step_seconds):
                        break
                count = len(confidence)
                spent = drafter.call_cost + drafter.token_cost * count
                expected = pacer.chances(range(-1, count - 1), confidence)
                kept = len(pacer.best_nodes(range(count), expected))
                pacer.record_draft(count, expected[:kept], spent * step_seconds, is_confident=bool(drafter.confidence))
            steps = pass_cost(machine, 1 + kept)
            noise = rng.lognormal(0, 0.05) * (3 if rng.random() < 0.02 else 1)
            cost.add(1, 1 + kept, prompt + done, steps * step_seconds * noise)
            pacer.record_pass(1)
            clock += steps + spent
            for node, each in enumerate(confidence):
                pacer.record_guess(each, is_right=bool(is_right[done]))
                if node == kept or not is_right[done]:
                    break
                done += 1
            done += 1
        tokens += done
    return tokens / clock
