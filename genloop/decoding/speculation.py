"""Chooses how long a draft to ask for, from measured acceptance and measured cost."""

import weakref

from genloop.core.pass_cost import PassCost

MAX_DRAFT = 16
_MARGIN = 1.04  # a draft must promise this much more than a plain step
_PROBE_SHARE = 0.02  # of the time in passes, for finding out whether an idle drafter has become right
_UNTIMED_TOKEN_COST = 0.25  # of drafting and checking one more token, in plain steps
_UNTIMED_PROBE_EVERY = 8  # passes


_COSTS: weakref.WeakKeyDictionary[object, PassCost] = weakref.WeakKeyDictionary()


class Pacer:
    """For one generation. What passes cost is remembered for the `model`, from one generation to the next.

    Unless `timed`, it goes by acceptance alone. That is for operators whose rounding follows the size of a pass, where
    a clock would otherwise have a say in the tokens.
    """

    _DECAY = 0.92
    _FIRST_DRAFT = 2

    def __init__(self, model: object, fixed: int | None = None, *, timed: bool = True) -> None:
        self._timed = timed
        self._passes = 0
        self._cost, self._fixed = _COSTS.setdefault(model, PassCost()), fixed
        self._right, self._judged = 1.2, 2.0  # a hopeful start
        self._token_seconds: float | None = None  # of the drafter
        self._proposals = 0
        self._credit = 0.0  # seconds that probes may take

    def length(self) -> int:
        """The length with the most expected tokens a second, which may be 0."""
        if self._fixed is not None:
            return self._fixed
        if not self._timed:
            return self._best_length(plain=1, base=1, each=_UNTIMED_TOKEN_COST)
        line = self._cost.line()
        if line is None:
            return self._FIRST_DRAFT
        if self._cost.needs_plain_step:
            return 0
        base, slope = line
        return self._best_length(self._cost.plain or base, base, slope + (self._token_seconds or 0))

    def _best_length(self, plain: float, base: float, each: float) -> int:
        """A plain step costs `plain`, and a pass with a draft `base + each * length`."""
        acceptance = self._right / self._judged
        best, best_rate, expected = 0, _MARGIN / plain, 1.0
        for length in range(1, MAX_DRAFT + 1):
            expected += acceptance**length
            if (rate := expected / (base + each * length)) > best_rate:
                best, best_rate = length, rate
        return best

    def may_probe(self) -> bool:
        if self._fixed is not None:
            return False
        if not self._timed:
            return self._passes % _UNTIMED_PROBE_EVERY == 0
        return self._credit >= (self._token_seconds or 0)

    def passed(self, drafted: int, seconds: float) -> None:
        self._passes += 1
        self._cost.add(drafted, seconds)
        self._credit += _PROBE_SHARE * seconds

    def drafted(self, count: int, seconds: float, *, probe: bool) -> None:
        self._proposals += 1
        if probe:
            self._credit -= seconds
        if self._proposals > 1:  # the first includes reading the prompt
            each, known = seconds / max(count, 1), self._token_seconds
            # A probe includes catching up with the history, so it can only show that drafting is cheaper than thought.
            if known is None or not probe or each < known:
                self._token_seconds = each if known is None else 0.75 * known + 0.25 * min(each, 3 * known)

    def judged(self, right: bool) -> None:
        self._right = self._DECAY * self._right + right
        self._judged = self._DECAY * self._judged + 1
