"""Chooses how long a draft to ask for, from measured acceptance and measured cost."""

import weakref

MAX_DRAFT = 16
_MARGIN = 1.04  # a draft must promise this much more than a plain step
_PROBE_SHARE = 0.02  # of the time in passes, for finding out whether an idle drafter has become right


class PassCost:
    """seconds = base + slope * drafted tokens, by least squares over a model's recent passes."""

    _DECAY = 0.98
    _USUAL_SLOPE = 0.12  # as a share of the base; it holds until passes of different widths have been seen
    _PRIOR_WEIGHT = 1.0  # as much as one pass that is one token wider

    def __init__(self) -> None:
        self._sums = [0.0] * 5  # weighted: 1, k, k * k, t, k * t

    def add(self, drafted: int, seconds: float) -> None:
        if line := self.line():  # one stall must not look like a trend
            seconds = min(seconds, 2 * (line[0] + line[1] * drafted))
        terms = (1, drafted, drafted * drafted, seconds, drafted * seconds)
        self._sums = [self._DECAY * total + term for total, term in zip(self._sums, terms, strict=True)]

    @property
    def needs_contrast(self) -> bool:
        """Whether recent passes were all about as wide, so that a plain one would show what width costs."""
        count, k, kk = self._sums[:3]
        return count > 2 and k > count / 2 and kk - k * k / count < 4

    def line(self) -> tuple[float, float] | None:
        if not self._sums[0]:
            return None
        k, kk, t, kt = (total / self._sums[0] for total in self._sums[1:])
        prior = self._USUAL_SLOPE * t / (1 + self._USUAL_SLOPE * k)
        weight = self._PRIOR_WEIGHT / self._sums[0]
        slope = (kt - k * t + weight * prior) / (kk - k * k + weight)
        slope = min(max(slope, 0.01 * t), t / (k + 1))
        return t - slope * k, slope


_COSTS: weakref.WeakKeyDictionary[object, PassCost] = weakref.WeakKeyDictionary()


class Pacer:
    """For one generation. What passes cost is remembered for the `model`, from one generation to the next."""

    _DECAY = 0.92
    _FIRST_DRAFT = 2

    def __init__(self, model: object, fixed: int | None = None) -> None:
        self._cost, self._fixed = _COSTS.setdefault(model, PassCost()), fixed
        self._right, self._judged = 1.2, 2.0  # a hopeful start
        self._token_seconds: float | None = None  # of the drafter
        self._proposals = 0
        self._credit = 0.0  # seconds that probes may take

    def length(self) -> int:
        """The length with the most expected tokens a second, which may be 0."""
        line = self._cost.line()
        if self._fixed is not None or line is None:
            return self._FIRST_DRAFT if self._fixed is None else self._fixed
        if self._cost.needs_contrast:
            return 0
        acceptance, each = self._right / self._judged, line[1] + (self._token_seconds or 0)
        best, best_rate, expected = 0, _MARGIN / line[0], 1.0
        for length in range(1, MAX_DRAFT + 1):
            expected += acceptance**length
            if (rate := expected / (line[0] + each * length)) > best_rate:
                best, best_rate = length, rate
        return best

    def may_probe(self) -> bool:
        return self._fixed is None and self._credit >= (self._token_seconds or 0)

    def passed(self, drafted: int, seconds: float) -> None:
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
