"""The acceptance rules that look at distributions: rejection sampling, and a user's own. "match" needs no code."""

import reprlib
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from genloop import arguments
from genloop.arrays import Logits, Tokens
from genloop.decoding.drafts import AcceptanceRule
from genloop.decoding.speculation.proposals import Proposal
from genloop.errors import InputError
from genloop.sampling.sampler import Chooser, Sampler, checked_token, draw, next_draw


def name_of(source: object) -> str:
    return getattr(source, "__name__", None) or type(source).__name__


def sampler_for(accept: str | AcceptanceRule, sampler: Any) -> Sampler:
    """The sampler whose distribution that rule works on."""
    if sampler is None and callable(accept):
        return Sampler(0)
    kind = type(sampler)
    if isinstance(sampler, Sampler) and (kind.__call__ is Sampler.__call__ or kind.probs is not Sampler.probs):
        return sampler
    rule = f"The acceptance rule {name_of(accept)}" if callable(accept) else f"accept={accept!r}"
    raise InputError(
        f"{rule} needs the distribution of a Sampler, which sampler={arguments.abridged(sampler)} does not give. "
        'Pass sampler=genloop.Sampler(...), with your own steps as its processors, or use accept="match".'
    )


def rejection(sampler: Sampler, token: int, drafted: NDArray[np.float32]) -> Chooser:
    """Chooses by the sampler's distribution, and as often as it can that token, drawn from `drafted` [vocab]."""

    def choose(tokens: Tokens, logits: Logits) -> int:
        target = sampler.probs(tokens, logits)
        if next_draw(sampler) * float(drafted[token]) < float(target[token]):
            return token
        residual = np.maximum(target - drafted, 0)
        return draw(residual if residual.any() else target, next_draw(sampler))  # it is empty only by rounding

    return choose


def ask_rule(
    rule: AcceptanceRule,
    draft: Proposal,
    probs_after: Callable[[int], NDArray[np.float32]],
    sampler: Sampler,
    vocab_size: int,
) -> tuple[list[int], int]:
    """The rule's path of nodes and its token, checked. Its random numbers come from the sampler's stream."""
    count = len(draft.tokens)
    name = f"The acceptance rule {name_of(rule)}"

    def probs(node: int) -> NDArray[np.float32]:
        if _integers([node]) is None or not -1 <= node < count:
            raise InputError(f"{name} asked for probs({node!r}). Pass a node from 0 to {count - 1}, or -1.")
        return probs_after(int(node))

    answer: Any = rule(draft.as_draft(), probs, np.random.default_rng(int(next_draw(sampler) * 2**53)))
    nodes = _integers(answer[0]) if isinstance(answer, tuple | list) and len(answer) == 2 else None
    if nodes is None:
        raise InputError(f"{name} returned {reprlib.repr(answer)}. It must return a list of nodes, and a token.")
    if nodes and not (0 <= nodes[-1] < count and nodes == draft.path_to(nodes[-1])):
        raise InputError(
            f"{name} returned the nodes {nodes}, which are no path from the root of a draft with the parents "
            f"{draft.parents}. Start at a node whose parent is -1, and go from each to one of its children."
        )
    try:
        return nodes, checked_token(answer[1], vocab_size)
    except InputError:
        raise InputError(
            f"{name} returned {reprlib.repr(answer[1])} as its token. That must be one id, from 0 to {vocab_size - 1}."
        ) from None


def _integers(value: Any) -> list[int] | None:
    """None unless it is a flat run of integers."""
    members = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(members, list | tuple | range):
        return None
    if not all(isinstance(member, int | np.integer) and not isinstance(member, bool) for member in members):
        return None
    return [int(member) for member in members]
