"""Fits any sampler to the decoding loops of Whisper and Parakeet."""

from collections.abc import Iterable
from typing import Any

from genloop.arrays import Logits, Tokens
from genloop.sampling.sampler import Chooser, Processor, process
from genloop.sampling.stateful import AnySampler, StatefulSampler, checked_choice, first_state


def with_processors(processors: Iterable[Processor], sampler: AnySampler) -> AnySampler:
    chain = tuple(processors)
    if isinstance(sampler, StatefulSampler):
        return _AfterProcessors(chain, sampler)

    def choose(tokens: Tokens, logits: Logits) -> Any:
        return sampler(tokens, process(chain, tokens, logits))

    return choose


class _AfterProcessors(StatefulSampler):
    def __init__(self, processors: tuple[Processor, ...], sampler: StatefulSampler) -> None:
        self._processors = processors
        self._sampler = sampler

    def __repr__(self) -> str:
        return repr(self._sampler)

    def start(self, tokens: Tokens) -> Any:
        return first_state(self._sampler, tokens)

    def choose(self, tokens: Tokens, logits: Logits, state: Any) -> tuple[Any, Any]:
        return checked_choice(self._sampler, tokens, process(self._processors, tokens, logits), state)


def carrying_state(sampler: AnySampler | None) -> Chooser | None:
    """For a loop that has no sequence to keep a sampler's states, and never goes back."""
    if not isinstance(sampler, StatefulSampler):
        return sampler
    latest: list[Any] = []  # the state, once there is one

    def choose(tokens: Tokens, logits: Logits) -> Any:
        state = latest.pop() if latest else first_state(sampler, tokens)
        token, state = checked_choice(sampler, tokens, logits, state)
        latest.append(state)
        return token

    return choose
