"""What a model's passes cost, against the number of drafted tokens in them."""

_DECAY = 0.95
_USUAL_SLOPE = 0.12  # as a share of the base; it holds until drafts of different lengths have been seen
_PLAIN_EVERY = 32  # passes, so that the cost of not drafting stays known


class PassCost:
    """A pass with a draft takes base + slope * length, by least squares over recent ones.

    A plain step is kept apart from that line: some operators have a much faster path for a single row.
    """

    def __init__(self) -> None:
        self.plain: float | None = None
        self._sums = [0.0] * 5  # weighted: 1, k, k * k, t, k * t
        self._since_plain = 0

    @property
    def needs_plain_step(self) -> bool:
        return self._since_plain >= (1 if self.plain is None else _PLAIN_EVERY)

    def add(self, drafted: int, seconds: float) -> None:
        """One stall must not look like a trend, so a sample counts for at most twice the estimate."""
        if not drafted:
            self.plain = seconds if self.plain is None else 0.75 * self.plain + 0.25 * min(seconds, 2 * self.plain)
            self._since_plain = 0
            self._sums = [0.99 * total for total in self._sums] if self._sums[0] > 0.2 else [0.0] * 5  # it goes stale
            return
        if self._sums[0] and (line := self.line()):
            seconds = min(seconds, 2 * (line[0] + line[1] * drafted))
        terms = (1, drafted, drafted * drafted, seconds, drafted * seconds)
        self._sums = [_DECAY * total + term for total, term in zip(self._sums, terms, strict=True)]
        self._since_plain += 1

    def line(self) -> tuple[float, float] | None:
        count = self._sums[0]
        if not count:
            return None if self.plain is None else (self.plain, _USUAL_SLOPE * self.plain)
        k, kk, t, kt = (total / count for total in self._sums[1:])
        prior = _USUAL_SLOPE * t / (1 + _USUAL_SLOPE * k)  # it weighs as much as one pass that is a token wider
        slope = (kt - k * t + prior / count) / (kk - k * k + 1 / count)
        slope = min(max(slope, 0.01 * t), (t - min(self.plain or 0, t)) / k + 0.01 * t)
        return t - slope * k, slope
