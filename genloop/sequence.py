"""The public `Sequence` and `beam_search`. They check their arguments, and leave the work to core/ and decoding/."""

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Never, NoReturn, Self, Unpack

import numpy as np
from numpy.typing import ArrayLike, NDArray

from genloop import arguments
from genloop.arrays import Logits
from genloop.core.content import Content, checked_content, set_tokens, token_ids
from genloop.core.context import Context
from genloop.core.fingerprint import Fingerprint
from genloop.core.logits import (
    draft_logits,
    extra_output,
    last_logits,
    last_outputs,
    logits_before,
    next_logits,
    shared_fork,
)
from genloop.core.state import SequenceState
from genloop.core.trees import checked_tree
from genloop.decoding import beams, choosing, scoring
from genloop.decoding.options import Options, SequenceOptions, checked_sampler
from genloop.decoding.results import Generation
from genloop.decoding.run import Run, Stream
from genloop.errors import InputError
from genloop.manifest import HIDDEN_STATES
from genloop.runtime.device import Rows
from genloop.sampling.sampler import Processor, checked_processors
from genloop.sampling.stateful import AnySampler
from genloop.text.stops import Stop

if TYPE_CHECKING:
    from genloop.sampling.constraints import Constraint


class Sequence:
    """A run of tokens. After any mix of operations, its logits equal those of a fresh run over its tokens.

    One thread uses a sequence at a time. Any number of threads may use a model's different sequences.
    """

    def __init__(self, context: Context, state: SequenceState, fingerprint: Fingerprint) -> None:
        self._context = context
        self._fingerprint = fingerprint
        self._state = state

    def __len__(self) -> int:
        if self._state.catch_up:
            self._state.catch_up()
        return self._state.length

    def __repr__(self) -> str:
        state = self._state
        status = "closed" if state.closed else f"{state.slot.cached} cached"
        return f"<Sequence of {state.length} tokens, {status}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __copy__(self) -> Self:
        return self.fork()

    def __deepcopy__(self, memo: Any) -> Self:
        return self.fork()

    def __reduce__(self) -> NoReturn:
        raise InputError("A sequence cannot be pickled. Use seq.save and model.restore, or send seq.tokens.")

    @property
    def tokens(self) -> tuple[int, ...]:
        length = len(self)
        return tuple(self._state.ids[:length].tolist())

    @property
    def text(self) -> str:
        return self._context.tokenizer.decode(self.tokens)

    def append(self, content: Content) -> None:
        """Adds an id, ids, a str or `Inputs`. It is checked now, and computed when logits are needed."""
        context = self._context
        context.require_open(self._state)
        if type(content) is int and 0 <= content < context.vocab_size:
            self._state.append(content)
        else:
            self._state.extend(checked_content(context, self._state, content))

    @arguments.explains_options
    def rewind(self, steps: int | None = None, *, to: int | None = None) -> None:
        """Drops the last `steps` tokens, or all but the first `to`."""
        self._context.require_open(self._state)
        if (steps is None) == (to is None):
            raise InputError("Pass either a number of steps, or a length as to=.")
        length = self._state.length
        kept = length - arguments.integer("steps", steps) if to is None else arguments.integer("to", to)
        if not 0 <= kept <= length:
            asked = f"by {steps} steps" if to is None else f"to length {to}"
            raise InputError(f"Cannot rewind {asked}: the sequence has {length} tokens, so pass 0 to {length}.")
        if kept < length:
            self._state.truncate(kept)

    def set_tokens(self, ids: Iterable[int]) -> None:
        """Becomes these tokens. The beginning that it has in common with them keeps its cache and its images."""
        self._context.require_open(self._state)
        set_tokens(self._context, self._state, ids)

    def fork(self) -> Self:
        """An independent sequence with the same tokens. It shares or copies what is cached."""
        self._context.require_open(self._state)
        return type(self)(self._context, shared_fork(self._context, self._state), self._fingerprint)

    def close(self) -> None:
        """Gives its cache back. The tokens stay readable."""
        self._context.close(self._state)

    def logits(self, last: int | None = None, **unknown: Never) -> Logits:
        """`[vocab]` for the next token, or `[last, vocab]` with a row after each of the last tokens. Yours to edit."""
        if unknown:
            arguments.refuse_unknown(unknown, ["last"])
        context = self._context
        state = self._state
        if last is None:
            return context.device.to_host(next_logits(context, state), copy=True)
        context.require_tokens(state)
        return last_logits(context, state, self._checked_last(last))

    def _checked_last(self, last: int) -> int:
        if not 1 <= arguments.integer("last", last) <= self._state.length:
            raise InputError(f"last must be from 1 to the sequence's {self._state.length} tokens, not {last}.")
        return int(last)

    def tree_logits(self, tokens: Iterable[int], parents: Iterable[int]) -> Logits:
        """`[len(tokens), vocab]`: row i follows the path to node i. `parents[i]` is below i, or -1 for the sequence.

        The sequence is left as it was. Appending one of the paths afterwards costs no pass.
        """
        context = self._context
        context.require_tokens(self._state)
        tree = checked_tree(token_ids(tokens, context.vocab_size).tolist(), parents)
        [rows] = draft_logits(context, [self._state], [tree])
        return context.device.to_host(rows[1:], copy=False)

    def device_logits(self) -> Rows:
        """The next token's logits without a copy, in CuPy on CUDA. Not to be written; valid until the next pass."""
        return next_logits(self._context, self._state)

    def logits_at(self, n: int) -> Logits:
        """The row after `tokens[: n + 1]`. A negative `n` counts from the end."""
        self._context.require_tokens(self._state)
        length = self._state.length
        if not -length <= arguments.integer("n", n) < length:
            raise InputError(f"There is no position {n}: the sequence has {length} tokens.")
        end = int(n) % length + 1
        if end == length:
            return self.logits()
        row: Logits = logits_before(self._context, self._state, end, 1)[0].copy()
        return row

    @arguments.explains_options
    def output(self, name: str, layer: int | None = None, last: int | None = None) -> NDArray[Any]:
        """Another of the decoder's outputs at the last token, or `[last, ...]` with a row at each of the last tokens.

        For "hidden_states", `layer=i` gives transformers' `hidden_states[i]`. The tokens are computed even if they are
        cached, except for the last token's outputs that are among `outputs=`.
        """
        context = self._context
        context.require_tokens(self._state)
        if layer is None:
            context.io.checked_outputs([name])
        elif isinstance(name, str) and name == HIDDEN_STATES:
            name = context.io.layer_output(layer)
        else:
            raise InputError(f"Only {HIDDEN_STATES!r} has layers. Leave out layer= for {name!r}.")
        if last is None:
            return extra_output(context, self._state, name)
        return last_outputs(context, self._state, [name], self._checked_last(last))[name]

    def score(self, content: Content) -> NDArray[np.float32]:
        """The log-probability of each token of a continuation. The sequence is left as it was."""
        self._context.require_tokens(self._state)
        return scoring.score(self._context, self._state, checked_content(self._context, self._state, content))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the tokens and their cache to one file, atomically, for `model.restore`."""
        from genloop.core.saving import save

        save(self._context, self._state, arguments.path("path", path), self._fingerprint)

    @arguments.explains_options
    def sample(self, sampler: AnySampler | None = None, logits: ArrayLike | None = None) -> int:
        """One step of your own loop: chooses a token, appends it and returns it. Without a sampler it is greedy.

        `logits` [vocab] stand in for the model's, and are not changed. A `StatefulSampler` goes on from its state.
        """
        return choosing.sample(self._context, self._state, checked_sampler(sampler), logits)

    def stream(self, max_tokens: int = 256, **options: Unpack[SequenceOptions]) -> Stream:
        """Generates a token for each step that is read. The options are those of `generate`, checked now."""
        return Stream(Run(self._context, self._state, Options(max_tokens=max_tokens, **options)))

    def generate(self, max_tokens: int = 256, **options: Unpack[SequenceOptions]) -> Generation:
        """Appends tokens until an end token, a stop, `max_tokens` or the end of the context.

        Options:
            min_tokens: no end token is chosen, and no stop counts, before this many tokens.
            sampler: any callable `(tokens, logits) -> id`, or a `StatefulSampler`. Without one, decoding is greedy.
            stop: a string, a token id, a callable `(tokens) -> bool` that is asked after each token, or several.
            constraint: a `JsonSchema`, `Regex`, `Choice` or `Grammar`.
            drafter: a function `(tokens, limit)` that returns ids or a `Draft`, or an object with that as `.propose`.
            draft_tokens: a fixed limit for each draft, up to 64. Without one, drafts are cut to what pays.
            accept: "match" gives plain decoding's tokens, and "rejection" their distribution. Or a rule of your own.
            top_logprobs: how many of the likeliest tokens each step lists, with the model's own log-probabilities.
        """
        return self.stream(max_tokens, **options).finish()


def state_of(sequence: Sequence) -> SequenceState:
    """For genloop's own modules."""
    return sequence._state  # noqa: SLF001


def context_of(sequence: Sequence) -> Context:
    """For genloop's own modules."""
    return sequence._context  # noqa: SLF001


@arguments.explains_options
def beam_search(
    seq: Sequence,
    width: int = 4,
    max_tokens: int = 64,
    length_penalty: float = 1.0,
    processors: Iterable[Processor] = (),
    stop: Stop | Iterable[Stop] = (),
    constraint: "Constraint | None" = None,
) -> list[Generation]:
    """Up to `width` continuations, best first. `seq` is left as it is.

    A score is the sum of the log-probabilities after the processors, divided by `length ** length_penalty`.
    """
    if not isinstance(seq, Sequence):
        raise InputError(f"beam_search takes a Sequence, not {type(seq).__name__}. Make one with model.sequence().")
    width = beams.checked_width("width", width)
    penalty = arguments.number("length_penalty", length_penalty, "from -20 to 20", lambda value: abs(value) <= 20)
    checked = checked_processors(processors)
    options = Options(max_tokens=max_tokens, stop=stop, constraint=constraint)
    return beams.search(context_of(seq), state_of(seq), options, width, checked, penalty)
