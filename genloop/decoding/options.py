"""The options of one generation, checked before anything changes."""

from collections.abc import Iterable

from genloop import arguments
from genloop.errors import InputError
from genloop.sampling.sampler import Chooser
from genloop.text.stops import stop_strings


class Options:
    @arguments.explains_options
    def __init__(
        self,
        *,
        max_tokens: int = 256,
        min_tokens: int = 0,
        sampler: Chooser | None = None,
        stop: str | Iterable[str] = (),
    ) -> None:
        self.max_tokens = arguments.integer("max_tokens", max_tokens, least=0)
        self.min_tokens = arguments.integer("min_tokens", min_tokens, least=0)
        if self.min_tokens > self.max_tokens:
            raise InputError(f"min_tokens ({min_tokens}) is above max_tokens ({max_tokens}). Raise max_tokens.")
        if sampler is not None and (not callable(sampler) or isinstance(sampler, type)):
            raise InputError(f"sampler must be a callable (tokens, logits) -> id, such as Sampler(), not {sampler!r}.")
        self.sampler = sampler
        self.stop = stop_strings(stop)
