"""Times one checkout: `python timing.py MODEL`, started in it. Each line of stdin names a measure."""

import statistics
import sys
import time
from collections.abc import Callable

import numpy as np

import genloop

STEPS = 24


class Measures:
    """Each returns seconds. Prompts are random, so no prefix is ever reused."""

    def __init__(self, source: str) -> None:
        self._model = genloop.load(source, device="cpu", precision="int4", threads=2)
        self._rng = np.random.default_rng(0)
        self._short = self._model.sequence(self._tokens(32))
        self._long = self._model.sequence(self._tokens(2000))
        self._model.logits([self._short, self._long])
        self.by_name: dict[str, Callable[[], float]] = {
            "decode at 32": lambda: statistics.median(self._steps(self._short)),
            "decode at 2,000": lambda: statistics.median(self._steps(self._long)),
            "Python in a step": self._python_in_a_step,
            "a streamed step": self._streamed_step,
            "prefill of 512": self._prefill,
            "8 prompts together": self._batch,
        }

    def _tokens(self, count: int) -> list[int]:
        return self._rng.integers(10, self._model.vocab_size, count).tolist()

    def _steps(self, sequence: genloop.Sequence) -> list[float]:
        seconds = []
        for token in self._tokens(STEPS):
            started = time.perf_counter()
            sequence.append(token)
            sequence.logits()
            seconds.append(time.perf_counter() - started)
        sequence.rewind(STEPS)
        return seconds

    def _python_in_a_step(self) -> float:
        session = self._model.stages["decoder"].session
        run = session.run_with_iobinding
        inside = []

        def timed_run(*arguments: object) -> None:
            started = time.perf_counter()
            run(*arguments)
            inside.append(time.perf_counter() - started)

        session.run_with_iobinding = timed_run
        steps = self._steps(self._short)
        del session.run_with_iobinding
        return statistics.median(step - part for step, part in zip(steps, inside, strict=True))

    def _streamed_step(self) -> float:
        stats = self._short.generate(STEPS, min_tokens=STEPS, sampler=genloop.Sampler(top_k=40, seed=0)).stats
        self._short.rewind(STEPS)
        return 1 / stats.tokens_per_second

    def _prefill(self) -> float:
        with self._model.sequence(self._tokens(512)) as sequence:
            started = time.perf_counter()
            sequence.logits()
            return time.perf_counter() - started

    def _batch(self) -> float:
        prompts = [self._tokens(8) for _ in range(8)]
        started = time.perf_counter()
        self._model.generate(prompts, max_tokens=12, min_tokens=12)
        return time.perf_counter() - started


if __name__ == "__main__":
    measures = Measures(sys.argv[1]).by_name
    print(*measures, sep="\t", flush=True)
    for line in sys.stdin:
        print(measures[line.strip()](), flush=True)
