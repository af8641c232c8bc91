"""Times transformers' `generate`, as its streamer."""

import itertools
import statistics
import time


class Clock:
    def __init__(self) -> None:
        self._started = time.perf_counter()
        self._times: list[float] = []

    def put(self, tokens: object) -> None:
        self._times.append(time.perf_counter())

    def end(self) -> None:
        del self._times[0]  # `generate` first puts the prompt

    @property
    def first_token(self) -> float:
        return self._times[0] - self._started

    @property
    def step(self) -> float:
        return statistics.median(b - a for a, b in itertools.pairwise(self._times))
