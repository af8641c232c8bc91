"""Checks what a drafter returns, and takes parts of it."""

import reprlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from genloop.core.content import token_ids
from genloop.core.trees import Tree, checked_tree
from genloop.decoding.drafts import Draft
from genloop.decoding.speculation.pacer import FIRST_CONFIDENCE
from genloop.errors import InputError

if TYPE_CHECKING:
    from genloop.sampling.matcher import Matcher

_SUM_TOLERANCE = 0.01  # of a row of probabilities, which may have been computed in half precision
_NEXT_SIBLING = 0.25  # how likely a node is against the sibling before it, unless the drafter says


@dataclass(slots=True)
class Proposal:
    """A draft of n nodes that has been checked."""

    tokens: list[int]
    parents: list[int]
    probs: NDArray[np.float32] | None = None  # [n, vocab]
    confidence: list[float] | None = None

    @property
    def is_chain(self) -> bool:
        return self.parents == _chain(len(self.parents))

    def part(self, nodes: Sequence[int]) -> "Proposal":
        """Those nodes, numbered anew. They are in order, and include their parents."""
        if len(nodes) == len(self.tokens):
            return self
        numbers = {node: number for number, node in enumerate(nodes)}
        return Proposal(
            [self.tokens[node] for node in nodes],
            [numbers.get(self.parents[node], -1) for node in nodes],
            None if self.probs is None else self.probs[list(nodes)],
            None if self.confidence is None else [self.confidence[node] for node in nodes],
        )

    def to_depth(self, depth: int) -> "Proposal":
        """The nodes whose paths have at most that many tokens."""
        if len(self.tokens) <= depth:
            return self
        return self.part([node for node in range(len(self.tokens)) if len(self.path_to(node)) <= depth])

    def after(self, forced: list[int]) -> list[int] | Tree:
        """What a pass computes: those tokens, and then these."""
        if self.is_chain:
            return forced + self.tokens
        return Tree(forced + self.tokens, _chain(len(forced)) + [len(forced) + parent for parent in self.parents])

    def path_to(self, node: int) -> list[int]:
        path = []
        while node >= 0:
            path.append(node)
            node = self.parents[node]
        return path[::-1]

    def confidence_or_guess(self) -> list[float]:
        if self.confidence is not None:
            return self.confidence
        guesses = []
        last_child: dict[int, float] = {}
        for parent in self.parents:
            last_child[parent] = _NEXT_SIBLING * last_child[parent] if parent in last_child else FIRST_CONFIDENCE
            guesses.append(last_child[parent])
        return guesses

    def allowed_nodes(self, matcher: "Matcher", forced: list[int]) -> list[int]:
        """Those whose paths the grammar accepts after its forced tokens."""
        allowed = set()
        for path in Tree(self.tokens, self.parents).paths():
            valid = matcher.valid_part(forced + [self.tokens[node] for node in path.nodes])
            allowed.update(path.nodes[: max(len(valid) - len(forced), 0)])
        return sorted(allowed)

    def as_draft(self) -> Draft:
        """For a user's code, which may change the lists."""
        confidence = None if self.confidence is None else list(self.confidence)
        return Draft(list(self.tokens), list(self.parents), self.probs, confidence)


NOTHING = Proposal([], [])


def checked_proposal(answer: Any, limit: int, vocab_size: int) -> Proposal:
    """Bare ids past the limit are dropped. A `Draft` must keep to it, since it says more about its nodes."""
    if not isinstance(answer, Draft):
        tokens = [] if answer is None else _ids(answer, vocab_size)[:limit]
        return Proposal(tokens, _chain(len(tokens))) if tokens else NOTHING
    tokens = _ids(answer.tokens, vocab_size)
    count = len(tokens)
    if count > limit:
        raise InputError(f"It has {count} nodes, and the limit was {limit}. Keep to the limit, which varies.")
    return Proposal(
        tokens,
        _chain(count) if answer.parents is None else checked_tree(tokens, answer.parents).parents,
        None if answer.probs is None or not count else _probs(answer.probs, tokens, vocab_size),
        None if answer.confidence is None else _confidence(answer.confidence, count),
    )


def _chain(count: int) -> list[int]:
    return list(range(-1, count - 1))


def _ids(value: Any, vocab_size: int) -> list[int]:
    if type(value) is list and all(type(token) is int and 0 <= token < vocab_size for token in value):
        return list(value)  # the usual case, without the cost of an array
    ids: list[int] = token_ids(value, vocab_size).tolist()
    return ids


def _confidence(value: Any, count: int) -> list[float]:
    is_usual = type(value) is list and all(type(each) is float for each in value)
    confidence: list[float] = list(value) if is_usual else _floats("confidence", value, (count,)).tolist()
    if len(confidence) != count or not all(0 <= each <= 1 for each in confidence):
        raise InputError(f"confidence must be {count} numbers from 0 to 1, not {reprlib.repr(value)}.")
    return confidence


def _probs(value: Any, tokens: list[int], vocab_size: int) -> NDArray[np.float32]:
    probs = _floats("probs", value, (len(tokens), vocab_size))
    for node, (row, token) in enumerate(zip(probs, tokens, strict=True)):
        total = row.sum()
        if not (row.min() >= 0 and abs(total - 1) <= _SUM_TOLERANCE):
            raise InputError(
                f"Row {node} of probs is no distribution: its least value is {row.min():.3g}, and its sum "
                f"{total:.3g}. Pass probabilities, as Sampler.probs gives them."
            )
        if not row[token]:
            raise InputError(
                f"Row {node} of probs gives its own token, {token}, no mass. "
                "Pass the distribution that each token was drawn from."
            )
        row /= total
    probs.flags.writeable = False
    return probs


def _floats(name: str, value: Any, shape: tuple[int, ...]) -> NDArray[np.float32]:
    """In a new array, since a drafter may use its own again."""
    try:
        array = np.array(value, np.float32)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be numbers of shape {list(shape)}, not {reprlib.repr(value)}.") from error
    if array.shape != shape:
        raise InputError(f"{name} must have the shape {list(shape)}, not {list(array.shape)}.")
    return array
