"""Times one checkout: `python timing.py MODEL`, started in it. Each line of stdin names a measure."""

import functools
import inspect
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
        self._load = functools.partial(genloop.load, source, device="cpu", precision="int4", threads=2)
        self._model = self._load()
        self._rng = np.random.default_rng(0)
        self._short = self._read(self._model, 32)
        self.by_name: dict[str, Callable[[], float]] = {
            "decode at 32": lambda: statistics.median(self._steps(self._short)),
            "decode at 2,000": lambda: statistics.median(self._steps(self._long)),
            "int8 cache at 2,000": lambda: statistics.median(self._steps(self._long_in_int8)),
            "Python in a step": self._python_in_a_step,
            "a streamed step": self._streamed_step,
            **{f"a pass of {rows} rows": functools.partial(self._pass, rows) for rows in (5, 8, 16)},
            **{f"prefill of {count:,}": functools.partial(self._prefill, count) for count in (256, 512, 2000)},
            "8 prompts together": self._batch,
            "4 beams": self._beams,
            "50 questions of 4 choices": self._questions,
        }

    @functools.cached_property
    def _long(self) -> genloop.Sequence:
        return self._read(self._model, 2000)

    @functools.cached_property
    def _long_in_int8(self) -> genloop.Sequence:
        """A commit without that cache takes its usual one."""
        has_it = "kv_cache" in inspect.signature(genloop.load).parameters
        return self._read(self._load(kv_cache="int8"), 2000) if has_it else self._long

    def _read(self, model: genloop.Model, count: int) -> genloop.Sequence:
        sequence = model.sequence(self._tokens(count))
        sequence.logits()
        return sequence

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

    def _pass(self, rows: int) -> float:
        seconds = []
        for _ in range(3):
            self._short.append(self._tokens(rows))
            started = time.perf_counter()
            self._short.logits(last=rows)
            seconds.append(time.perf_counter() - started)
            self._short.rewind(rows)
        return statistics.median(seconds)

    def _beams(self) -> float:
        started = time.perf_counter()
        beams = genloop.beam_search(self._long, 4, 8)
        return (time.perf_counter() - started) / beams[0].stats.passes

    def _questions(self) -> float:
        """A commit without `model.score` takes a new sequence for each pair."""
        questions = [self._tokens(100) for _ in range(50)]
        pairs = [(question, self._tokens(length)) for question in questions for length in (2, 3, 4, 5)]
        started = time.perf_counter()
        if hasattr(self._model, "score"):
            self._model.score(pairs)
        else:
            for question, choice in pairs:
                self._model.sequence(question).score(choice)
        return time.perf_counter() - started

    def _prefill(self, count: int) -> float:
        with self._model.sequence(self._tokens(count)) as sequence:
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
