"""A table of how long a model's passes take, by their rows. It learns from the passes that run anyway.

A pass's time also drifts with the context's length and the machine's load, and each size is seen at other moments. So
a Kalman filter follows the logarithms of the times: drift moves them all together, and a size that has not been seen
follows its neighbours.
"""

import functools
import math

import numpy as np
from numpy.typing import NDArray

_ROWS = np.array([1, 2, 3, 4, 5, 6, 7, 8, 9, 11, 13, 16, 20, 25, 33, 65, 256, 1024, 65536])  # the table's entries
_USUAL_COST = np.hypot(1, _ROWS / 5)  # on a CPU: bound by memory up to a few rows, and then by arithmetic

# Variances of the logarithm of a time.
_NOISE = 0.06**2  # of one measurement
_DRIFT = 0.02**2  # from one pass to the next
_UNKNOWN = 100.0

_OUTLIER = 2.0  # standard deviations, beyond which a surprise counts no more
_STALL = math.log(1.4)  # a pass that is this much too slow must happen twice. So must the first, which is cold
_OPTIMISM = 0.7  # standard deviations taken off each cost, so that a size which may pay gets tried
_FORGETTING = 0.1  # of the way back to the first guess, so that no mistake lasts
_FORGET_EVERY = 256  # passes
_PLAIN_EVERY = 128  # passes
_REFRESH_EVERY = 8  # passes of one size


def _first_covariance() -> NDArray[np.float64]:
    """[entries, entries]: of each cost against a plain step's. It is a sum of rises from one entry to the next."""
    middles = np.log(_ROWS[1:] * _ROWS[:-1]) / 2
    widths = np.diff(np.log(_ROWS))
    slopes = 0.3**2 * np.exp(-np.abs(middles[:, None] - middles) / 2)  # neighbouring slopes are alike
    rises = slopes * np.outer(widths, widths) + 0.08**2 * np.eye(len(widths))  # but kernels' tiles make steps
    rises[0, 0] += 0.5**2  # some operators have a much faster path for a single row
    sums = np.tri(len(_ROWS), len(widths), -1)
    usual = np.log(_USUAL_COST / _USUAL_COST[0])
    covariance: NDArray[np.float64] = sums @ rises @ sums.T + 0.3**2 * np.outer(usual, usual)  # on a GPU all is flatter
    return covariance


_FIRST_COVARIANCE = _first_covariance()


@functools.lru_cache(256)
def _weights(rows: int) -> NDArray[np.float64]:
    """[entries]: interpolates the table at that size."""
    place = np.interp(math.log(rows), np.log(_ROWS), np.arange(len(_ROWS)))
    weights: NDArray[np.float64] = np.maximum(1 - np.abs(np.arange(len(_ROWS)) - place), 0)
    return weights


@functools.lru_cache(64)
def _differences(sequences: int, longest: int) -> NDArray[np.float64]:
    """[1 + longest, entries]: takes a pass without drafts from one with drafts of each length."""
    return np.stack([_weights(sequences * (1 + length)) - _weights(sequences) for length in range(1 + longest)])


class PassCost:
    """Threads may share it. At worst, one's measurement replaces another's."""

    def __init__(self) -> None:
        self._estimate = (np.log(_USUAL_COST), _FIRST_COVARIANCE + _UNKNOWN)  # the mean [entries], and its covariance
        self._positions = 1
        self._rows = 0  # of the last pass
        self._repeats = 0  # passes of that size in a row
        self._doubted: dict[int, float] = {}  # by size, the seconds of a last pass that was too slow to believe
        self._passes = 0
        self._plain_passes = 0
        self._since_plain = 0
        self._tables: dict[tuple[int, int], tuple[float, list[float]]] = {}

    @property
    def is_measured(self) -> bool:
        return bool(self._rows)

    @property
    def needs_plain_step(self) -> bool:
        """Drafts have to beat a plain step, so its cost must be known: from two at first, and then from a rare one."""
        return self._since_plain >= (2 if self._plain_passes < 2 else _PLAIN_EVERY)

    def table(self, sequences: int, longest: int) -> tuple[float, list[float]]:
        """For a batch of that size: one sequence's share of a plain step's seconds, and [1 + longest] the costs.

        Cost n is that of a pass in which each sequence has a draft of n nodes, in plain steps.
        """
        known = self._tables.get((sequences, longest))
        if known is None:
            mean, covariance = self._estimate
            differences = _differences(sequences, longest)
            deviations = np.sqrt(np.abs((differences @ covariance * differences).sum(axis=1)))
            costs = np.exp(np.maximum(differences @ mean - _OPTIMISM * deviations, 0))
            costs = np.minimum.accumulate(costs[::-1])[::-1]  # no pass costs more than a larger one
            known = (math.exp(_weights(sequences) @ mean) / sequences, costs.tolist())
            self._tables[sequences, longest] = known
        return known

    def add(self, sequences: int, rows: int, positions: int, seconds: float) -> None:
        """A pass over `rows` tokens, of sequences that hold `positions` tokens in all."""
        is_plain = rows == sequences
        self._plain_passes += is_plain
        self._since_plain = 0 if is_plain else self._since_plain + 1
        self._passes += 1
        if self._passes % _FORGET_EVERY == 0:
            self._forget()
        self._repeats = self._repeats + 1 if rows == self._rows else 0
        growth = math.log(positions / self._positions)
        if self._repeats > 1 and self._repeats % _REFRESH_EVERY and abs(growth) < 0.2:
            return  # it would tell little, and a run of plain steps must stay cheap
        mean, covariance = self._estimate
        covariance = covariance + (_DRIFT + growth**2 / 4)  # attention's time follows the positions
        weights = _weights(rows)
        shared = covariance @ weights
        variance = float(weights @ shared) + _NOISE
        doubted = self._doubted.pop(rows, None)
        surprise = math.log(max(min(seconds, doubted or seconds), 1e-9)) - float(weights @ mean)
        excess = surprise / (_OUTLIER * math.sqrt(variance))
        if doubted is None and (excess > 1 or surprise > _STALL or not self._rows):
            self._doubted[rows] = seconds  # to believe a stall would rule out that size, and so any correction
            return
        gain = shared / (variance * max(abs(excess), 1))
        self._estimate = (mean + gain * surprise, covariance - gain[:, None] * shared)
        self._positions = positions
        self._rows = rows
        self._tables = {}

    def _forget(self) -> None:
        mean, covariance = self._estimate
        weights = _weights(self._rows or 1)
        usual = np.log(_USUAL_COST)
        usual += weights @ (mean - usual)  # as fast as now, at the size that is in use
        self._estimate = (mean + _FORGETTING * (usual - mean), covariance + _FORGETTING**2 * _FIRST_COVARIANCE)
