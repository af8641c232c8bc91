"""Samplers that remember something. The sequence keeps their states, so a rewind or fork needs no notice."""

import copy
import os
import reprlib
from abc import ABC, abstractmethod
from collections.abc import MutableMapping, MutableSequence, MutableSet
from typing import Any, Self

import numpy as np

from genloop import arguments
from genloop.arrays import Logits, Tokens
from genloop.core.state import SequenceState
from genloop.errors import InputError
from genloop.sampling.bitmask import Bitmask, only_token
from genloop.sampling.sampler import Chooser, current_step


class StatefulSampler(ABC):
    """A sampler that keeps what it remembers in a state, and not on `self`. A state is any immutable value.

    The sequence keeps the state after each token that this sampler chose, so states follow a rewind, a fork, a rejected
    draft and each prompt of a batch.
    """

    _state_key: object  # under which sequences keep its states. Its spawned copies have the same
    _numbers: "_RandomNumbers"

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        sampler = super().__new__(cls)
        # Here, since a subclass may not call `__init__`, and may be a frozen dataclass.
        vars(sampler).update(_state_key=object(), _numbers=_RandomNumbers(None), _seed=None)
        return sampler

    @arguments.explains_options
    def __init__(self, seed: int | None = None) -> None:
        self.seed = seed

    def __repr__(self) -> str:
        return arguments.as_call(self, seed=self.seed)

    def start(self, tokens: Tokens) -> Any:
        """The state for the first choice, on a sequence that has none of this sampler's."""
        return None

    @abstractmethod
    def choose(self, tokens: Tokens, logits: Logits, state: Any) -> tuple[int | np.integer[Any], Any]:
        """The next token, and the state after it. `logits` [vocab] may be edited."""

    @property
    def seed(self) -> int | None:
        """Setting it starts that seed's stream from its beginning."""
        return self._seed

    @seed.setter
    def seed(self, seed: int | None) -> None:
        self._seed = None if seed is None else arguments.integer("seed", seed, least=0)
        self._numbers = _RandomNumbers(self._seed)

    @property
    def rng(self) -> np.random.Generator:
        """Its random numbers. A step that fails gives back what it drew; a rewind does not, so a retry differs."""
        if self._numbers.seed != self.seed:  # a subclass has a `seed` of its own, such as a dataclass's field
            vars(self)["_numbers"] = _RandomNumbers(self.seed)
        return self._numbers.generator()

    def spawn(self, index: int) -> Self:
        """The same sampler with a stream of random numbers of its own, made from the seed and `index`."""
        index = arguments.integer("index", index, least=0)
        twin: Self = copy.copy(self)
        vars(twin)["_numbers"] = _RandomNumbers(self.seed, index)
        return twin


AnySampler = Chooser | StatefulSampler


class _RandomNumbers:
    """A generator that a failed step can put back. Without a seed, no two processes get the same numbers."""

    def __init__(self, seed: int | None, *stream: int) -> None:
        self.seed = seed
        self._generator = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=stream))
        self._process = os.getpid()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_process": None}

    def generator(self) -> np.random.Generator:
        if self.seed is not None:
            journal = current_step.journal
            if journal is not None and self not in journal:
                journal[self] = self._generator.bit_generator.state
        elif self._process != os.getpid():  # after a fork or a pickle
            self._generator = np.random.default_rng()
            self._process = os.getpid()
        return self._generator

    def rewind(self, position: Any) -> None:
        self._generator.bit_generator.state = position


class StatefulStep:
    """One step of a `StatefulSampler` on a sequence, in the form of a plain sampler."""

    def __init__(self, sampler: StatefulSampler, sequence: SequenceState, allowed: Bitmask | None = None) -> None:
        self.on_device = getattr(sampler, "on_device", False)
        self._sampler = sampler
        self._key = sampler._state_key  # noqa: SLF001
        self._sequence = sequence
        self._forced = None if allowed is None else only_token(allowed)
        self._next_state: Any = None

    def __call__(self, tokens: Tokens, logits: Logits) -> Any:
        if self._forced is not None:
            return self._forced
        sampler = self._sampler
        _ = sampler.rng  # notes its position, also for a sampler that holds the generator under another name
        kept = self._sequence.sampler_state(self._key)
        state = first_state(sampler, tokens) if kept is None else kept.value
        token, self._next_state = checked_choice(sampler, tokens, logits, state)
        return token

    def keep_state(self) -> None:
        """Once the token has been appended."""
        if self._forced is None:
            self._sequence.keep_sampler_state(self._key, self._next_state)


def first_state(sampler: StatefulSampler, tokens: Tokens) -> Any:
    return _immutable(sampler, "start", sampler.start(tokens))


def checked_choice(sampler: StatefulSampler, tokens: Tokens, logits: Logits, state: Any) -> tuple[Any, Any]:
    """The token, which is still unchecked, and the next state."""
    answer: Any = sampler.choose(tokens, logits, state)
    if not isinstance(answer, tuple) or len(answer) != 2:
        raise InputError(
            f"{type(sampler).__name__}.choose returned {reprlib.repr(answer)}. "
            "It must return a pair: the token id, and the next state."
        )
    return answer[0], _immutable(sampler, "choose", answer[1])


def _immutable(sampler: StatefulSampler, method: str, state: Any) -> Any:
    """A state that changed in place would also change at every earlier position, and in every fork."""
    if isinstance(state, np.ndarray):
        state = state.copy()  # it may be a view of the tokens or the logits
        state.flags.writeable = False
    elif isinstance(state, MutableSequence | MutableMapping | MutableSet):
        raise InputError(
            f"{type(sampler).__name__}.{method} returned a {type(state).__name__} as its state, and a rewind could not "
            "undo changes to that. Use an immutable value, such as a number, a tuple or a frozen dataclass."
        )
    return state
