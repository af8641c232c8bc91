"""Continuous batching: many generations share each pass, over the same two moves as a single stream."""

import itertools
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

from genloop.arrays import shared_length
from genloop.core.context import Context
from genloop.core.state import CachedSequence
from genloop.decoding.options import Options
from genloop.decoding.results import Generation, Step
from genloop.decoding.run import Run, compute
from genloop.errors import InputError
from genloop.executor.passes import PASS_TOKENS

_PREFILL_BESIDE_DECODING = 96  # tokens in a step, which is what those who are decoding must wait for
_WORTH_WAITING = 32  # tokens of a prefix that another request is still computing


class Request:
    """A submitted generation. Once `done`, it has a `result`, an `error`, or was `cancelled`."""

    def __init__(self, run: Run, owns_sequence: bool) -> None:
        self.sequence = run.sequence
        self._steps = run.output.steps
        self._outcome: Generation | Exception | None = None  # none for a cancelled request
        self._run: Run | None = run  # until it is done
        self._owns_sequence = owns_sequence
        self._last_step = time.perf_counter()

    def __repr__(self) -> str:
        state = "cancelled" if self.cancelled else "failed" if self.error else "finished" if self.done else "open"
        return f"<Request, {state}, with {len(self.steps)} new tokens>"

    @property
    def done(self) -> bool:
        if self._run is not None and self.sequence._catch_up:
            self.sequence._catch_up()
        return self._run is None

    @property
    def result(self) -> Generation | None:
        return self._outcome if self.done and isinstance(self._outcome, Generation) else None

    @property
    def error(self) -> Exception | None:
        return self._outcome if self.done and isinstance(self._outcome, Exception) else None

    @property
    def cancelled(self) -> bool:
        return self.done and self._outcome is None

    @property
    def steps(self) -> list[Step]:
        if self._run is not None and self.sequence._catch_up:
            self.sequence._catch_up()
        return self._steps

    @property
    def text(self) -> str:
        return "".join(step.text for step in self.steps)


@dataclass(frozen=True, slots=True)
class Progress:
    request: Request
    step: Step


class Scheduler:
    """Requests run in the order of their arrival. When memory is short, the youngest is set aside and recomputed.

    A step can be interrupted anywhere: the next one clears away each request that is done, and goes on with the rest.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        self._open: OrderedDict[CachedSequence, Request] = OrderedDict()  # oldest first
        self._active: dict[Request, Run] = {}  # the oldest of those
        self._unreported: dict[Request, int] = {}  # for each, its first step that no `Progress` has told of
        self._left_behind = 0  # tokens whose pages may still be resident, in rows that were given up
        self._is_stepping = False
        self._lock = threading.RLock()
        self._open_lock = threading.RLock()  # a second one, so that a submitter never waits for a pass
        context.keep_cache_for(self)

    def __len__(self) -> int:
        return len(self._open)

    @property
    def has_work(self) -> bool:
        """Whether another step would do or report anything."""
        return bool(self._open or self._unreported)

    @property
    def sequences(self) -> list[CachedSequence]:
        with self._open_lock:
            return list(self._open)

    def add(self, sequence: CachedSequence, options: Options, *, owned: bool) -> Request:
        request = Request(Run(sequence, options), owned)
        with self._open_lock:
            if self._open.setdefault(sequence, request) is not request:
                raise InputError("This sequence is already in the engine. Submit seq.fork(), or wait for its request.")
        return request

    def cancel(self, request: Request) -> None:
        with self._lock:
            if self._open.get(request.sequence) is request:
                self._end(request, None)
            elif not request.done:
                raise InputError("This request belongs to another engine. Cancel it there.")

    def step(self, max_batch: int, cache_bytes: int) -> list[Progress]:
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
            unreported = self._unreported.items()
            progress = [Progress(request, step) for request, first in unreported for step in request.steps[first:]]
            self._unreported = {}
            return progress

    def _step(self, max_batch: int, budget: int) -> None:
        """`budget` is in tokens."""
        for request, run in list(self._active.items()):
            if request.done:
                self._remove(request)
            self._alone(request, self._check, request, run)
        while len(self._active) > max_batch or (len(self._active) > 1 and self._load() > budget):
            self._set_aside(next(reversed(self._active)))
        self._admit(max_batch, budget)
        if self._left_behind and self._left_behind + self._load() > budget:
            self._context.trim()
            self._left_behind = 0
        self._compute()
        for request, run in list(self._active.items()):
            self._alone(request, self._advance, request, run)

    def _alone(self, request: Request, action: Callable[..., object], *arguments: object) -> None:
        """Whatever fails here, a user's callback too, ends only this request."""
        try:
            if not request.done:  # a callback may have cancelled it
                action(*arguments)
        except Exception as error:
            self._end(request, error)

    def _check(self, request: Request, run: Run) -> None:
        if run.finished:
            self._end(request, run.result)
        else:
            run.require_unchanged()

    def _load(self) -> int:
        return sum(len(run.sequence) + run.most_ahead for run in self._active.values())

    def _admit(self, max_batch: int, budget: int) -> None:
        while len(self._active) < max_batch and (request := self._first_waiting()) is not None:
            sequence, run = request.sequence, request._run
            if run is None:
                self._remove(request)
                continue
            needs = len(sequence) + 2 * run.most_ahead
            if self._active and (self._load() + needs > budget or self._is_coming(sequence)):
                return
            self._alone(request, self._check, request, run)
            self._alone(request, self._start, request, run)

    def _first_waiting(self) -> Request | None:
        with self._open_lock:
            return next(itertools.filterfalse(self._active.__contains__, self._open.values()), None)

    def _start(self, request: Request, run: Run) -> None:
        run.sequence._reuse_prefix()
        if not request.steps:
            run.stats.prompt_tokens = run.sequence._uncached
        self._active[request] = run

    def _is_coming(self, sequence: CachedSequence) -> bool:
        """Whether an active request is about to compute a prefix that this sequence could then copy."""
        return self._context.reuses_prefixes(sequence._slot) and any(
            shared_length(other._marks(), sequence._marks()) - max(other._slot.cached, sequence._slot.cached)
            >= _WORTH_WAITING
            for other in (request.sequence for request in self._active)
            if other._uncached >= _WORTH_WAITING
        )

    def _compute(self) -> None:
        """One pass: a token or a draft for each request that is decoding, and a chunk of the others' prompts."""
        needy = {request: run for request, run in self._active.items() if not run.has_logits}
        decoding = any(run.sequence._uncached <= 1 for run in needy.values())
        room = _PREFILL_BESIDE_DECODING if decoding else PASS_TOKENS
        shares: dict[Request, tuple[list[Run], list[tuple[CachedSequence, int]]]] = {}
        for request, run in needy.items():
            missing = run.sequence._uncached
            if missing <= max(room, 1):
                self._alone(request, run.plan)
                shares[request] = [run], []
            elif room:
                shares[request] = [], [(run.sequence, room)]
            room = max(room - missing, 0) if missing > 1 else room
        live = [share for request, share in shares.items() if not request.done]
        try:
            compute([run for runs, _ in live for run in runs], [part for _, parts in live for part in parts])
        except Exception:  # such as one request's NaN, or its input's callback: find out whose
            for request, share in shares.items():
                self._alone(request, compute, *share)

    def _advance(self, request: Request, run: Run) -> None:
        while run.has_logits and not run.finished and not request.done:
            self._unreported.setdefault(request, len(request.steps))
            run.advance(request._last_step)
            request._last_step = time.perf_counter()
        if run.finished:
            self._end(request, run.result)

    def _set_aside(self, request: Request) -> None:
        self._left_behind += len(request.sequence)
        request.sequence._give_up_row()
        del self._active[request]

    def _end(self, request: Request, outcome: Generation | Exception | None) -> None:
        if not request.done:
            request._outcome = outcome
            request._run = None
        self._remove(request)

    def _remove(self, request: Request) -> None:
        """For a request that is done."""
        if self._active.pop(request, None):
            self._left_behind += len(request.sequence)
        with self._open_lock:
            if self._open.get(request.sequence) is request:
                del self._open[request.sequence]
        if request._owns_sequence:
            request.sequence.close()
