"""Decides whether to ask a drafter, for how many nodes, and which of them are worth a row in the pass.

Time is counted in plain steps. A node pays if its chance of being kept is above what the generation would make, at its
recent speed or at this draft's if that is higher, of the time that the node takes.
"""

import itertools
from collections.abc import Sequence

from genloop.core.pass_cost import PassCost

LONGEST = 32  # nodes in a draft whose size the pacer chooses
FIRST_CONFIDENCE = 0.6  # in a drafter that states none

_SUREST = 0.98
_FIRST_PROMISED = 2.0  # tokens. A drafter starts as if it had delivered these
_MEMORY = 0.92  # how much of a running count is left after the next event
_LUCK = 2.0  # standard deviations by which a drafter may miss its stated confidence before that is corrected
_NODE_MARGIN = 0.015  # tokens that a node must promise beyond its cost
_PROBE_SHARE = 0.01  # of the time, for asking a drafter that does not pay
_SPARE_SHARE = 0.05  # of a step, for drafting nodes that may be cut
_FURTHER_TOKENS = 1.25  # what one more drafted token is worth, as it opens the way to others

# What stands in for the clock.
_ASSUMED_COSTS = [1 + 0.2 * length for length in range(LONGEST + 1)]
_ASSUMED_TOKEN_COST = 0.08


class Pacer:
    """Serves one generation. Without a measured `cost` no clock has a say, and it goes by assumed costs.

    A drafter that does not pay is still asked now and then. Its first guess is compared with the model's choice even
    if the draft is cut to nothing, which shows for free when it has become right again.
    """

    def __init__(self, cost: PassCost | None, *, stops_early: bool = False) -> None:
        self._cost = cost
        self._stops_early = stops_early  # whether the drafter asks `wants_more`
        self._sequences = 1  # in the last pass
        self._step_seconds = 0.0  # 0 until that is known, and without a clock
        self._costs = _ASSUMED_COSTS  # of a pass, by the nodes in its draft

        # Running counts of the places at which a guess was compared with the model's token.
        self._judged = 2.0
        self._right = self._judged * FIRST_CONFIDENCE
        # The same, but fading with the confidence that is put to the test, since unsure guesses tell little.
        self._promised = _FIRST_PROMISED
        self._delivered = _FIRST_PROMISED
        self._variance = 0.0  # of what is delivered, if the confidence is true

        self._is_confident = False  # whether the last draft could be cut by its own confidence
        self._token_cost: float | None = None  # of drafting one node
        self._drafts = 0
        self._next_plain = 1  # the number of drafts after which it may go without one, to measure a plain step
        self._has_rested = False  # whether the last pass went without asking
        self._gain = 0.0  # the steps that a recent draft was expected to save, less the drafting
        self._allowance = 0.0  # the steps that may still be lost on a drafter that does not pay
        self._speed = 1.0  # recent tokens for each step's time

    # Before drafting.

    def limit(self) -> int:
        """How many nodes to ask for. With 0 the drafter is left alone."""
        cost = self._cost
        if self._gain < 0 and self._allowance < 0:
            self._has_rested = True
            return 0
        if cost is not None and cost.is_measured:
            if cost.needs_plain_step and self._drafts >= self._next_plain:
                self._next_plain = 2 * self._drafts  # ever more rarely, since not every pass can be measured
                return 0
            self._step_seconds, self._costs = cost.table(self._sequences, LONGEST)
        if self._stops_early:
            return LONGEST
        token_cost = self._token_cost or 0.0
        spare = int(_SPARE_SHARE / max(token_cost, _SPARE_SHARE / LONGEST)) if self._is_confident else 0
        return LONGEST if spare >= LONGEST else min(max(self._best_length(token_cost) + spare, 1), LONGEST)

    def _best_length(self, token_cost: float) -> int:
        """Of a chain whose tokens are as good as the recent ones."""
        acceptance = self._right / self._judged
        price = self._speed * token_cost + _NODE_MARGIN
        chances: list[float] = []
        chance = acceptance
        while chance > price and len(chances) < LONGEST:
            chances.append(chance - price)
            chance *= acceptance
        return self._best_count(chances, self._speed)

    def wants_more(self, confidence: Sequence[float], step_seconds: float) -> bool:
        """Whether a chain with this confidence should get another token, which takes `step_seconds` to draft."""
        length = len(confidence)
        if length >= LONGEST:
            return False
        trust = self._trust()
        chance = _FURTHER_TOKENS * self._right / self._judged
        for each in confidence:
            chance *= min(trust * each, _SUREST)
        drafting = step_seconds / self._step_seconds if self._step_seconds else _ASSUMED_TOKEN_COST
        return chance > self._speed * (drafting + self._row_cost(length)) + _NODE_MARGIN

    def _row_cost(self, length: int) -> float:
        """Of one more node after `length`. A step in the table is shared with the node after it."""
        costs = self._costs
        return min(costs[length + 1] - costs[length], (costs[min(length + 2, LONGEST)] - costs[length]) / 2)

    # Cutting.

    def chances(self, parents: Sequence[int], confidence: Sequence[float]) -> list[float]:
        """Each node's chance of being kept. The confidence is corrected by how the drafter's promises have held."""
        trust = self._trust()
        chances: list[float] = []
        for parent, each in zip(parents, confidence, strict=True):
            chances.append(min(trust * each, _SUREST) * (chances[parent] if parent >= 0 else 1))
        return chances

    def _trust(self) -> float:
        """A factor for the confidence. It compounds along a long draft, so luck must not move a true confidence.

        A drafter that stops early is corrected at once, since each token of a false promise costs time to draft.
        """
        is_luck = (self._delivered - self._promised) ** 2 < _LUCK**2 * self._variance
        if is_luck and self._is_confident and not self._stops_early:
            return 1.0
        return self._delivered / self._promised

    def best_nodes(self, nodes: Sequence[int], chances: Sequence[float]) -> list[int]:
        """Those of the nodes that pay, in order. No node is likelier than its parent, so they form a tree."""
        ranked = sorted(nodes, key=chances.__getitem__, reverse=True)
        worths = [chances[node] - _NODE_MARGIN for node in ranked]
        return sorted(ranked[: self._best_count(worths, max(self._speed, self._speed_within(worths)))])

    def _speed_within(self, worths: Sequence[float]) -> float:
        """The best that this draft promises. In a sure stretch, a node that is cut comes at that speed in the next."""
        drafting = (self._token_cost or 0.0) * len(worths)
        totals = itertools.accumulate(worths, initial=1.0)
        return max(tokens / (cost + drafting) for tokens, cost in zip(totals, self._costs, strict=False))

    def paying_start(self, nodes: Sequence[int], chances: Sequence[float]) -> list[int]:
        """A chain up to its first node that does not pay. Later nodes have no say, which rejection sampling needs."""
        for node in nodes:
            if chances[node] < self._speed * self._row_cost(node) + _NODE_MARGIN:
                return list(nodes[:node])
        return list(nodes)

    def _best_count(self, worths: Sequence[float], speed: float) -> int:
        best_count = 0
        best_profit = 0.0
        tokens = 0.0
        for count, worth in enumerate(worths, 1):
            tokens += worth
            profit = tokens - speed * (self._costs[count] - 1)
            if profit > best_profit:
                best_count = count
                best_profit = profit
        return best_count

    # Learning.

    def record_draft(self, proposed: int, chances: Sequence[float], seconds: float, *, is_confident: bool) -> None:
        """`chances` are those of the nodes that the pass will check, and `seconds` what the drafter took."""
        count = max(proposed, 1)
        self._drafts += 1
        if proposed:
            self._is_confident = is_confident
        if self._cost is None:
            spent = 0.0 if self._is_confident and not self._stops_early else _ASSUMED_TOKEN_COST * proposed
        elif self._drafts > 1 and self._step_seconds:
            spent = seconds / self._step_seconds
        else:  # the first draft includes reading the prompt
            return
        usual = spent / count if self._token_cost is None else self._token_cost
        # After a rest the time includes catching up, so it can only lower the estimate. Nor may a stall count fully.
        token_cost = min(spent / count, (1 if self._has_rested else 3) * usual) if usual else spent / count
        self._token_cost = usual + 0.25 * (token_cost - usual)

        tokens = 1 + sum(chances)
        pass_cost = self._costs[len(chances)]
        gain = tokens - pass_cost - token_cost * count
        if self._gain < 0:
            self._allowance -= spent + pass_cost - 1 if gain < 0 else 0
            self._gain = gain
        else:
            self._gain += max(1 - _MEMORY, 2 / (self._drafts + 1)) * (gain - self._gain)
        self._speed = max(self._speed + 0.03 * (tokens - self._speed * (pass_cost + token_cost * count)), 1)
        self._has_rested = False

    def record_pass(self, sequences: int) -> None:
        self._sequences = sequences
        self._allowance = min(self._allowance + _PROBE_SHARE, 4 * _PROBE_SHARE)

    def record_guess(self, confidence: float, *, is_right: bool) -> None:
        """`confidence` is the sum over the guesses at one place."""
        self._judged = _MEMORY * self._judged + 1
        self._right = _MEMORY * self._right + is_right
        promise = max(min(confidence, 1), 0.01)
        memory = 1 - (1 - _MEMORY) * promise
        self._promised = memory * self._promised + promise
        self._delivered = memory * self._delivered + is_right
        self._variance = memory**2 * self._variance + promise * (1 - promise)
