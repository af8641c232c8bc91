"""Runs logits processors before any sampler, for the decoding loops of Whisper and Parakeet."""

from collections.abc import Iterable
from typing import Any

from genloop.arrays import Logits, Tokens
from genloop.sampling.sampler import Chooser, Processor, process


def with_processors(processors: Iterable[Processor], sampler: Chooser) -> Chooser:
    chain = tuple(processors)

    def choose(tokens: Tokens, logits: Logits) -> Any:
        return sampler(tokens, process(chain, tokens, logits))

    return choose
