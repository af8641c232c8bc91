"""Puts processors before any sampler."""

from collections.abc import Iterable
from typing import Any

from genloop.arrays import Logits, Tokens
from genloop.sampling.sampler import Chooser, Processor, process


def processed(processors: Iterable[Processor], sampler: Chooser) -> Chooser:
    chain = tuple(processors)

    def choose(tokens: Tokens, logits: Logits) -> Any:
        return sampler(tokens, process(chain, tokens, logits))

    return choose
