"""From a row of logits to a token and its log-probability: the built-in `Sampler`, and how any sampler is applied."""

import copy
import math
import numbers
import random
import reprlib
import threading
from collections.abc import Callable, Iterable
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from genloop import arguments
from genloop.arguments import Checked, integer_from, number_that_is
from genloop.arrays import Logits, Tokens
from genloop.errors import InputError, NumericsError
from genloop.sampling.bitmask import Bitmask, apply_bitmask

Processor = Callable[[Tokens, Logits], Any]  # returns logits
Chooser = Callable[[Tokens, Logits], Any]  # any sampler: returns a token id

TEMPERATURE = number_that_is("0 or a positive number", lambda value: 0 <= value < math.inf)
TOP_P = number_that_is("above 0 and at most 1", lambda value: 0 < value <= 1)
MIN_P = number_that_is("from 0 to 1", lambda value: 0 <= value <= 1)

_STRIPES = 2048  # into which `top_ids` cuts a row
_FEW_TO_SORT = 2048
_LARGEST = float(np.finfo(np.float32).max)
# Without a seed, the system's generator: forked processes would all inherit the same state of any other.
_SYSTEM_RANDOM = random.SystemRandom()


def pick_on_host(
    sampler: Chooser | None, history: Tokens, logits: Logits, allowed: Bitmask | None
) -> tuple[int, float]:
    """A token, and its log-probability by the raw `logits` [vocab], which are not written to. None picks greedily."""
    working = logits if sampler is None and allowed is None else logits.copy()
    if allowed is not None:
        apply_bitmask(working, allowed)
    token = greedy(history, working) if sampler is None else checked_token(sampler(history, working), len(logits))
    return token, logprob(logits, token)


class Sampler:
    """Processors, temperature, top-k, top-p, min-p, and one draw. Temperature 0 is greedy.

    A seed starts one stream of random numbers, and each call draws one of them.
    """

    temperature = Checked(TEMPERATURE)
    top_k = Checked[int | None](integer_from(1), optional=True)
    top_p = Checked[float | None](TOP_P, optional=True)
    min_p = Checked[float | None](MIN_P, optional=True)
    processors = Checked(lambda name, value: checked_processors(value))

    @arguments.explains_options
    def __init__(
        self,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        seed: int | None = None,
        processors: Iterable[Processor] = (),
    ) -> None:
        self.temperature = temperature
        self.top_k = top_k
        self.top_p = top_p
        self.min_p = min_p
        self.seed = seed
        self.processors = processors

    def __repr__(self) -> str:
        names = ("temperature", "top_k", "top_p", "min_p", "seed", "processors")
        return arguments.as_call(self, **{name: getattr(self, name) for name in names})

    @property
    def seed(self) -> int | None:
        """Setting it starts that seed's stream from its beginning."""
        return self._seed

    @seed.setter
    def seed(self, seed: int | None) -> None:
        self._seed = None if seed is None else arguments.integer("seed", seed, least=0)
        self._draws = Draws(self._seed)

    def spawn(self, index: int) -> Self:
        """The same sampler with a stream of its own, made from the seed and `index`."""
        index = arguments.integer("index", index, least=0)
        twin: Self = copy.copy(self)
        if self.seed is not None:
            twin._draws = Draws(f"{self.seed}/{index}")
        return twin

    def __call__(self, tokens: Tokens, logits: Logits) -> int:
        logits = process(self.processors, tokens, logits)
        best = greedy(tokens, logits)
        if self.temperature == 0:
            return best
        ids, weights = self._candidates(logits, logits[best])
        index = draw(weights, self._draws.next())
        return index if ids is None else int(ids[index])

    def probs(self, tokens: ArrayLike, logits: ArrayLike) -> NDArray[np.float32]:
        """[vocab]: the distribution that a call would draw from. Nothing is drawn, and `logits` stay as they are."""
        history = np.asarray(tokens, np.int64)
        row = process(self.processors, history, host_row(logits).copy())
        best = greedy(history, row)
        probs = np.zeros(len(row), np.float32)
        if self.temperature == 0:
            probs[best] = 1
        else:
            ids, weights = self._candidates(row, row[best])
            probs[slice(None) if ids is None else ids] = weights / weights.sum()
        return probs

    def _candidates(self, logits: Logits, peak: np.float32) -> tuple[NDArray[np.intp] | None, NDArray[Any]]:
        """The ids [n] that pass the filters, ascending (None for all), and their weights [n], the largest being 1."""
        ids = None
        if self.top_k is not None and self.top_k < len(logits):
            ids = top_ids(logits, self.top_k)
            logits = logits[ids]
        weights = weights_of(logits, peak, self.temperature)
        kept = None if self.top_p is None or self.top_p == 1 else nucleus(weights, self.top_p)
        if self.min_p:
            kept = np.flatnonzero(weights >= self.min_p) if kept is None else kept[weights[kept] >= self.min_p]
        if kept is None:
            return ids, weights
        kept_ids = kept if ids is None else ids[kept]
        return kept_ids, weights[kept]


class Draws:
    """One stream of random numbers from 0 to 1. A step that fails rewinds it, so that its retry draws the same."""

    def __init__(self, seed: int | str | None) -> None:
        self._seed = seed
        self._random = None if seed is None else random.Random(seed)
        self._count = 0

    def next(self) -> float:
        if self._random is None:
            return _SYSTEM_RANDOM.random()
        if current_step.journal is not None:
            current_step.journal.setdefault(self, self._count)
        self._count += 1
        return self._random.random()

    def rewind(self, count: int) -> None:
        """Goes back to where `count` numbers had been drawn."""
        generator = random.Random(self._seed)
        for _ in range(count):
            generator.random()
        self._random = generator
        self._count = count


class RandomSource(Protocol):
    def rewind(self, position: Any, /) -> None: ...


Journal = dict[RandomSource, Any]  # each source that a step drew from, with its position before the step


class _CurrentStep(threading.local):
    """The journal of the step that this thread is in. Even a `Sampler` inside a user's own function finds it here."""

    journal: Journal | None = None


current_step = _CurrentStep()


def leave_step(journal: Journal, outer_journal: Journal | None) -> None:
    """A sampler may itself generate, on another sequence. If its own step then fails, those draws go back too."""
    current_step.journal = outer_journal
    if outer_journal is not None:
        for source, position in journal.items():
            outer_journal.setdefault(source, position)


def undo_step(journal: Journal, outer_journal: Journal | None) -> None:
    current_step.journal = outer_journal
    for source, position in journal.items():
        source.rewind(position)


def draws_of(sampler: Sampler) -> Draws:
    """For applying a `Sampler`'s settings elsewhere than in its `__call__`."""
    return sampler._draws  # noqa: SLF001


def next_draw(sampler: Sampler) -> float:
    return draws_of(sampler).next()


def inverse_temperature(temperature: float) -> float:
    """Kept finite and above 0 in float32, where 0 times an infinite logit would be NaN."""
    return min(max(1 / temperature, 1e-30), _LARGEST)


def weights_of(logits: Logits, peak: np.float32, temperature: float = 1.0) -> NDArray[np.float32]:
    """The probabilities, scaled so that the one of `peak`, the largest logit, is 1."""
    if peak == math.inf:
        return np.equal(logits, peak).astype(np.float32)  # the infinite ones share all the weight
    with np.errstate(over="ignore", under="ignore"):
        weights = logits - peak
        if temperature != 1:
            weights *= np.float32(inverse_temperature(temperature))
        np.exp(weights, out=weights)
    return weights


def draw(weights: NDArray[np.float32], uniform: float) -> int:
    """An index, with a chance in proportion to its weight, given a random number from 0 to 1."""
    totals = np.cumsum(weights, dtype=np.float64)
    return int(np.searchsorted(totals, uniform * totals[-1], side="right"))


def log_softmax(logits: ArrayLike) -> Logits:
    """Log-probabilities along the last axis, in a new float32 array. Logits of +inf share all the probability."""
    rows = _host_floats(logits)
    if not rows.ndim or not rows.shape[-1]:
        raise InputError(f"Logits must have the vocabulary as their last axis, not the shape {list(rows.shape)}.")
    peaks = rows.max(axis=-1, keepdims=True)
    if not (peaks > -math.inf).all():
        raise NumericsError("A row of the logits holds NaN, or nothing but -inf, so it has no probabilities.")
    with np.errstate(over="ignore", under="ignore", invalid="ignore"):
        shifted: Logits = rows - peaks
        if np.isinf(peaks).any():
            shifted[rows == math.inf] = 0
        shifted -= np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    return shifted


def top_logprobs(logits: Logits, count: int) -> dict[int, float]:
    """The likeliest tokens, likeliest first, each with what `logprob` gives for it."""
    ids = top_ids(logits, count)
    ids = ids[np.argsort(-logits[ids], kind="stable")]
    logprobs = (logits[ids].astype(np.float64) - log_normalizer(logits)).astype(np.float32)
    return dict(zip(ids.tolist(), logprobs.tolist(), strict=True))


def log_normalizer(logits: Logits) -> float:
    """The log of the sum of the exponentials."""
    peak = logits.max()
    shifted = logits - peak
    return float(peak) + math.log(np.exp(shifted, out=shifted).sum())


def logprob(logits: Logits, token: int) -> float:
    """Rounded to float32. Scoring and generating both use this, so that they agree."""
    return float(np.float32(float(logits[token]) - log_normalizer(logits)))


def greedy(tokens: Tokens, logits: Logits) -> int:
    best = int(logits.argmax())  # the first NaN, if there is one
    if math.isnan(logits[best]):
        raise NumericsError(f"The logit of token {best} is NaN after {len(tokens)} tokens. Check the processors.")
    if logits[best] == -math.inf:
        raise NumericsError(
            f"No token is left to choose after {len(tokens)} tokens: every logit is -inf. Ban fewer tokens."
        )
    return best


def checked_token(token: Any, vocab_size: int) -> int:
    if not isinstance(token, int) and getattr(token, "shape", None) == () and hasattr(token, "item"):
        token = token.item()  # a scalar of NumPy or of another array library
    if isinstance(token, bool) or not isinstance(token, numbers.Integral) or not 0 <= int(token) < vocab_size:
        shape = getattr(token, "shape", None)
        found = f"an array of shape {list(shape)}" if shape else reprlib.repr(token)
        advice = " What returns logits goes in Sampler(processors=[...])." if shape == (vocab_size,) else ""
        raise InputError(
            f"The sampler returned {found}. It must return one token id, from 0 to {vocab_size - 1}.{advice}"
        )
    return int(token)


def checked_processors(processors: Iterable[Processor]) -> tuple[Processor, ...]:
    members = [processors] if callable(processors) else arguments.items("processors", processors, "callables")
    for member in members:
        if not callable(member) or isinstance(member, type):
            raise InputError(f"A processor must be a callable (tokens, logits) -> logits, not {member!r}.")
    return tuple(members)


def host_row(logits: Any) -> Logits:
    """A caller's logits as float32 [vocab] on the host, without a copy if they are that already."""
    row = _host_floats(logits)
    if row.ndim != 1 or not row.size:
        raise InputError(f"Logits must be one row, not of shape {list(row.shape)}.")
    return row


def _host_floats(logits: Any) -> Logits:
    if hasattr(logits, "get") and hasattr(logits, "shape"):  # a CuPy array
        logits = logits.get()
    try:
        return np.asarray(logits, np.float32)
    except (TypeError, ValueError) as error:
        raise InputError(f"Logits must be an array of numbers, not {reprlib.repr(logits)}.") from error


def process(processors: tuple[Processor, ...], tokens: Tokens, logits: Logits) -> Logits:
    """Applies the processors in order, to logits [vocab]."""
    logits = host_row(logits)
    for processor in processors:
        shape = logits.shape
        result = processor(np.asarray(tokens, np.int64), logits if logits.flags.writeable else logits.copy())
        logits = _host_floats(checked_logits(processor, result, shape))
    return logits


def checked_logits(processor: Processor, result: Any, shape: tuple[int, ...]) -> Any:
    try:
        found = np.shape(result)
    except ValueError:  # its parts differ in shape, as in a pair of logits and a state
        found = ()
    if found != shape:
        shown = f"shape {list(found)}" if found else reprlib.repr(result)
        raise InputError(f"The processor {processor!r} must return logits of shape {list(shape)}, not {shown}.")
    return result


def top_ids(logits: Logits, count: int) -> NDArray[np.intp]:
    """The ids of the `count` largest logits, ascending. Among equals, low ids win.

    A long row is cut into stripes. `count` of their maxima bound the answer from below, which rules out most of it.
    """
    if count >= len(logits):
        return np.arange(len(logits))
    ids = None
    if 2 * count <= _STRIPES < len(logits):
        maxima = logits[: len(logits) // _STRIPES * _STRIPES].reshape(-1, _STRIPES).max(axis=0)
        bound = np.partition(maxima, -count)[-count]
        ids = np.flatnonzero(logits > bound)
        if len(ids) < count:
            return _largest(logits, count, bound)
        logits = logits[ids]
    best = _largest(logits, count, np.partition(logits, -count)[-count])
    return best if ids is None else ids[best]


def nucleus(weights: NDArray[np.float32], share: float) -> NDArray[np.intp]:
    """The fewest indices that hold `share` of the weight, ascending."""
    return _largest(weights, *nucleus_edge(weights, share))


def nucleus_edge(weights: NDArray[np.float32], share: float) -> tuple[int, np.float32]:
    """How many weights the nucleus has, and the least of them. Only those near the cut are sorted."""
    total = float(weights.sum())
    # All the weights below this floor together hold less than the part that is cut. Rounding could raise it above all.
    floor = min((1 - share) * total / len(weights), float(weights.max()))
    above = weights >= floor
    is_flat = 2 * np.count_nonzero(above) > len(weights)  # then picking them out costs more than it saves
    undecided = weights.copy() if is_flat else weights[np.flatnonzero(above)]
    count = 0  # of the weights that are known to be in
    missing = share * total
    while len(undecided) > _FEW_TO_SORT:
        middle = len(undecided) // 2
        undecided.partition(middle)
        upper_weight = float(undecided[middle:].sum(dtype=np.float64))
        if upper_weight >= missing:
            undecided = undecided[middle:]
        else:
            count += len(undecided) - middle
            missing -= upper_weight
            undecided = undecided[:middle]
    ranked = np.sort(undecided)[::-1]
    last = min(int(np.searchsorted(np.cumsum(ranked, dtype=np.float64), missing)), len(ranked) - 1)
    return count + last + 1, ranked[last]


def _largest(values: NDArray[Any], count: int, least: Any) -> NDArray[np.intp]:
    """The indices of the `count` largest values, of which `least` is the smallest."""
    indices = np.flatnonzero(values >= least)
    if len(indices) > count:
        indices = np.delete(indices, losing_ties(values[indices], count, least))
    return indices


def losing_ties(values: NDArray[Any], count: int, least: Any) -> NDArray[np.intp]:
    """Where `least`, the smallest of the `count` largest values, occurs outside them. Among equals, low indices win."""
    surplus = np.count_nonzero(values >= least) - count
    return np.flatnonzero(values == least)[-surplus:] if surplus else np.empty(0, np.intp)
