"""`DraftModel`: a smaller model drafts, for several generations in one pass if they ask together."""

import copy
import itertools
import math
import threading
import time
import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from genloop import arguments
from genloop.arrays import Logits, Tokens, shared_length
from genloop.core.content import checked_content
from genloop.core.context import Context
from genloop.core.logits import draft_logits, next_logits
from genloop.core.state import SequenceState
from genloop.decoding.drafts import Draft, DraftRequest
from genloop.drafters.repeats import as_text, confidence, continuation, search
from genloop.errors import InputError, NumericsError
from genloop.executor.conditioning import UNCONDITIONED
from genloop.model import Model, parts_of
from genloop.runtime.device import Rows
from genloop.sampling.sampler import Draws, Sampler, draw, draws_of, weights_of

_IDLE_PROPOSALS = 64  # after which a sequence that no generation has gone on with is dropped
_READ_AHEAD = 3  # repeated tokens in a pass of the draft model, at most
_READ_AHEAD_CHANCE = 0.4  # that such a token is right, at least

# Fitted to SmolLM2-135M drafting for the 1.7B by bench/calibrate.py.
WEIGHTS = (0.24, 0.97, 1.55, -0.66)  # of `likeliest`'s features, in the log-odds that the token is kept
DRAWN_CONFIDENCE = (0.16, 0.78)  # a drawn token is kept with the first, plus the second times the largest probability

Repeat = tuple[int, float]  # a token that the history suggests, and the confidence in that


class DraftModel:
    """Proposes a smaller model's continuation, for as long as that pays. It must have the same tokenizer.

    It takes the likeliest tokens. For an acceptance rule other than "match" it draws them with the `Sampler`'s
    settings, and gives their `probs`. Where the history repeats, one pass of the smaller model gives several tokens.
    """

    def __init__(self, model: Model) -> None:
        if not isinstance(model, Model):
            raise InputError(f"DraftModel takes a model from genloop.load(), not {type(model).__name__}.")
        self.model = model
        self._parts = parts_of(model)
        # An encoder-decoder has to wait for the source of the sequence that it drafts for.
        self._conditioning = UNCONDITIONED if "encoder" in model.stages else self._parts.conditioning_builder.make()
        self.target_vocab_size = model.vocab_size  # the two models may pad their vocabularies differently
        self._sampler: Sampler | None = None  # for `propose`
        self._followers: list[_Follower] = []
        self._proposals = 0
        self._shared = _SHARED.setdefault(model, _Shared())

    def __repr__(self) -> str:
        return arguments.as_call(self, self.model)

    def __copy__(self) -> Self:
        return self.spawn()

    def spawn(self) -> Self:
        return type(self)(self.model)

    @property
    def batch_key(self) -> Hashable:
        return self._shared

    def start_run(self, context: Context, state: SequenceState) -> None:
        """Checks the target's vocabulary, and takes over its source if this is an encoder-decoder."""
        ours = self._parts.tokenizer
        theirs = context.tokenizer
        if ours.fingerprint != theirs.fingerprint:
            raise InputError(
                f"The draft model's vocabulary ({ours.backend.get_vocab_size()} tokens) is not the model's "
                f"({theirs.backend.get_vocab_size()} tokens). Draft with a model of the same family, or PromptLookup()."
            )
        self.target_vocab_size = context.vocab_size
        if "encoder" in self.model.stages:
            encoded = state.conditioning.encoder_output
            with self._shared.lock:
                self._conditioning = self._parts.conditioning_builder.make(source=encoded.source if encoded else None)
                self._followers = []

    def start(self, sampler: Any) -> None:
        """From now on `propose` draws with this sampler's settings, if it is a `Sampler` that draws."""
        self._sampler = _with_own_draws(sampler) if isinstance(sampler, Sampler) and sampler.temperature else None

    def propose(self, tokens: ArrayLike, limit: int) -> Draft:
        request = DraftRequest(self, np.asarray(tokens, np.int64), limit, self._sampler, lambda *_: True)
        return self.propose_batch([request])[0]

    def propose_batch(self, requests: Sequence[DraftRequest]) -> list[Draft]:
        with self._shared.lock:
            chains = [_Chain(request, self.model, request.drafter.target_vocab_size) for request in requests]
            growing = [chain for chain in chains if chain.room > 0]
            by_drafter: dict[DraftModel, list[_Chain]] = {}
            for chain in growing:
                by_drafter.setdefault(chain.request.drafter, []).append(chain)
            for drafter, own in by_drafter.items():
                states = drafter.states_for([chain.request.tokens for chain in own])
                for chain, state in zip(own, states, strict=True):
                    chain.state = state
            while growing:
                self._step(growing)
                share = self._shared.pass_seconds / len(growing)
                growing = [chain for chain in growing if chain.room and chain.request.wants_more(chain.sureness, share)]
            return [chain.draft() for chain in chains]

    def states_for(self, histories: list[Tokens]) -> list[SequenceState]:
        """A sequence of the draft model for each history, holding just that. Each keeps what it has cached."""
        context = self._parts.context
        self._proposals += 1
        free = [each for each in self._followers if self._proposals - each.last_used <= _IDLE_PROPOSALS]
        free += [_Follower(context.new_state(self._conditioning)) for _ in range(len(histories) - len(free))]
        self._followers = list(free)
        chosen: dict[int, _Follower] = {}
        # Those that go on from their last proposal choose first. A new or rewound history takes what is left.
        for index, history in enumerate(histories):
            leading = [each for each in free if 0 < each.length <= shared_length(each.state.history(), history)]
            if leading:
                chosen[index] = max(leading, key=lambda each: each.length)
                free.remove(chosen[index])
        for index, history in enumerate(histories):
            if index not in chosen:
                chosen[index] = free.pop(
                    int(np.argmax([shared_length(each.state.history(), history) for each in free]))
                )
            follower = chosen[index]
            state = follower.state
            state.truncate(shared_length(state.history(), history))
            state.extend(checked_content(context, state, history[state.length :]))
            follower.length = len(history)
            follower.last_used = self._proposals
        return [chosen[index].state for index in range(len(histories))]

    def _step(self, chains: list["_Chain"]) -> None:
        """One pass. It adds a token to each chain, and more where the model agrees with the repeats that it read."""
        context = self._parts.context
        started = time.perf_counter()
        is_decoding = all(chain.state.uncached <= 2 for chain in chains)
        repeats = [chain.repeats() for chain in chains]
        # In a batch no row is free, and where a pass's size changes its rounding, a seed must still fix the draws.
        may_read_ahead = len(chains) == 1 and context.is_invariant(chains[0].state)
        ahead = [_likely_part(each) if may_read_ahead else [] for each in repeats]
        blocks: Sequence[Rows]
        if len(chains) == 1 and not ahead[0]:
            blocks = [next_logits(context, chains[0].state)[None]]
        else:
            blocks = draft_logits(context, [chain.state for chain in chains], ahead)
        for chain, rows, suggested in zip(chains, blocks, repeats, strict=True):
            for logits, repeat in zip(context.device.to_host(rows, copy=False), [*suggested, None], strict=False):
                chain.add(logits, repeat)
                if repeat is None or not chain.reads_on(repeat[0]):
                    break
        if is_decoding:
            self._shared.add_pass(time.perf_counter() - started)


@dataclass(eq=False)
class _Follower:
    """A sequence of the draft model, which follows one generation."""

    state: SequenceState
    length: int = 0  # of the history that it last drafted for
    last_used: int = 0  # the number of that proposal


class _Shared:
    """What the drafters of one model have in common, since any of them may draft for the others."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.pass_seconds = 0.0  # a running estimate

    def add_pass(self, seconds: float) -> None:
        """One stall must not stop the drafting, so a pass counts for at most twice the estimate."""
        estimate = self.pass_seconds or seconds
        self.pass_seconds = 0.8 * estimate + 0.2 * min(seconds, 2 * estimate)


_SHARED = weakref.WeakKeyDictionary[Model, _Shared]()


class _Chain:
    """One request's draft, as it grows."""

    state: SequenceState  # holds the history and the draft

    def __init__(self, request: DraftRequest, model: Model, vocab_size: int) -> None:
        history = request.tokens
        self.request = request
        self.tokens: list[int] = []
        self.sureness: list[float] = []
        self.room = min(request.limit, model.context_length - len(history))
        if not len(history) or history.max() >= model.vocab_size:
            self.room = 0
        self._probs: list[NDArray[np.float32]] = []
        self._eos_ids = model.eos_ids
        self._vocab_size = vocab_size  # the target's
        self._draws = None if request.seed is None else Draws(request.seed)

    def draft(self) -> Draft:
        return Draft(self.tokens, probs=np.stack(self._probs) if self._probs else None, confidence=self.sureness)

    def repeats(self) -> list[Repeat]:
        return repeats_after(self.state.history(), min(_READ_AHEAD + 1, self.room))

    def reads_on(self, read_ahead: int) -> bool:
        """Whether to use the row after a token that was read ahead. A draft that must repeat ends as in a batch."""
        if not self.room or self.tokens[-1] != read_ahead:
            return False
        return self.request.seed is None or self.request.wants_more(self.sureness, 0.0)

    def add(self, logits: Logits, repeat: Repeat | None) -> None:
        """Chooses a token from the draft model's logits [its vocab]."""
        logits = logits[: self._vocab_size]
        if self.request.sampler is None:
            token, features = likeliest(logits, repeat)
            sureness = confidence(features, WEIGHTS)
        else:
            try:
                token, sureness = self._drawn(self.request.sampler, logits)
            except NumericsError:  # the processors leave nothing here, but the model may never come here
                self.room = 0
                return
        self.state.append(token)
        self.tokens.append(token)
        self.sureness.append(sureness)
        self.room = 0 if token in self._eos_ids else self.room - 1

    def _drawn(self, sampler: Sampler, logits: Logits) -> tuple[int, float]:
        """The confidence must not depend on the draw: a draft that is cut by it would no longer follow its probs."""
        known = len(logits)
        if known < self._vocab_size:
            logits = np.pad(logits, (0, self._vocab_size - known), constant_values=-math.inf)
        probs = sampler.probs(self.state.history(), logits)
        if probs[known:].any():  # by a processor
            raise NumericsError("The draft model does not have that token.")
        self._probs.append(probs)
        base, slope = DRAWN_CONFIDENCE
        draws = self._draws or draws_of(sampler)
        return draw(probs, draws.next()), base + slope * float(probs.max())


def repeats_after(tokens: Tokens, count: int) -> list[Repeat]:
    history = as_text(tokens)
    suggested = itertools.islice(continuation(search(history, history)), count)
    return [(token, confidence(features)) for token, features in suggested]


def likeliest(logits: Logits, repeat: Repeat | None) -> tuple[int, tuple[float, ...]]:
    """The likeliest token of logits [vocab], and its features: its log-odds, and the history's word for or against."""
    token = int(logits.argmax())
    probability = min(1 / float(weights_of(logits, logits[token]).sum()), 0.999)
    repeated, sureness = repeat or (None, 0.0)
    agreeing, opposing = (sureness, 0.0) if repeated == token else (0.0, sureness)
    return token, (1.0, math.log(probability / (1 - probability)), agreeing, opposing)


def _likely_part(repeats: list[Repeat]) -> list[int]:
    """The first of these that are worth a row of the draft model's pass. The last needs no logits after it."""
    tokens = []
    chance = 1.0
    for token, sureness in repeats[:-1]:
        chance *= sureness
        if chance < _READ_AHEAD_CHANCE:
            break
        tokens.append(token)
    return tokens


def _with_own_draws(sampler: Sampler) -> Sampler:
    """The same settings with other random numbers, seeded by where the sampler's own have got to."""
    twin = copy.copy(sampler)
    twin.seed = int(copy.deepcopy(draws_of(sampler)).next() * 2**53)
    return twin
