"""The public face of continuous batching."""

import copy
import numbers
import reprlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

from genloop import arguments
from genloop.core.content import Content
from genloop.core.context import Context
from genloop.core.state import CachedSequence
from genloop.decoding.options import Options
from genloop.decoding.results import Generation
from genloop.decoding.scheduler import Progress, Request, Scheduler
from genloop.errors import InputError
from genloop.sampling.sampler import Sampler
from genloop.sequence import Sequence


class _Model(Protocol):
    _context: Context

    def _prompted(self, prompt: Content) -> Sequence: ...


class Engine:
    """Generates for many requests at once. They join and leave at any step, and each gets what it would get alone.

    `cache_bytes` bounds the cache of the running requests; by default it is half of the memory that is free now.
    """

    max_batch = arguments.Checked(arguments.integer_from(1))
    cache_bytes = arguments.Checked(arguments.integer_from(1))

    @arguments.explains_options
    def __init__(self, model: _Model, max_batch: int = 8, cache_bytes: int | None = None) -> None:
        if not isinstance(getattr(model, "_context", None), Context) or isinstance(model, CachedSequence):
            raise InputError(f"Engine takes a model from genloop.load(), not {type(model).__name__}.")
        self._model = model
        self.max_batch = max_batch
        if cache_bytes is None:
            cache_bytes = max(model._context.device.free_bytes() // 2, 1)
        self.cache_bytes = cache_bytes
        self._scheduler = Scheduler(model._context)
        self._unread: deque[Progress] = deque()  # what a loop over `run` has not taken yet
        self._owes_run = False

    @property
    def pending(self) -> int:
        """How many requests are waiting or running."""
        self._catch_up()
        return len(self._scheduler)

    def submit(self, prompt: Content | Sequence, **options: Any) -> Request:
        """Queues a prompt, or a Sequence to continue. The options are those of `Sequence.generate`, checked now."""
        return self._submit(prompt, Options(**options))

    def _submit(self, prompt: Content | Sequence, options: Options) -> Request:
        self._catch_up()
        if not isinstance(prompt, CachedSequence):
            return self._scheduler.add(self._model._prompted(prompt), options, owned=True)
        if prompt._context is not self._model._context:
            raise InputError("This sequence belongs to another model. Submit its tokens instead.")
        return self._scheduler.add(prompt, options, owned=False)

    def step(self) -> list[Progress]:
        """Runs one pass, and returns the tokens that came of it. There may be none, while prompts are being read."""
        self._catch_up()
        self._unread += self._scheduler.step(self.max_batch, self.cache_bytes)
        progress = list(self._unread)
        self._unread.clear()
        return progress

    def run(self) -> Iterator[Progress]:
        """Steps until nothing is pending. A loop over it gets each token as it comes.

        Without a loop, the requests finish as soon as they, their sequences or the engine are next used.
        """
        return _Running(self)

    def _next_progress(self) -> Progress:
        while not self._unread:
            if not self._scheduler.has_work:
                raise StopIteration
            self._unread += self._scheduler.step(self.max_batch, self.cache_bytes)
        return self._unread.popleft()

    def _owe_run(self, is_owed: bool) -> None:
        catch_up: Callable[[], None] | None = self._catch_up if is_owed else None
        self._owes_run = is_owed
        for sequence in self._scheduler.sequences:
            sequence._catch_up = catch_up

    def _catch_up(self) -> None:
        if self._owes_run:
            self._owe_run(False)
            while self._scheduler.has_work:
                self.step()

    def cancel(self, request: Request) -> None:
        """Ends a request. The tokens that it has are kept."""
        if not isinstance(request, Request):
            raise InputError(f"cancel takes what submit returned, not {type(request).__name__}.")
        self._catch_up()
        self._scheduler.cancel(request)


class _Running(Iterator[Progress]):
    """What `Engine.run` returns."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._is_read = False

    def __repr__(self) -> str:
        return "<Engine.run(): loop over it, or pass it to list(), to run the requests>"

    def __next__(self) -> Progress:
        self._is_read = True
        return self._engine._next_progress()

    def close(self) -> None:
        """Leaves the requests where they are."""
        self._is_read = True

    def __del__(self) -> None:
        # The work is not done here: a finalizer swallows Ctrl-C, and may be called in the middle of a pass.
        if not self._is_read:
            self._engine._owe_run(True)


def generate_all(engine: Engine, prompts: Iterable[Content | Sequence], options: Options) -> list[Generation]:
    """If a prompt fails, the others still finish. Its error is then raised, with their Generations as `.results`."""
    members = arguments.items("prompts", prompts, "prompts")
    if any(isinstance(member, numbers.Integral) for member in members):
        ids = [int(member) if isinstance(member, numbers.Integral) else member for member in members]
        raise InputError(
            f"prompts must be a list of prompts, and holds token ids. For one prompt, pass {reprlib.repr([ids])}; "
            f"for prompts of one token each, {reprlib.repr([[each] for each in ids])}."
        )
    requests = []
    for index, prompt in enumerate(members):
        own = copy.copy(options)
        if isinstance(options.sampler, Sampler):
            own.sampler = options.sampler.spawn(index)
        if hasattr(options.drafter, "__copy__"):  # one that follows a history serves one request best
            own.drafter = copy.copy(options.drafter)
        try:
            requests.append(engine._submit(prompt, own))
        except InputError as error:
            raise type(error)(f"Prompt {index}: {error}") from None
    while engine.pending:
        engine.step()
    for index, request in enumerate(requests):
        if request.error:
            request.error.add_note(f"This is prompt {index}. What the others generated is in this error's .results.")
            vars(request.error)["results"] = [each.result for each in requests]
            raise request.error
    return [request.result for request in requests if request.result]
