"""What passes between a drafter and a generation: the `Draft` that it proposes, and the `Verdict` on that."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from genloop import arguments
from genloop.arrays import Logits, Tokens
from genloop.sampling.sampler import Sampler

MAX_DRAFT = 64  # nodes

Ids = Sequence[int] | NDArray[np.integer[Any]]


@dataclass(frozen=True, eq=False, slots=True)
class Draft:
    """A chain or a tree of n tokens that may follow a sequence. The generation that is given it checks it.

    Its length and its items are those of `tokens`. In a draft that a rule or a verdict has, `tokens` and `parents` are
    lists, also for a chain.
    """

    tokens: Ids
    parents: Ids | None = None  # [n]: an earlier node's index, or -1 for the sequence's end. None makes a chain
    probs: Any = None  # [n, vocab]: the distribution that each token was drawn from
    confidence: Any = None  # [n]: the chance that each is kept, given that its parent is

    def __repr__(self) -> str:
        parents = "" if self.parents is None else f", parents={arguments.abridged(self.parents)}"
        return f"Draft({arguments.abridged(self.tokens)}{parents})"

    def __len__(self) -> int:
        return len(self.tokens)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.tokens)

    def __getitem__(self, index: int | slice) -> Any:
        return self.tokens[index]


@dataclass(frozen=True, eq=False, slots=True)
class Verdict:
    """What one pass made of a draft. Row 0 of an array is before the draft, and row 1 + i after node i."""

    draft: Draft  # the n nodes that the pass checked, which may be fewer than were proposed, or none
    accepted: list[int]  # the nodes that were kept: a path from the root
    token: int | None  # the model's own token after them, or None if the generation ended first
    logits: Logits  # [1 + n, vocab]
    hidden: dict[int, NDArray[Any]]  # for each of the drafter's `layers`, [1 + n, hidden]

    def __repr__(self) -> str:
        return f"<Verdict: {len(self.accepted)} of {len(self.draft)} nodes accepted, then token {self.token}>"


class Drafter(Protocol):
    """Any object with `propose` can draft, and so can a plain function like it. These members are optional:

    - `observe(verdict)` is called after each pass, once its last token is chosen.
    - `layers` names the layers for `Verdict.hidden`. The first verdict then has a row for each token of the prompt.
    - `spawn()` returns a drafter for one request of a batch or an engine. Without it, all share the one object.
    - `start(sampler)` is called before a generation.
    - `start_run(context, state)` is called after that, and may refuse the generation. It is for built-in drafters.
    - `without_memory()` is too. It gives the drafter to use where a draft can change tokens that are meant to repeat.
    """

    def propose(self, tokens: Tokens, limit: int) -> Any:
        """Ids that may follow `tokens`, or a `Draft`, of at most `limit` nodes."""


AnyDrafter = Drafter | Callable[[Tokens, int], Any]

# (draft, probs, rng) -> (nodes, token). probs(i) is the distribution [vocab] after node i, or before the draft for -1.
AcceptanceRule = Callable[[Draft, Callable[[int], NDArray[np.float32]], np.random.Generator], tuple[Ids, Any]]
Accept = Literal["match", "rejection"] | AcceptanceRule


@dataclass(slots=True)
class DraftRequest:
    """What one generation asks of a `BatchDrafter` before a pass."""

    drafter: Any
    tokens: Tokens
    limit: int
    sampler: Sampler | None  # to draw each token with, giving `probs`. With None, the likeliest tokens are wanted
    # (the confidence of the chain so far, this request's share of a drafting step's seconds) -> whether one more pays
    wants_more: Callable[[Sequence[float], float], bool]
    # Set where the draft decides tokens that are meant to repeat. Its random numbers then come from this and not from
    # the sampler, and it must be the same alone, in a batch, and when it is asked for again.
    seed: str | None = None


class BatchDrafter(Drafter, Protocol):
    """A built-in drafter whose tokens take time. It drafts for several generations at once, and stops early."""

    @property
    def batch_key(self) -> Hashable:
        """Drafters with equal keys can serve each other's requests."""

    def propose_batch(self, requests: Sequence[DraftRequest]) -> list[Draft]:
        """A draft for each request. A generation calls this in place of `propose`, unless a subclass overrides that."""
