"""Measures contenders in turn, round after round, so that a noisy moment hits them all alike."""

import random
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from genloop.bench.contender import GENLOOP_BACKEND, Contender, Worker, ask_in_turn, start_all
from genloop.progress import track

STEPS = 32  # in one round of decoding
_SCALES = {"ms": 1e3, "us": 1e6, "MiB": 2**-20}  # from seconds or bytes to each unit

TEXT = (
    "A lighthouse keeper on the northern coast wrote down the weather every morning for forty years. Her notebooks "
    "list the wind, the height of the tide, the ships that passed and the birds that rested on the rail. When the "
    "light was made automatic, a school in the nearest town took the notebooks, and its pupils now compare each day "
    "with the same day long ago. They have found that spring comes nine days earlier than it did. "
)


def prefill_name(length: int) -> str:
    return f"first token, prompt of {length}"


def decode_name(length: int) -> str:
    return f"decode step at {length}"


@dataclass(frozen=True)
class Plan:
    """The sizes to measure at."""

    text: list[int]  # tokens, repeated as needed
    contexts: list[int]  # lengths at which decoding is timed
    prompts: list[int]  # lengths whose prefill is timed; the longest is also the one whose memory is measured
    rounds: int

    def tokens(self, count: int) -> list[int]:
        return (self.text * (count // len(self.text) + 1))[:count]


@dataclass
class Measure:
    """One row of the results. Less is better in every one."""

    name: str
    unit: str
    samples: dict[str, list[float]] = field(default_factory=dict)  # by contender

    def medians(self) -> dict[str, float]:
        return {contender: statistics.median(samples) for contender, samples in self.samples.items()}


class Suite:
    """Each public method adds its rows to `measures`."""

    def __init__(self, contenders: list[Contender], plan: Plan) -> None:
        self.contenders = contenders
        self.plan = plan
        self.measures: dict[str, Measure] = {}

    def _record(self, name: str, unit: str, contender: str, amount: float) -> None:
        measure = self.measures.setdefault(name, Measure(name, unit))
        measure.samples.setdefault(contender, []).append(amount * _SCALES[unit])

    def _time(self, name: str, workers: dict[str, Worker], *request: Any, rounds: int = 1, unit: str = "ms") -> None:
        """Records the seconds with which each worker answers `request`."""
        for _ in track(range(rounds), name):
            for contender, seconds in ask_in_turn(workers, *request).items():
                self._record(name, unit, contender, seconds)

    def speed(self, *, details: bool) -> None:
        """Prefill and decoding. `details` adds rewinding, wider passes, Python's share of a step, and sampling."""
        plan = self.plan
        with start_all(self.contenders) as workers:
            ours = {each.name: workers[each.name] for each in self.contenders if each.backend == GENLOOP_BACKEND}
            for worker in workers.values():
                worker.ask("greedy", plan.tokens(8), 8)  # warms it up
            for length in plan.prompts:
                self._time(prefill_name(length), workers, "first_token", plan.tokens(length), rounds=plan.rounds)
            for length in plan.contexts:
                for worker in workers.values():
                    worker.ask("first_token", plan.tokens(length))  # starts the sequence that the steps extend
                for _ in range(3 * plan.rounds):
                    self._decode_round(workers, ours, length, details)
            if details:
                self._time("top-p draw", ours, "top_p_draw", plan.tokens(2 * STEPS), rounds=plan.rounds, unit="us")

    def _decode_round(self, workers: dict[str, Worker], ours: dict[str, Worker], length: int, details: bool) -> None:
        """`ours` are the workers that run genloop."""
        tokens = self.plan.tokens(STEPS)
        self._time(decode_name(length), workers, "steps", length, tokens)
        if details and length == max(self.plan.contexts):
            self._time(f"rewind 8 and append at {length}", workers, "rewind_and_append", length, tokens[:8])
        if details and length == min(self.plan.contexts):
            self._time(f"5-token pass at {length}", ours, "steps", length, tokens[:30], 5)
            self._time(f"step of 8 sequences at {length}", ours, "batch_steps", 8, tokens[:16])
            self._time("Python in a step", ours, "python_per_step", tokens, unit="us")

    def beams(self) -> None:
        prompt = self.plan.tokens(STEPS)
        with start_all(self.contenders) as workers:
            self._time("step of 4 beams", workers, "beam_steps", prompt, 4, STEPS, rounds=self.plan.rounds)

    def batches(self) -> None:
        """64 unrelated prompts of 10 to 40 tokens, each with 32 to 96 new tokens."""
        rng = random.Random(0)
        baseline = self.contenders[0].name
        with start_all(self.contenders) as workers:
            for _ in range(self.plan.rounds):
                jobs = [(rng.choices(self.plan.text, k=rng.randint(10, 40)), rng.randint(32, 96)) for _ in range(64)]
                self._time("64 prompts, 8 at a time", workers, "generate_many", jobs, 8)
                self._time("64 prompts, one by one", {baseline: workers[baseline]}, "generate_many", jobs, 1)

    def start_and_memory(self) -> None:
        """Each sample is a new process."""
        self._each_started(self._start, self.plan.rounds + 2)
        self._each_started(self._memory, 1)

    def _each_started(self, measure: Callable[[str, Worker, float], None], rounds: int) -> None:
        """Calls `measure` with each contender's name, a new worker, and the clock's reading at its launch."""
        for _ in track(range(rounds), "starting processes"):
            for contender in self.contenders:
                launched = time.perf_counter()
                with contender.started() as worker:
                    measure(contender.name, worker, launched)

    def _start(self, name: str, worker: Worker, launched: float) -> None:
        worker.ask("first_token", self.plan.tokens(8))
        self._record("process start to first token", "ms", name, time.perf_counter() - launched)

    def _memory(self, name: str, worker: Worker, launched: float) -> None:
        plan = self.plan
        longest = max(plan.prompts)
        worker.ask("ready")
        loaded = worker.resident()
        worker.ask("first_token", plan.tokens(8))
        self._record("memory added by a short sequence", "MiB", name, worker.resident() - loaded)
        worker.ask("greedy", plan.tokens(8), min(100, longest))
        before = worker.resident()
        self._record(f"resident after {min(100, longest)} tokens", "MiB", name, before)
        peak = worker.peak_during("first_token", plan.tokens(longest))
        self._record(f"peak added by a prompt of {longest}", "MiB", name, peak - before)
