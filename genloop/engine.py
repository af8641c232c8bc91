"""The public face of continuous batching. decoding/scheduler.py does the work."""

import enum
import functools
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NoReturn, Unpack, cast

from genloop import arguments
from genloop.batched import new_job
from genloop.chat import Chat, ReplyOptions, start_reply
from genloop.chat.last_reply import LastReply
from genloop.core.content import Content
from genloop.decoding.options import GenerationOptions, Options
from genloop.decoding.results import Generation, Step
from genloop.decoding.scheduler import Job, Scheduler, default_cache_bytes
from genloop.errors import InputError
from genloop.model import Model, parts_of, sequence_for_prompt
from genloop.sequence import Sequence, state_of


class Request:
    """A submitted generation. Once `done`, it has a `result`, an `error`, or was `cancelled`."""

    def __init__(self, job: Job, sequence: Sequence, finish_run: "weakref.WeakMethod[Callable[[], None]]") -> None:
        self._job = job
        self._finish_run = finish_run  # the engine's `_finish_kept_run`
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
        finish_run = self._finish_run()  # None if the engine has gone
        if finish_run and not self._job.done:
            finish_run()
        return self._job.outcome if self.done else None

    def _catch_up(self) -> None:
        catch_up = self._job.state.catch_up
        if catch_up and not self._job.done:
            catch_up()


@dataclass(frozen=True, slots=True)
class Progress:
    request: Request
    step: Step


class _UnloopedRun(enum.Enum):
    """`Engine.run` is lazy, but a call that nobody loops over must still run the requests. This tracks such a call."""

    NONE = enum.auto()
    KEPT = enum.auto()  # its iterator exists, so a loop may yet begin. Only reading a result forces the run
    DROPPED = enum.auto()  # its iterator has gone. Any use of the engine, a request or its sequence forces the run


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
        self._context = context
        self.max_batch = max_batch
        self.cache_bytes = default_cache_bytes(context) if cache_bytes is None else cache_bytes
        self._scheduler = Scheduler(context)
        self._unread: deque[Progress] = deque()  # what a loop over `run` has not taken yet
        self._unlooped_run = _UnloopedRun.NONE
        self._replies: dict[Job, LastReply] = {}  # of the chats whose messages have yet to be finished

    def __repr__(self) -> str:
        return f"<Engine with {len(self._scheduler)} pending, up to {self.max_batch} in a pass>"

    def __reduce__(self) -> NoReturn:
        raise InputError("An engine cannot be pickled or copied. Make another for the model. Load it in each process.")

    @property
    def pending(self) -> int:
        """How many requests are waiting or running."""
        self._catch_up()
        return len(self._scheduler)

    def submit(self, prompt: Content | Sequence | Chat, **options: Unpack[ReplyOptions]) -> Request:
        """Queues a prompt, a Sequence to continue, or a Chat's `reply`.

        The options are those of `Sequence.generate`, checked now. For a chat, also `prefill`.
        """
        if isinstance(prompt, Chat):
            return self._submit_chat(prompt, options)
        if "prefill" in options:
            raise InputError("prefill is for a Chat. Put the words at the end of this prompt instead.")
        checked = Options(**cast(GenerationOptions, options))
        self._catch_up()
        self._context.require_running()
        new_sequence = functools.partial(sequence_for_prompt, self._model)
        return self._queue(*new_job(self._context, new_sequence, prompt, checked))

    def step(self) -> list[Progress]:
        """Runs one pass, and returns the tokens that came of it. There may be none, while prompts are being read."""
        self._context.require_running()
        self._catch_up()
        self._unlooped_run = _UnloopedRun.NONE
        self._step()
        progress = list(self._unread)
        self._unread.clear()
        return progress

    def run(self) -> Iterator[Progress]:
        """Steps until nothing is pending. A loop over it gets each token as it comes.

        Without a loop, the requests finish when a result is next read. If what this returns is not kept, any use of
        the requests, their sequences or the engine does that.
        """
        self._context.require_running()
        self._set_unlooped_run(_UnloopedRun.KEPT)
        return _Running(self._next_progress, self._set_unlooped_run)

    def cancel(self, request: Request) -> None:
        """Ends a request. The tokens that it has are kept."""
        if not isinstance(request, Request):
            raise InputError(f"cancel takes what submit returned, not {type(request).__name__}.")
        self._catch_up()
        if not self._scheduler.cancel(state_of(request.sequence), request) and not request.done:
            raise InputError("This request belongs to another engine. Cancel it there.")
        self._show_replies()

    def _queue(self, job: Job, sequence: Sequence) -> Request:
        request = Request(job, sequence, weakref.WeakMethod(self._finish_kept_run))
        self._scheduler.add(job, request)
        return request

    def _submit_chat(self, chat: Chat, options: ReplyOptions) -> Request:
        if chat.model is not self._model:
            raise InputError("This chat belongs to another model. Submit it to an engine of that one.")
        self._catch_up()
        if state_of(chat.sequence) in self._scheduler.states:
            raise _still_queued()
        reply = start_reply(chat, options)
        assert reply.run
        job = Job(reply.run, owns_state=False)
        request = self._queue(job, chat.sequence)
        self._replies[job] = reply
        reply.refuse_changes = functools.partial(_refuse_while_queued, weakref.ref(self), job)
        return request

    def _step(self) -> None:
        self._unread += self._scheduler.step(self.max_batch, self.cache_bytes, Progress)
        self._show_replies()

    def _show_replies(self) -> None:
        """A chat's `messages` catch up when they are read, but its user may hold the list or a message already."""
        for job in [job for job in list(self._replies) if job.done]:
            if reply := self._replies.pop(job, None):
                reply.show_steps()

    def _next_progress(self) -> Progress:
        while not self._unread:
            self._context.require_running()
            if not self._scheduler.has_work:
                raise StopIteration
            self._step()
        return self._unread.popleft()

    def _set_unlooped_run(self, status: _UnloopedRun) -> None:
        self._unlooped_run = status
        for state in self._scheduler.states:
            state.catch_up = self._catch_up if status is _UnloopedRun.DROPPED else None

    def _finish_kept_run(self) -> None:
        """The tokens stay in `_unread`, since a loop over the iterator may still come."""
        if self._unlooped_run is _UnloopedRun.KEPT:
            self._unlooped_run = _UnloopedRun.NONE
            while len(self._scheduler):
                self._step()

    def _catch_up(self) -> None:
        if self._unlooped_run is _UnloopedRun.DROPPED:
            self._set_unlooped_run(_UnloopedRun.NONE)
            while self._scheduler.has_work:
                self._step()  # on a closed model, that ends each request with the error
                self._unread.clear()


def _refuse_while_queued(engine: "weakref.ref[Engine]", job: Job) -> None:
    if not job.done and engine() is not None:
        raise _still_queued()


def _still_queued() -> InputError:
    return InputError("This chat's reply is still in an engine. Wait for its request, cancel it, or use chat.fork().")


class _Running(Iterator[Progress]):
    """What `Engine.run` returns. It tells the engine whether anyone loops over it."""

    def __init__(self, next_progress: Callable[[], Progress], set_status: Callable[[_UnloopedRun], None]) -> None:
        self._next_progress = next_progress
        self._set_status = set_status
        self._is_used = False

    def __repr__(self) -> str:
        return "<Engine.run(): loop over it, or pass it to list(), to run the requests>"

    def __next__(self) -> Progress:
        self._mark_used()
        return self._next_progress()

    def close(self) -> None:
        """Leaves the requests where they are."""
        self._mark_used()

    def __del__(self) -> None:
        # The work is not done here: a finalizer swallows Ctrl-C, and may be called in the middle of a pass.
        if not self._is_used:
            self._set_status(_UnloopedRun.DROPPED)

    def _mark_used(self) -> None:
        if not self._is_used:
            self._set_status(_UnloopedRun.NONE)
            self._is_used = True
