"""What a drafter is, and the pacer that chooses how long a draft to ask it for. `Run` checks the drafts."""

from typing import Any, Protocol

from genloop.arrays import Tokens
from genloop.core.pass_cost import PassCost

MAX_DRAFT = 16
_MARGIN = 1.04  # a draft must promise this many times the speed of a plain step
_FIRST_DRAFT = 2  # tokens, before any pass has been timed
_ACCEPTANCE_DECAY = 0.92
_PROBE_SHARE = 0.02  # of the time in passes
_UNTIMED_TOKEN_COST = 0.25  # of drafting and checking one more token, in plain steps
_UNTIMED_PROBE_EVERY = 8  # passes


class Drafter(Protocol):
    """Any object with `propose` can draft. The built-in ones are in genloop/drafters.py.

    Two more methods are optional. With `__copy__`, each prompt of `model.generate` gets a copy; without it they all
    share the one object. `start_run(context, state)` is called before a generation, and may refuse it.
    """

    def propose(self, tokens: Tokens, limit: int) -> Any:
        """Up to `limit` ids that may follow `tokens`."""


class Pacer:
    """Chooses the draft's length for one generation, from its acceptance so far and the model's measured `cost`.

    At length 0 it allows a probe now and then: the drafter guesses one token, which is only compared with the model's
    choice and costs no pass. That shows when the drafter has become right again.

    Unless `timed`, it goes by acceptance alone. That is for operators whose rounding follows the size of a pass, where
    a clock would otherwise have a say in the tokens.
    """

    def __init__(self, cost: PassCost, fixed_length: int | None = None, *, timed: bool = True) -> None:
        self._cost = cost
        self._fixed_length = fixed_length
        self._timed = timed
        self._passes = 0
        self._proposals = 0
        # Decaying counts of drafted tokens. They start as if 60% had been right.
        self._right = 1.2
        self._judged = 2.0
        self._token_seconds: float | None = None  # the drafter's time for one token
        self._probe_seconds = 0.0  # how much time probes may still take

    def length(self) -> int:
        """The length with the most expected tokens a second, which may be 0."""
        if self._fixed_length is not None:
            return self._fixed_length
        if not self._timed:
            return self._best_length(plain=1, base=1, each=_UNTIMED_TOKEN_COST)
        line = self._cost.line()
        if line is None:
            return _FIRST_DRAFT
        if self._cost.needs_plain_step:
            return 0
        base, slope = line
        return self._best_length(self._cost.plain or base, base, slope + (self._token_seconds or 0))

    def may_probe(self) -> bool:
        if self._fixed_length is not None:
            return False
        if not self._timed:
            return self._passes % _UNTIMED_PROBE_EVERY == 0
        return self._probe_seconds >= (self._token_seconds or 0)

    def record_pass(self, drafted: int, seconds: float) -> None:
        self._passes += 1
        self._cost.add(drafted, seconds)
        self._probe_seconds += _PROBE_SHARE * seconds

    def record_proposal(self, count: int, seconds: float, *, probe: bool) -> None:
        self._proposals += 1
        if probe:
            self._probe_seconds -= seconds
        if self._proposals == 1:  # the first includes reading the prompt
            return
        measured = seconds / max(count, 1)
        estimate = self._token_seconds
        if estimate is None:
            self._token_seconds = measured
        elif not probe or measured < estimate:  # a probe includes catching up, so it can only lower the estimate
            self._token_seconds = 0.75 * estimate + 0.25 * min(measured, 3 * estimate)

    def record_verdict(self, is_right: bool) -> None:
        self._right = _ACCEPTANCE_DECAY * self._right + is_right
        self._judged = _ACCEPTANCE_DECAY * self._judged + 1

    def _best_length(self, plain: float, base: float, each: float) -> int:
        """A plain step costs `plain`, and a pass with a draft `base + each * length`."""
        acceptance = self._right / self._judged
        best_length = 0
        best_rate = _MARGIN / plain
        expected_tokens = 1.0
        for length in range(1, MAX_DRAFT + 1):
            expected_tokens += acceptance**length
            rate = expected_tokens / (base + each * length)
            if rate > best_rate:
                best_length = length
                best_rate = rate
        return best_length
