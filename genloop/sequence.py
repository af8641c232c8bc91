"""The public Sequence: the cached state, and the loops that run on it."""

from typing import Any

from genloop.core.sequence import CachedSequence
from genloop.decoding.options import Options
from genloop.decoding.results import Generation
from genloop.decoding.run import Run
from genloop.decoding.stream import Stream


class Sequence(CachedSequence):
    """A run of tokens. After any mix of operations, its logits equal those of a fresh run over its tokens."""

    def stream(self, max_tokens: int = 256, **options: Any) -> Stream:
        """Generates a token for each step that is read. The options are those of `generate`, checked now."""
        return Stream(Run(self, Options(max_tokens=max_tokens, **options)))

    def generate(self, max_tokens: int = 256, **options: Any) -> Generation:
        """Appends tokens until an end token, a stop string, `max_tokens` or the end of the context.

        Options:
            min_tokens: no end token is chosen, and no stop string counts, before this many tokens.
            sampler: any callable `(tokens, logits) -> id`. Without one, decoding is greedy.
            stop: a string, or several.
        """
        return self.stream(max_tokens, **options).finish()
