"""The public face of continuous batching."""

import copy
from collections.abc import Iterable, Iterator
from typing import Any, Protocol

from genloop import arguments
from genloop.core.content import Content
from genloop.core.context import Context
from genloop.core.sequence import CachedSequence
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

    @arguments.explains_options
    def __init__(self, model: _Model, max_batch: int = 8, cache_bytes: int | None = None) -> None:
        if not isinstance(getattr(model, "_context", None), Context) or isinstance(model, CachedSequence):
            raise InputError(f"Engine takes a model from genloop.load(), not {type(model).__name__}.")
        self._model = model
        self.max_batch = arguments.integer("max_batch", max_batch, least=1)
        if cache_bytes is None:
            cache_bytes = max(model._context.device.free_bytes() // 2, 1)
        self.cache_bytes = arguments.integer("cache_bytes", cache_bytes, least=1)
        self._scheduler = Scheduler(model._context, self.max_batch, self.cache_bytes)

    @property
    def pending(self) -> int:
        """How many requests are waiting or running."""
        return len(self._scheduler)

    def submit(self, prompt: Content | Sequence, **options: Any) -> Request:
        """Queues a prompt, or a Sequence to continue. The options are those of `Sequence.generate`, checked now."""
        return self._submit(prompt, Options(**options))

    def _submit(self, prompt: Content | Sequence, options: Options) -> Request:
        if not isinstance(prompt, CachedSequence):
            return self._scheduler.add(self._model._prompted(prompt), options, owned=True)
        if prompt._context is not self._model._context:
            raise InputError("This sequence belongs to another model. Submit its tokens instead.")
        return self._scheduler.add(prompt, options, owned=False)

    def step(self) -> list[Progress]:
        """Runs one pass, and returns the tokens that came of it. There may be none, while prompts are being read."""
        return self._scheduler.step()

    def run(self) -> Iterator[Progress]:
        """Steps until nothing is pending."""
        while self.pending:
            yield from self.step()

    def cancel(self, request: Request) -> None:
        """Ends a request. The tokens that it has are kept."""
        if not isinstance(request, Request):
            raise InputError(f"cancel takes what submit returned, not {type(request).__name__}.")
        self._scheduler.cancel(request)


def generate_all(engine: Engine, prompts: Iterable[Content | Sequence], options: Options) -> list[Generation]:
    """If a prompt fails, the others still finish. Its error is then raised, with their Generations as `.results`."""
    requests = []
    for index, prompt in enumerate(arguments.items("prompts", prompts, "prompts")):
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
