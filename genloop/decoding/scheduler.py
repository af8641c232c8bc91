"""Continuous batching: many runs share each pass. `Engine` and `Model.generate` are its public faces."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from genloop.core.context import Context
from genloop.core.logits import Prefill
from genloop.core.state import SequenceState
from genloop.decoding.results import Generation, Step
from genloop.decoding.run import Run, compute
from genloop.errors import InputError
from genloop.executor.passes import PASS_TOKENS

_PREFILL_BESIDE_DECODING = 96  # tokens in a step, which is what the jobs that are decoding must wait for


class Job:
    """A run in the scheduler. If it `owns_state`, that is closed when the job is done."""

    def __init__(self, run: Run, *, owns_state: bool) -> None:
        self.run: Run | None = run  # None once the job is done
        self.state = run.state
        self.steps = run.output.steps
        self.owns_state = owns_state
        self.outcome: Generation | Exception | None = None  # None also for a job that was cancelled
        self.last_step_time = time.perf_counter()

    @property
    def done(self) -> bool:
        return self.run is None


def default_cache_bytes(context: Context) -> int:
    """Half of the memory that is free now."""
    return max(context.device.free_bytes() // 2, 1)


class Scheduler:
    """Jobs run in the order of their arrival. When memory is short, the youngest is preempted and later recomputed.

    A step can be interrupted anywhere: the next one clears away each job that is done, and goes on with the rest.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        self._open: OrderedDict[SequenceState, Job] = OrderedDict()  # waiting or running, oldest first
        self._handles: dict[Job, Any] = {}  # for each of those, the object that its submitter knows it by
        self._running: dict[Job, Run] = {}  # the oldest open jobs
        self._unreported: dict[Job, tuple[Any, int]] = {}  # a job's handle, and its first step that `step` has not told
        self._freed_tokens = 0  # in rows that were given up, whose pages may still be resident
        self._is_stepping = False
        self._lock = threading.RLock()
        self._open_lock = threading.RLock()  # guards `_open` alone, so that a submitter never waits for a pass
        context.keep_caches_for(self)

    def __len__(self) -> int:
        return len(self._open)

    @property
    def has_work(self) -> bool:
        """Whether another step would do or report anything."""
        return bool(self._open or self._unreported)

    @property
    def states(self) -> list[SequenceState]:
        with self._open_lock:
            return list(self._open)

    def add(self, job: Job, handle: object) -> None:
        with self._open_lock:
            if job.state in self._open:
                raise InputError("This sequence is already in the engine. Submit seq.fork(), or wait for its request.")
            self._handles[job] = handle
            self._open[job.state] = job

    def cancel(self, state: SequenceState, handle: object) -> bool:
        """False if no open job here has that state and handle."""
        with self._lock:
            job = self._open.get(state)
            if job is None or self._handles[job] is not handle:
                return False
            self._end(job, None)
            return True

    def step(self, max_batch: int, cache_bytes: int, report: Callable[[Any, Step], Any] | None = None) -> list[Any]:
        """Runs one pass. Returns `report(handle, step)` for each new token."""
        with self._lock:
            if self._is_stepping:
                raise InputError(
                    "The engine is in the middle of a step, so a sampler, drafter or stop cannot step it. "
                    "They may submit and cancel."
                )
            try:
                self._is_stepping = True
                self._step(max_batch, cache_bytes // self._context.cache.bytes_per_token)
                self._is_stepping = False
            except BaseException:  # an interrupt could skip a `finally`
                self._is_stepping = False
                raise
            reports = []
            if report:
                for job, (handle, first) in self._unreported.items():
                    reports += [report(handle, step) for step in job.steps[first:]]
            self._unreported = {}
            return reports

    def _step(self, max_batch: int, token_budget: int) -> None:
        for job, run in list(self._running.items()):
            if job.done:
                self._remove(job)
            self._isolated(job, self._check, job, run)
        while len(self._running) > max_batch or (len(self._running) > 1 and self._tokens_in_use() > token_budget):
            self._preempt(next(reversed(self._running)))
        self._admit(max_batch, token_budget)
        if self._freed_tokens and self._freed_tokens + self._tokens_in_use() > token_budget:
            self._context.trim()
            self._freed_tokens = 0
        self._compute()
        for job, run in list(self._running.items()):
            self._isolated(job, self._advance, job, run)

    def _isolated(self, job: Job, action: Callable[..., object], *arguments: object) -> None:
        """Calls `action`. Whatever fails there, a user's callback too, ends only this job."""
        try:
            if not job.done:  # a callback may have cancelled it
                action(*arguments)
        except Exception as error:
            self._end(job, error)

    def _check(self, job: Job, run: Run) -> None:
        if run.finished:
            self._end(job, run.result)
        else:
            run.require_unchanged()

    def _tokens_in_use(self) -> int:
        return sum(self._context.cache_needed(run.state.length + run.max_draft) for run in self._running.values())

    def _admit(self, max_batch: int, token_budget: int) -> None:
        while len(self._running) < max_batch:
            job = self._first_waiting()
            if job is None:
                return
            run = job.run
            if run is None:
                self._remove(job)
                continue
            needed = self._context.cache_needed(job.state.length + 2 * run.max_draft)
            is_too_large = self._tokens_in_use() + needed > token_budget
            if self._running and (is_too_large or self._should_wait_for_prefix(job.state)):
                return
            self._isolated(job, self._check, job, run)
            self._isolated(job, self._start, job, run)

    def _first_waiting(self) -> Job | None:
        with self._open_lock:
            for job in self._open.values():
                if job not in self._running:
                    return job
        return None

    def _start(self, job: Job, run: Run) -> None:
        self._context.reuse_prefix(job.state)
        if not job.steps:
            run.stats.prompt_tokens = job.state.uncached
        self._running[job] = run

    def _should_wait_for_prefix(self, state: SequenceState) -> bool:
        return any(self._context.should_wait_for(state, job.state) for job in self._running)

    def _compute(self) -> None:
        """One pass: a token or a draft for each job that is decoding, and a chunk of the others' prompts."""
        without_logits = {job: run for job, run in self._running.items() if not run.has_logits}
        is_any_decoding = any(job.state.uncached <= 1 for job in without_logits)
        room = _PREFILL_BESIDE_DECODING if is_any_decoding else PASS_TOKENS  # for prompts' tokens
        runs: dict[Job, Run] = {}  # those that get logits from this pass
        prefills: dict[Job, Prefill] = {}  # those whose prompts will still be unfinished
        for job, run in without_logits.items():
            uncached = job.state.uncached
            if uncached <= max(room, 1):
                self._isolated(job, run.plan)
                runs[job] = run
            elif room:
                prefills[job] = (job.state, room)
            if uncached > 1:
                room = max(room - uncached, 0)
        try:
            open_runs = [run for job, run in runs.items() if not job.done]
            compute(self._context, open_runs, [prefill for job, prefill in prefills.items() if not job.done])
        except Exception:  # such as one job's NaN, or its input's callback. Running them one by one finds out whose
            for job, run in runs.items():
                self._isolated(job, compute, self._context, [run])
            for job, prefill in prefills.items():
                self._isolated(job, compute, self._context, [], [prefill])

    def _advance(self, job: Job, run: Run) -> None:
        while run.has_logits and not run.finished and not job.done:
            self._unreported.setdefault(job, (self._handles[job], len(job.steps)))
            run.advance(job.last_step_time)
            job.last_step_time = time.perf_counter()
        if run.finished:
            self._end(job, run.result)

    def _preempt(self, job: Job) -> None:
        self._freed_tokens += job.state.length
        self._context.evict(job.state)
        del self._running[job]

    def _end(self, job: Job, outcome: Generation | Exception | None) -> None:
        if not job.done:
            job.outcome = outcome
            job.run = None
        self._remove(job)

    def _remove(self, job: Job) -> None:
        """For a job that is done."""
        if self._running.pop(job, None):
            self._freed_tokens += job.state.length
        with self._open_lock:
            if self._open.get(job.state) is job:
                del self._open[job.state]
        if job.owns_state:
            self._context.close(job.state)
        self._handles.pop(job, None)
