"""The public face of continuous batching. decoding/scheduler.py does the work."""

import weakref
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

from genloop import arguments
from genloop.core.content import Content
from genloop.decoding.options import Options
from genloop.decoding.results import Generation, Step
from genloop.decoding.scheduler import Job, Scheduler, default_cache_bytes
from genloop.errors import InputError
from genloop.model import Model, new_job, parts_of
from genloop.sequence import Sequence, state_of


class Request:
    """A submitted generation. Once `done`, it has a `result`, an `error`, or was `cancelled`."""

    def __init__(self, job: Job, sequence: Sequence, on_result: "weakref.WeakMethod[Callable[[], None]]") -> None:
        self._job = job
        self._on_result = on_result  # tells the engine that a result is asked for
        self.sequence = sequence

    def __repr__(self) -> str:
        if not self.done:
            status = "open"
        elif self.cancelled:
            status = "cancelled"
        else:
            status = "failed" if self.error else "finished"
        return f"<Request, {status}, with {len(self.steps)} new tokens>"

    @property
    def done(self) -> bool:
        self._catch_up()
        return self._job.done

    @property
    def result(self) -> Generation | None:
        outcome = self._outcome()
        return outcome if isinstance(outcome, Generation) else None

    @property
    def error(self) -> Exception | None:
        outcome = self._outcome()
        return outcome if isinstance(outcome, Exception) else None

    @property
    def cancelled(self) -> bool:
        return self.done and self._job.outcome is None

    @property
    def steps(self) -> list[Step]:
        self._catch_up()
        return self._job.steps

    @property
    def text(self) -> str:
        self._outcome()
        return "".join(step.text for step in self.steps)

    def _outcome(self) -> Generation | Exception | None:
        on_result = self._on_result()
        if on_result and not self._job.done:
            on_result()
        return self._job.outcome if self.done else None

    def _catch_up(self) -> None:
        catch_up = self._job.state.catch_up
        if catch_up and not self._job.done:
            catch_up()


@dataclass(frozen=True, slots=True)
class Progress:
    request: Request
    step: Step


class Engine:
    """Generates for many requests at once. They join and leave at any step, and each gets what it would get alone.

    `cache_bytes` bounds the cache of the running requests; by default it is half of the memory that is free now.
    """

    max_batch = arguments.Checked(arguments.integer_from(1))
    cache_bytes = arguments.Checked(arguments.integer_from(1))

    @arguments.explains_options
    def __init__(self, model: Model, max_batch: int = 8, cache_bytes: int | None = None) -> None:
        if not isinstance(model, Model):
            raise InputError(f"Engine takes a model from genloop.load(), not {type(model).__name__}.")
        context = parts_of(model).context
        self._model = model
        self.max_batch = max_batch
        self.cache_bytes = default_cache_bytes(context) if cache_bytes is None else cache_bytes
        self._scheduler = Scheduler(context)
        self._unread: deque[Progress] = deque()  # what a loop over `run` has not taken yet
        self._is_run_unread = False  # `run` was called, and no loop over it has begun
        self._owes_run = False  # and none can begin, since its iterator has been dropped

    def __reduce__(self) -> NoReturn:
        raise InputError("An engine cannot be pickled or copied. Make another for the model. Load it in each process.")

    @property
    def pending(self) -> int:
        """How many requests are waiting or running."""
        self._catch_up()
        return len(self._scheduler)

    def submit(self, prompt: Content | Sequence, **options: Any) -> Request:
        """Queues a prompt, or a Sequence to continue. The options are those of `Sequence.generate`, checked now."""
        checked = Options(**options)
        self._catch_up()
        job, sequence = new_job(self._model, prompt, checked)
        request = Request(job, sequence, weakref.WeakMethod(self._run_if_promised))
        self._scheduler.add(job, request)
        return request

    def step(self) -> list[Progress]:
        """Runs one pass, and returns the tokens that came of it. There may be none, while prompts are being read."""
        self._catch_up()
        self._step()
        progress = list(self._unread)
        self._unread.clear()
        return progress

    def run(self) -> Iterator[Progress]:
        """Steps until nothing is pending. A loop over it gets each token as it comes.

        Without a loop, the requests finish when a result is next read. If what this returns is not kept, any use of
        the requests, their sequences or the engine does that.
        """
        self._is_run_unread = True
        return _Running(self._next_progress, self._end_run)

    def cancel(self, request: Request) -> None:
        """Ends a request. The tokens that it has are kept."""
        if not isinstance(request, Request):
            raise InputError(f"cancel takes what submit returned, not {type(request).__name__}.")
        self._catch_up()
        if not self._scheduler.cancel(state_of(request.sequence), request) and not request.done:
            raise InputError("This request belongs to another engine. Cancel it there.")

    def _step(self) -> None:
        self._is_run_unread = False
        steps = self._scheduler.step(self.max_batch, self.cache_bytes)
        self._unread += [Progress(request, step) for request, step in steps]

    def _next_progress(self) -> Progress:
        self._is_run_unread = False
        while not self._unread:
            if not self._scheduler.has_work:
                raise StopIteration
            self._step()
        return self._unread.popleft()

    def _run_if_promised(self) -> None:
        """A later loop over `run` still gets the tokens."""
        if self._is_run_unread and not self._owes_run:
            while len(self._scheduler):
                self._step()

    def _end_run(self, was_ignored: bool) -> None:
        self._is_run_unread = False
        if was_ignored:
            self._owe_run(True)

    def _owe_run(self, is_owed: bool) -> None:
        self._owes_run = is_owed
        for state in self._scheduler.states:
            state.catch_up = self._catch_up if is_owed else None

    def _catch_up(self) -> None:
        if self._owes_run:
            self._owe_run(False)
            while self._scheduler.has_work:
                self.step()


class _Running(Iterator[Progress]):
    """What `Engine.run` returns."""

    def __init__(self, next_progress: Callable[[], Progress], on_end: Callable[[bool], None]) -> None:
        self._next_progress = next_progress
        self._on_end = on_end
        self._is_read = False

    def __repr__(self) -> str:
        return "<Engine.run(): loop over it, or pass it to list(), to run the requests>"

    def __next__(self) -> Progress:
        self._is_read = True
        return self._next_progress()

    def close(self) -> None:
        """Leaves the requests where they are."""
        self._is_read = True
        self._on_end(False)

    def __del__(self) -> None:
        # The work is not done here: a finalizer swallows Ctrl-C, and may be called in the middle of a pass.
        if not self._is_read:
            self._on_end(True)
