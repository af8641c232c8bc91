"""Each value's shape in terms of the batch, the new tokens and the past, as two runs of the hollow graph show it."""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from genloop.graph.nodes import input_at, integers
from genloop.graph.normalize.mismatch import Mismatch
from genloop.graph.normalize.weightless import Hollow, Sizes

Size = tuple[int, str]  # a factor, times some of b(atch), t(okens), p(ast) and a(ll positions)
BATCH, TOKENS = (1, "b"), (1, "t")

_PRODUCTS = ("", "b", "t", "p", "a", "bt", "ba", "ta")
_PROBES = Sizes(2, 3, 4), Sizes(3, 5, 8)  # each product grows by another ratio from one to the other


@dataclass(frozen=True)
class Form:
    shape: tuple[Size | None, ...]
    dtype: np.dtype[np.generic]
    contents: tuple[int, ...] | None  # of a few integers that were the same both times

    def fixed(self, axis: int) -> int | None:
        size = self.shape[axis]
        return size[0] if size is not None and not size[1] else None

    def at(self, sizes: Sizes) -> list[int]:
        if None in self.shape:
            raise Mismatch("it has a tensor whose size is neither fixed nor follows the number of tokens")
        return [size[0] * _product(size[1], sizes) for size in self.shape if size]


def observe(graph: ir.Graph, hollow: Hollow) -> None:
    """Notes each value's form in its metadata."""
    first, second = (hollow.feeds(sizes) | hollow.run(sizes) for sizes in _PROBES)
    for value in (*graph.inputs, *(value for node in graph for value in node.outputs)):
        one, other = first.get(value.name or ""), second.get(value.name or "")
        if isinstance(one, np.ndarray) and isinstance(other, np.ndarray) and one.ndim == other.ndim:
            is_settled = one.dtype.kind == "i" and one.size <= 8 and np.array_equal(one, other)
            contents = tuple(one.ravel().tolist()) if is_settled else None
            value.meta["form"] = Form(tuple(map(_fitted, one.shape, other.shape)), one.dtype, contents)


def form_of(value: ir.Value | None) -> Form | None:
    form: Form | None = None if value is None else value.meta.get("form")
    return form


def token_width(value: ir.Value | None) -> int | None:
    """Of a value that is `[batch, tokens, width]`."""
    form = form_of(value)
    return form.fixed(2) if form and len(form.shape) == 3 and form.shape[:2] == (BATCH, TOKENS) else None


def seen_integers(node: ir.Node, index: int) -> list[int]:
    """An input that is constant, or was the same in both runs. Empty if there is none."""
    form = form_of(input_at(node, index))
    return integers(node, index) or list((form and form.contents) or ())


def _product(letters: str, sizes: Sizes) -> int:
    factors = {"b": sizes.batch, "t": sizes.tokens, "p": sizes.past, "a": sizes.past + sizes.tokens}
    return math.prod(factors[letter] for letter in letters)


def _fitted(one: int, other: int) -> Size | None:
    for letters in _PRODUCTS:
        factor, rest = divmod(one, _product(letters, _PROBES[0]))
        if not rest and factor * _product(letters, _PROBES[1]) == other:
            return factor, letters
    return None
