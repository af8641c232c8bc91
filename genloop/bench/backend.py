"""genloop as a backend, through its public API, with the workloads that a plain loop cannot run."""

import math
import statistics
import time
from typing import Any

import numpy as np
from numpy.typing import NDArray

import genloop
from genloop.bench.workloads import timed


class GenloopBackend:
    def __init__(self, source: str, **options: Any) -> None:
        options.setdefault("prefix_reuse", False)  # a prompt that is timed twice must be computed twice
        self.model = genloop.load(source, **options)
        self.sequence = self.model.sequence()

    def start(self, tokens: list[int]) -> NDArray[Any]:
        self.sequence.close()
        self.sequence = self.model.sequence(tokens)
        return self.sequence.logits()

    def extend(self, tokens: list[int]) -> NDArray[Any]:
        if len(tokens) == 1:
            self.sequence.append(tokens[0])
            return self.sequence.logits()
        self.sequence.append(tokens)
        last: NDArray[Any] = self.sequence.logits(last=len(tokens))[-1]  # every row, as verifying a draft needs
        return last

    def rewind(self, length: int) -> None:
        self.sequence.rewind(to=length)

    def python_per_step(self, tokens: list[int]) -> float:
        """The median seconds of an `append` and `logits` step that are spent outside onnxruntime's run."""
        session = self.model.stages["decoder"].session
        inside = []
        run = session.run_with_iobinding

        def timed_run(*arguments: Any) -> None:
            started = time.perf_counter()
            run(*arguments)
            inside.append(time.perf_counter() - started)

        session.run_with_iobinding = timed_run
        try:
            whole = [timed(self.extend, [token]) for token in tokens]
        finally:
            del session.run_with_iobinding
        self.sequence.rewind(len(tokens))
        return statistics.median(step - in_session for step, in_session in zip(whole, inside, strict=True))

    def top_p_draw(self, tokens: list[int]) -> float:
        """The median seconds of a draw with top-p 0.9 and no top-k, on the logits after each of these tokens."""
        sampler = genloop.Sampler(top_p=0.9, seed=0)
        with self.model.sequence(tokens) as sequence:
            rows = sequence.logits(last=len(tokens))  # [tokens, vocab]
        history = np.array(tokens, np.int64)
        return statistics.median(timed(sampler, history, row.copy()) for row in rows)

    def batch_steps(self, count: int, tokens: list[int]) -> float:
        """The median seconds of a step of `count` forks of the sequence together."""
        forks = [self.sequence.fork() for _ in range(count)]

        def step(index: int) -> None:
            for offset, fork in enumerate(forks):
                fork.append(tokens[index - offset])
            self.model.logits(forks).argmax(axis=1)

        return statistics.median(timed(step, index) for index in range(len(tokens)))

    def beam_steps(self, tokens: list[int], width: int, steps: int) -> float:
        """Seconds for each step of a beam search, after its first token."""
        never_end = genloop.LogitBias(dict.fromkeys(self.model.eos_ids, -math.inf))
        stats = genloop.beam_search(self.model.sequence(tokens), width, steps, processors=[never_end])[0].stats
        return stats.decode_seconds / max(stats.new_tokens - 1, 1)

    def generate_many(self, jobs: list[tuple[list[int], int]], max_batch: int) -> float:
        """Seconds for these prompts, each with its number of new tokens. With `max_batch` 1, no engine is used."""
        started = time.perf_counter()
        engine = genloop.Engine(self.model, max_batch)
        for prompt, count in jobs:
            if max_batch == 1:
                self.model.sequence(prompt).generate(max_tokens=count, min_tokens=count)
            else:
                engine.submit(prompt, max_tokens=count, min_tokens=count)
        while engine.pending:
            engine.step()
        return time.perf_counter() - started
