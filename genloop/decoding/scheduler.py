"""Continuous batching: many generations share each pass, over the same two moves as a single stream."""

import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from genloop.core.chunks import PASS_TOKENS
from genloop.core.context import Context
from genloop.core.sequence import CachedSequence
from genloop.decoding.options import Options
from genloop.decoding.results import Generation, Step
from genloop.decoding.run import Run, compute
from genloop.errors import InputError
from genloop.prefix import shared_length

_PREFILL_BESIDE_DECODING = 96  # tokens in a step, which is what those who are decoding must wait for
_WORTH_WAITING = 32  # tokens of a prefix that another request is still computing


class Request:
    """A submitted generation. Once `done`, it has a `result`, an `error`, or was `cancelled`."""

    def __init__(self, run: Run, owns_sequence: bool) -> None:
        self.sequence = run.sequence
        self.steps = run.output.steps
        self.result: Generation | None = None
        self.error: Exception | None = None
        self.cancelled = False
        self._run: Run | None = run
        self._owns_sequence = owns_sequence
        self._last_step = time.perf_counter()

    def __repr__(self) -> str:
        state = "cancelled" if self.cancelled else "failed" if self.error else "finished" if self.done else "open"
        return f"<Request, {state}, with {len(self.steps)} new tokens>"

    @property
    def done(self) -> bool:
        return self._run is None

    @property
    def text(self) -> str:
        return "".join(step.text for step in self.steps)


@dataclass(frozen=True, slots=True)
class Progress:
    request: Request
    step: Step


class Scheduler:
    """Requests run in the order of their arrival. When memory is short, the youngest is set aside and recomputed."""

    def __init__(self, context: Context, max_batch: int, cache_bytes: int) -> None:
        self._context, self._max_batch = context, max_batch
        self._budget = cache_bytes // context.cache.bytes_per_token  # in tokens
        self._waiting: deque[Request] = deque()
        self._active: dict[Request, Run] = {}  # oldest first
        self._open: dict[CachedSequence, Request] = {}
        self._left_behind = 0  # tokens whose pages may still be resident, in rows that were given up
        self._lock = threading.RLock()
        context.keep_cache_for(self)

    def __len__(self) -> int:
        return len(self._open)

    def add(self, sequence: CachedSequence, options: Options, *, owned: bool) -> Request:
        request = Request(Run(sequence, options), owned)
        if self._open.setdefault(sequence, request) is not request:
            raise InputError("This sequence is already in the engine. Submit seq.fork(), or wait for its request.")
        self._waiting.append(request)  # without the lock, so that a submitter never waits for a pass
        return request

    def cancel(self, request: Request) -> None:
        with self._lock:
            if request.done:
                return
            if self._open.get(request.sequence) is not request:
                raise InputError("This request belongs to another engine. Cancel it there.")
            request.cancelled = True
            self._end(request)

    def step(self) -> list[Progress]:
        with self._lock:
            for request, run in list(self._active.items()):
                self._alone(request, run.require_unchanged)
            while len(self._active) > 1 and self._load() > self._budget:
                self._set_aside(next(reversed(self._active)))
            self._admit()
            if self._left_behind and self._left_behind + self._load() > self._budget:
                self._context.trim()
                self._left_behind = 0
            self._compute()
            progress: list[Progress] = []
            for request, run in list(self._active.items()):
                self._alone(request, self._advance, request, run, progress)
            return progress

    def _alone(self, request: Request, action: Callable[..., object], *arguments: object) -> None:
        """Whatever fails here, a user's callback too, ends only this request."""
        try:
            if not request.done:  # a callback may have cancelled it
                action(*arguments)
        except Exception as error:
            if not request.done:
                request.error = error
                self._end(request)

    def _load(self) -> int:
        return sum(len(run.sequence) + run.most_ahead for run in self._active.values())

    def _admit(self) -> None:
        while self._waiting and len(self._active) < self._max_batch:
            request = self._waiting[0]
            sequence, run = request.sequence, request._run
            if run is not None:
                if self._active and (
                    self._load() + len(sequence) + 2 * run.most_ahead > self._budget or self._is_coming(sequence)
                ):
                    return
                self._active[request] = run
                self._alone(request, self._start, request, run)
            self._waiting.popleft()

    def _start(self, request: Request, run: Run) -> None:
        run.require_unchanged()
        if run.finished:
            return self._finish(request, run)
        run.sequence._reuse_prefix()
        if not request.steps:
            run.stats.prompt_tokens = run.sequence._uncached

    def _is_coming(self, sequence: CachedSequence) -> bool:
        """Whether an active request is about to compute a prefix that this sequence could then copy."""
        return any(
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

    def _advance(self, request: Request, run: Run, progress: list[Progress]) -> None:
        while run.has_logits and not run.finished and not request.done:
            progress.append(Progress(request, run.advance()))
            now = time.perf_counter()
            run.spent(now - request._last_step)
            request._last_step = now
        if run.finished:
            self._finish(request, run)

    def _finish(self, request: Request, run: Run) -> None:
        request.result = run.result
        self._end(request)

    def _set_aside(self, request: Request) -> None:
        self._waiting.appendleft(request)
        del self._active[request]
        self._left_behind += len(request.sequence)
        request.sequence._give_up_row()

    def _end(self, request: Request) -> None:
        request._run = None
        self._open.pop(request.sequence, None)
        if self._active.pop(request, None):
            self._left_behind += len(request.sequence)
        if request._owns_sequence:
            request.sequence.close()
