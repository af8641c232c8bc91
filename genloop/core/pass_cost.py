"""Measures how long a model's passes take, against the number of drafted tokens in them. Speculation paces by it."""

from typing import NamedTuple

_DECAY = 0.95
_USUAL_SLOPE = 0.12  # as a share of the base; a prior, which counts less as passes are measured
_PLAIN_EVERY = 32  # passes, so that the cost of not drafting stays known


class _Sums(NamedTuple):
    """Weighted sums for a least-squares line through recent passes, of k drafted tokens and t seconds each."""

    weight: float = 0.0
    k: float = 0.0
    k_squared: float = 0.0
    t: float = 0.0
    k_times_t: float = 0.0

    def scaled(self, factor: float) -> "_Sums":
        return _Sums(*(factor * total for total in self))

    def plus(self, k: int, t: float) -> "_Sums":
        return _Sums(self.weight + 1, self.k + k, self.k_squared + k * k, self.t + t, self.k_times_t + k * t)


class PassCost:
    """A pass with a draft takes `base + slope * length` seconds.

    A plain step is kept apart from that line: some operators have a much faster path for a single row.
    """

    def __init__(self) -> None:
        self.plain: float | None = None  # seconds
        self._sums = _Sums()
        self._since_plain = 0

    @property
    def needs_plain_step(self) -> bool:
        return self._since_plain >= (1 if self.plain is None else _PLAIN_EVERY)

    def add(self, drafted: int, seconds: float) -> None:
        """One stall must not look like a trend, so a sample counts for at most twice the estimate."""
        if not drafted:
            self._add_plain(seconds)
            return
        line = self.line() if self._sums.weight else None
        if line:
            base, slope = line
            seconds = min(seconds, 2 * (base + slope * drafted))
        self._sums = self._sums.scaled(_DECAY).plus(drafted, seconds)
        self._since_plain += 1

    def line(self) -> tuple[float, float] | None:
        """The base and the slope, or None before any pass."""
        weight = self._sums.weight
        if not weight:
            return None if self.plain is None else (self.plain, _USUAL_SLOPE * self.plain)
        mean = self._sums.scaled(1 / weight)
        # The usual slope enters as a prior, which weighs as much as one pass that is a token wider.
        prior_slope = _USUAL_SLOPE * mean.t / (1 + _USUAL_SLOPE * mean.k)
        covariance = mean.k_times_t - mean.k * mean.t + prior_slope / weight
        variance = mean.k_squared - mean.k * mean.k + 1 / weight
        # A token is never free, and the base is never much below a plain step.
        least_slope = 0.01 * mean.t
        greatest_slope = (mean.t - min(self.plain or 0, mean.t)) / mean.k + least_slope
        slope = min(max(covariance / variance, least_slope), greatest_slope)
        return mean.t - slope * mean.k, slope

    def _add_plain(self, seconds: float) -> None:
        self.plain = seconds if self.plain is None else 0.75 * self.plain + 0.25 * min(seconds, 2 * self.plain)
        self._since_plain = 0
        self._sums = self._sums.scaled(0.99) if self._sums.weight > 0.2 else _Sums()  # without drafts, they go stale
