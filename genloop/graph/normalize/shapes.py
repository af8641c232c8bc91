"""Each value's shape in terms of the batch, the new tokens and the past, as two weightless runs show it."""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from genloop.graph.nodes import input_at, integers
from genloop.graph.normalize.probe import Mismatch
from genloop.graph.normalize.weightless import ProbeSizes, WeightlessDecoder

# The size of an axis: a number times some of b (batch), t (new tokens), p (past) and a (all positions, p + t).
# For example, (64, "") is always 64, and (2, "bt") is 2 * batch * tokens.
Size = tuple[int, str]
_BATCH = (1, "b")
_TOKENS = (1, "t")

_PRODUCTS = ("", "b", "t", "p", "a", "bt", "ba", "ta")
_PROBES = ProbeSizes(2, 3, 4), ProbeSizes(3, 5, 8)  # each product grows by another ratio from one to the other


@dataclass(frozen=True)
class Observation:
    """What both runs showed of one value."""

    shape: tuple[Size | None, ...]  # None for an axis that follows no such rule
    dtype: np.dtype[np.generic]
    contents: tuple[int, ...] | None  # of a few integers that were the same both times

    def fixed(self, axis: int) -> int | None:
        """The size of that axis, if it is always the same."""
        size = self.shape[axis]
        return size[0] if size is not None and not size[1] else None

    def at(self, sizes: ProbeSizes) -> list[int]:
        """The shape in a run of those sizes."""
        if None in self.shape:
            raise Mismatch("it has a tensor whose size is neither fixed nor follows the number of tokens")
        return [size[0] * _product(size[1], sizes) for size in self.shape if size]


def observe_shapes(graph: ir.Graph, weightless: WeightlessDecoder) -> None:
    """Notes an Observation in each value's metadata."""
    first, second = (weightless.feeds(sizes) | weightless.run(sizes) for sizes in _PROBES)
    for value in (*graph.inputs, *(value for node in graph for value in node.outputs)):
        one = first.get(value.name or "")
        other = second.get(value.name or "")
        if isinstance(one, np.ndarray) and isinstance(other, np.ndarray) and one.ndim == other.ndim:
            is_constant = one.dtype.kind == "i" and one.size <= 8 and np.array_equal(one, other)
            contents = tuple(one.ravel().tolist()) if is_constant else None
            value.meta["observation"] = Observation(tuple(map(_fitted, one.shape, other.shape)), one.dtype, contents)


def observation_of(value: ir.Value | None) -> Observation | None:
    observed: Observation | None = None if value is None else value.meta.get("observation")
    return observed


def token_width(value: ir.Value | None) -> int | None:
    """The width of a value that is `[batch, tokens, width]`, and None for any other."""
    observed = observation_of(value)
    if observed and len(observed.shape) == 3 and observed.shape[:2] == (_BATCH, _TOKENS):
        return observed.fixed(2)
    return None


def seen_integers(node: ir.Node, index: int) -> list[int]:
    """An input that is constant, or was the same in both runs. Empty if there is none."""
    observed = observation_of(input_at(node, index))
    contents = observed.contents if observed else None
    return integers(node, index) or list(contents or ())


def _product(letters: str, sizes: ProbeSizes) -> int:
    factors = {"b": sizes.batch, "t": sizes.tokens, "p": sizes.past, "a": sizes.past + sizes.tokens}
    return math.prod(factors[letter] for letter in letters)


def _fitted(one: int, other: int) -> Size | None:
    """The rule that gives an axis these sizes in the two runs."""
    for letters in _PRODUCTS:
        factor, rest = divmod(one, _product(letters, _PROBES[0]))
        if not rest and factor * _product(letters, _PROBES[1]) == other:
            return factor, letters
    return None
