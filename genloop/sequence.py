"""The public Sequence: the cached state, and the loops that run on it."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

from genloop import arguments
from genloop.core.context import Context
from genloop.core.state import CachedSequence
from genloop.decoding.options import Options
from genloop.decoding.results import Generation
from genloop.decoding.run import Run
from genloop.decoding.stream import Stream
from genloop.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from genloop.core.saving import Identity


class Sequence(CachedSequence):
    """A run of tokens. After any mix of operations, its logits equal those of a fresh run over its tokens."""

    def __init__(self, context: Context, tokenizer: Tokenizer, identity: Callable[[], "Identity"]) -> None:
        super().__init__(context, tokenizer)
        self._identity = identity

    def _empty_twin(self) -> Self:
        return type(self)(self._context, self._tokenizer, self._identity)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the tokens and their cache to one file, atomically, for `model.restore`."""
        from genloop.core.saving import save

        save(self, arguments.path("path", path), self._identity())

    def stream(self, max_tokens: int = 256, **options: Any) -> Stream:
        """Generates a token for each step that is read. The options are those of `generate`, checked now."""
        return Stream(Run(self, Options(max_tokens=max_tokens, **options)))

    def generate(self, max_tokens: int = 256, **options: Any) -> Generation:
        """Appends tokens until an end token, a stop, `max_tokens` or the end of the context.

        Options:
            min_tokens: no end token is chosen, and no stop counts, before this many tokens.
            sampler: any callable `(tokens, logits) -> id`. Without one, decoding is greedy.
            stop: a string, a token id, a callable `(tokens) -> bool` that is asked after each token, or several.
            constraint: a `JsonSchema`, `Regex`, `Choice` or `Grammar`.
            drafter: any object with `.propose(tokens, limit) -> ids`. It changes the speed, never the output.
            draft_tokens: a fixed draft length. Without one, the length adapts.
        """
        return self.stream(max_tokens, **options).finish()
