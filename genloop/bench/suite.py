"""Measures contenders in turn, round after round, so that a noisy moment hits them all alike."""

import contextlib
import itertools
import random
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from genloop.bench.contender import Contender, Worker
from genloop.progress import track

STEPS = 32  # in one round of decoding
_REST = 0.15  # seconds, for the last contender's threads to stop spinning
_MIB = 2**20

TEXT = (
    "A lighthouse keeper on the northern coast wrote down the weather every morning for forty years. Her notebooks "
    "list the wind, the height of the tide, the ships that passed and the birds that rested on the rail. When the "
    "light was made automatic, a school in the nearest town took the notebooks, and its pupils now compare each day "
    "with the same day long ago. They have found that spring comes nine days earlier than it did. "
)


@dataclass(frozen=True)
class Plan:
    text: list[int]  # tokens, repeated as needed
    contexts: list[int]  # lengths at which decoding is timed
    prompts: list[int]  # lengths whose prefill is timed; the longest is also the one whose memory is measured
    rounds: int

    def tokens(self, count: int) -> list[int]:
        return (self.text * (count // len(self.text) + 1))[:count]


@dataclass
class Measure:
    """Less is better in all of them."""

    name: str
    unit: str
    samples: dict[str, list[float]] = field(default_factory=dict)  # by contender

    def value(self, contender: str) -> float:
        return statistics.median(self.samples[contender])


class Suite:
    def __init__(self, contenders: list[Contender], plan: Plan) -> None:
        self.contenders, self.plan = contenders, plan
        self.measures: dict[str, Measure] = {}

    def _record(self, name: str, unit: str, contender: str, amount: float) -> None:
        amount *= {"ms": 1e3, "us": 1e6, "MiB": 1 / _MIB}[unit]
        self.measures.setdefault(name, Measure(name, unit)).samples.setdefault(contender, []).append(amount)

    def _rounds(self, name: str, workers: dict[str, Worker], rounds: int, *request: Any, unit: str = "ms") -> None:
        for _ in track(range(rounds), name):
            for contender, worker in workers.items():
                time.sleep(_REST)
                self._record(name, unit, contender, worker.ask(*request))

    def speed(self, *, details: bool = True) -> None:
        plan = self.plan
        with contextlib.ExitStack() as stack:
            workers = {each.name: stack.enter_context(each.started()) for each in self.contenders}
            ours = {each.name: workers[each.name] for each in self.contenders if each.runner.endswith(":GenloopRunner")}
            for worker in workers.values():
                worker.ask("greedy", plan.tokens(8), 8)
            for length in plan.prompts:
                self._rounds(
                    f"first token, prompt of {length}", workers, plan.rounds, "first_token", plan.tokens(length)
                )
            for length in plan.contexts:
                for worker in workers.values():
                    worker.ask("first_token", plan.tokens(length))
                for _ in range(3 * plan.rounds):
                    self._decode_round(workers, ours, length, details)
            if details:
                self._rounds("top-p draw", ours, plan.rounds, "top_p_draw", plan.tokens(2 * STEPS), unit="us")

    def _decode_round(self, workers: dict[str, Worker], ours: dict[str, Worker], length: int, details: bool) -> None:
        tokens = self.plan.tokens(STEPS)
        self._rounds(f"decode step at {length}", workers, 1, "steps", length, tokens)
        if details and length == max(self.plan.contexts):
            self._rounds(f"rewind 8 and append at {length}", workers, 1, "rewind_and_append", length, tokens[:8])
        if details and length == min(self.plan.contexts):
            self._rounds(f"5-token pass at {length}", ours, 1, "steps", length, tokens[:30], 5)
            self._rounds(f"step of 8 sequences at {length}", ours, 1, "batch_steps", 8, tokens[:16])
            self._rounds("Python in a step", ours, 1, "python_per_step", tokens, unit="us")

    @contextlib.contextmanager
    def _batching_workers(self) -> Iterator[dict[str, Worker]]:
        with contextlib.ExitStack() as stack:
            yield {each.name: stack.enter_context(each.started()) for each in self.contenders if each.batches}

    def beams(self) -> None:
        with self._batching_workers() as workers:
            self._rounds("step of 4 beams", workers, self.plan.rounds, "beam_steps", self.plan.tokens(STEPS), 4, STEPS)

    def batches(self) -> None:
        """64 unrelated prompts of 10 to 40 tokens, each with 32 to 96 new tokens."""
        rng, text = random.Random(0), self.plan.text
        with self._batching_workers() as workers:
            for _ in range(self.plan.rounds):
                jobs = [(rng.choices(text, k=rng.randint(10, 40)), rng.randint(32, 96)) for _ in range(64)]
                self._rounds("64 prompts, 8 at a time", workers, 1, "many", jobs, 8)
                first = dict(itertools.islice(workers.items(), 1))
                jobs = [(prompt[::-1], count) for prompt, count in jobs]  # so that no prefix is cached
                self._rounds("64 prompts, one by one", first, 1, "many", jobs, 1)

    def start_and_memory(self) -> None:
        """Each sample is a new process."""
        self._each_started(self._start, self.plan.rounds + 2)
        self._each_started(self._memory, 1)

    def _each_started(self, measure: Callable[[str, Worker, float], None], rounds: int) -> None:
        for _ in track(range(rounds), "starting processes"):
            for contender in self.contenders:
                launched = time.perf_counter()
                with contender.started() as worker:
                    measure(contender.name, worker, launched)

    def _start(self, name: str, worker: Worker, launched: float) -> None:
        worker.ask("first_token", self.plan.tokens(8))
        self._record("process start to first token", "ms", name, time.perf_counter() - launched)

    def _memory(self, name: str, worker: Worker, launched: float) -> None:
        plan, longest = self.plan, max(self.plan.prompts)
        worker.ask("ready")
        loaded = worker.resident()
        worker.ask("first_token", plan.tokens(8))
        self._record("memory added by a short sequence", "MiB", name, worker.resident() - loaded)
        worker.ask("greedy", plan.tokens(8), min(100, longest))
        before = worker.resident()
        self._record(f"resident after {min(100, longest)} tokens", "MiB", name, before)
        peak = worker.peak_during("first_token", plan.tokens(longest))
        self._record(f"peak added by a prompt of {longest}", "MiB", name, peak - before)
