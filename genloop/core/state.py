"""Tokens, and how many of them the cache holds. Append records, rewind lowers a length, fork copies a prefix."""

import threading
from collections.abc import Callable, Mapping, Sized
from dataclasses import dataclass
from typing import Any, Never, NoReturn, Self

import numpy as np
from numpy.typing import NDArray

from genloop import arguments
from genloop.arrays import shared_length
from genloop.core.content import Content, piece_of_inputs, token_ids
from genloop.core.context import Context
from genloop.errors import ContextLengthError, InputError
from genloop.executor.conditioning import NOTHING, Given, Piece
from genloop.executor.passes import PASS_TOKENS, Read
from genloop.kv.cache import Slot
from genloop.logprobs import logprob
from genloop.runtime.device import Rows
from genloop.text.tokenizer import Tokenizer

Logits = NDArray[np.float32]


def _are_floats(content: object) -> bool:
    """Such as logits, whose length is not what is wrong with them."""
    return isinstance(content, np.ndarray) and content.dtype.kind == "f"


@dataclass(frozen=True, slots=True)
class OpenConstraint:
    """The sequence ends inside this constraint's output, which began at `start`."""

    constraint: object
    start: int
    matcher: Any = None  # its state at the sequence's end, if that is known. Only this sequence may advance it


class CachedSequence:
    """One thread uses a sequence at a time. Any number of threads may use a model's different sequences."""

    def __init__(self, context: Context, tokenizer: Tokenizer) -> None:
        self._context, self._tokenizer = context, tokenizer
        self._slot = Slot()
        self._slot.label = np.empty(64, np.int64)
        self._length = 0
        self._known: tuple[int, Rows] | None = None  # a length, and the row after that many tokens
        self._watched: tuple[str, ...] = ()  # further outputs that are computed along with the logits
        self._outputs: tuple[int, dict[str, Any]] | None = None  # a length, and those outputs at its last token
        self._version = 0  # counts changes, so that a stream can tell that it was overtaken
        self._open_constraint: OpenConstraint | None = None
        self._catch_up: Callable[[], None] | None = None  # generates what an engine still owes this sequence
        self._closed = False

    def __len__(self) -> int:
        if self._catch_up:
            self._catch_up()
        return self._length

    def __repr__(self) -> str:
        return f"<Sequence of {self._length} tokens, {'closed' if self._closed else f'{self._slot.cached} cached'}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        slot = getattr(self, "_slot", None)  # Ctrl-C may have cut `__init__` short
        if slot is not None and slot.given.spans and slot.cached:
            self._context.last_dropped = slot

    def __copy__(self) -> Self:
        return self.fork()

    def __deepcopy__(self, memo: Any) -> Self:
        return self.fork()

    def __reduce__(self) -> NoReturn:
        raise InputError("A sequence cannot be pickled. Use seq.save and model.restore, or send seq.tokens.")

    @property
    def tokens(self) -> tuple[int, ...]:
        length = len(self)
        return tuple(self._ids[:length].tolist())

    @property
    def text(self) -> str:
        return self._tokenizer.decode(self.tokens)

    def append(self, content: Content) -> None:
        """Adds an id, ids, a str or `Inputs`. It is checked now, and computed when logits are needed."""
        self._require_open()
        length = self._length
        slot = self._slot
        ids = slot.label
        if (
            type(content) is int
            and 0 <= content < self._context.vocab_size
            and length < min(len(ids), self._context.length)
        ):  # a loop's every step, so it takes the short way
            if slot.cached > length and ids[length] != content:  # it had been read ahead, wrongly
                slot.cached = length
            ids[length] = content
            self._version += 1
            self._open_constraint = None
            self._length = length + 1
        else:
            self._extend(self._encode(content))

    @arguments.explains_options
    def rewind(self, steps: int | None = None, *, to: int | None = None) -> None:
        """Drops the last `steps` tokens, or all but the first `to`."""
        self._require_open()
        if (steps is None) == (to is None):
            raise InputError("Pass either a number of steps, or a length as to=.")
        length = self._length - arguments.integer("steps", steps) if to is None else arguments.integer("to", to)
        if not 0 <= length <= self._length:
            asked = f"by {steps} steps" if to is None else f"to length {to}"
            raise InputError(
                f"Cannot rewind {asked}: the sequence has {self._length} tokens, so pass 0 to {self._length}."
            )
        if length < self._length:
            self._truncate(length)

    def fork(self) -> Self:
        """An independent sequence with the same tokens. What is cached is copied, not recomputed."""
        self._require_open()
        twin = self._empty_twin()
        twin._length = self._length
        twin._open_constraint = self._constraint_at(self._length)
        twin._slot.label = self._ids.copy()
        twin._slot.given = self._slot.given
        twin._slot.family = self._slot.family
        twin._watched, twin._outputs = self._watched, self._outputs
        self._context.share(twin._slot, self._history()[: self._slot.cached], self._slot, self._length)
        if self._known is not None:
            with self._context.device.scope():  # a copy, since this sequence's next step overwrites its own
                twin._known = self._known[0], self._context.device.frozen(self._known[1].copy())
        return twin

    def close(self) -> None:
        """Gives the cache row back. The tokens stay readable."""
        if not self._closed:
            self._require_open()
        self._known = None
        self._outputs = None
        self._closed = True
        self._give_up_row()
        self._slot.given = NOTHING  # an encoder's output and images' features are large

    def logits(self, last: int | None = None, **unknown: Never) -> Logits:
        """`[vocab]` for the next token, or `[last, vocab]` with a row after each of the last tokens. Yours to edit."""
        if unknown:
            arguments.refuse_unknown(unknown, ["last"])
        if last is None:
            return self._context.device.to_host(self.device_logits(), copy=True)
        self._require_tokens()
        if not 1 <= arguments.integer("last", last) <= self._length:
            raise InputError(f"last must be from 1 to the sequence's {self._length} tokens, not {last}.")
        return self._context.device.to_host(self._last_rows(int(last)), copy=False)

    def device_logits(self) -> Rows:
        """The next token's logits without a copy, in CuPy on CUDA. Not to be written; valid until the next pass."""
        if self._catch_up:
            self._catch_up()
        if self._known is None or self._known[0] != self._length:
            self._require_tokens()
            self._known = None  # its row may be the buffer that this pass writes
            if self._watched:
                return self._step_with(self._watched)
            self._known = self._length, self._context.next_logits(self._slot, self._slot.label, self._length)
        return self._known[1]

    def output(self, name: str) -> NDArray[Any]:
        """Another of the decoder's outputs at the last token. Unless it is among `outputs=`, that costs a step."""
        self._require_tokens()
        self._context.ports.checked_outputs([name])
        if self._outputs is None or self._outputs[0] != self._length or name not in self._outputs[1]:
            self._step_with((*self._watched, name))
        assert self._outputs
        return np.array(self._outputs[1][name])

    def _step_with(self, names: tuple[str, ...]) -> Rows:
        device, outputs = self._context.device, dict.fromkeys(names)
        rows = device.new_rows(1, self._context.vocab_size)
        self._context.evaluate([Read(self._slot, self._history(), rows, outputs)])
        self._known, self._outputs = (self._length, device.frozen(rows[0])), (self._length, outputs)
        return self._known[1]

    def logits_at(self, n: int) -> Logits:
        """The row after `tokens[: n + 1]`. A negative `n` counts from the end."""
        self._require_tokens()
        if not -self._length <= arguments.integer("n", n) < self._length:
            raise InputError(f"There is no position {n}: the sequence has {self._length} tokens.")
        end = int(n) % self._length + 1
        return self.logits() if end == self._length else self._read(end, 1)[0].copy()

    def score(self, content: Content) -> NDArray[np.float32]:
        """The log-probability of each token of a continuation. The sequence is left as it was."""
        self._require_tokens()
        piece, start = self._encode(content), self._length
        ids = piece.ids
        self._require_room(len(ids))
        if not len(ids):
            return np.empty(0, np.float32)
        scores = [logprob(self.logits(), ids[0])]
        # Images and further inputs go with a sequence's own tokens, so such content is appended to a fork.
        reader = self.fork() if piece.spans or piece.rows else self
        try:
            if reader is self:
                self._write_ahead(ids)
            else:
                reader.append(piece)
            for offset in range(1, len(ids), PASS_TOKENS):  # piecewise, since all the rows at once can be gigabytes
                targets = ids[offset : offset + PASS_TOKENS]
                scores += map(logprob, reader._read(start + offset - 1 + len(targets), len(targets)), targets)
        finally:
            self._slot.cached = min(self._slot.cached, start)
        return np.array(scores, np.float32)

    def _empty_twin(self) -> Self:
        return type(self)(self._context, self._tokenizer)

    def _reuse_prefix(self) -> None:
        """Starts from the longest prefix that any other sequence of the model, open or closed, has in the cache."""
        if self._uncached > 1:
            self._context.reuse(self._slot, self._history())

    def _marks(self) -> NDArray[np.int64]:
        return self._slot.given.marks(self._history())

    def _become(self, other: Self) -> None:
        """Takes the content of a sequence that has computed nothing, and keeps the cache as far as the two agree."""
        self.rewind(to=shared_length(self._marks(), other._marks()))
        self._extend(Piece(other._history()[self._length :]), other._slot.given)

    def _give_up_row(self) -> None:
        """The tokens are computed again when they are needed."""
        self._context.release(self._slot)

    @property
    def _ids(self) -> NDArray[np.int64]:
        """The tokens. Past the length, it may hold a draft that the cache has read ahead."""
        ids: NDArray[np.int64] = self._slot.label
        return ids

    @property
    def _uncached(self) -> int:
        return max(self._length - self._slot.cached, 0)

    def _history(self) -> NDArray[np.int64]:
        view: NDArray[np.int64] = self._slot.label[: self._length]
        view.flags.writeable = False
        return view

    def _last_rows(self, count: int) -> Rows:
        rows = self._context.device.new_rows(count, self._context.vocab_size)
        self._context.evaluate(self._reads_for(rows, self._length))
        return rows

    def _reads_for(self, rows: Rows, end: int) -> list[Read]:
        """What is needed to fill `rows` for the tokens before `end`, after copying in the one row that may be known."""
        if self._known is not None and self._known[0] == end - len(rows) + 1:
            with self._context.device.scope():
                rows[0] = self._known[1]
                rows = rows[1:]
        return [Read(self._slot, self._ids[:end], rows)] if len(rows) else []

    def _read(self, end: int, count: int) -> Logits:
        rows = self._context.device.new_rows(count, self._context.vocab_size)
        self._context.evaluate([Read(self._slot, self._ids[:end], rows)])
        return self._context.device.to_host(rows, copy=False)

    def _encode(self, content: Content) -> Piece:
        if isinstance(content, Piece):
            return content
        if isinstance(content, Mapping):
            return piece_of_inputs(content, self._context, self._slot.given.inputs)
        if isinstance(content, str):
            self._tokenizer.refuse_oversize(content, self._context.length)
            content = self._tokenizer.encode_after(self._history(), content)
        elif isinstance(content, Sized) and getattr(content, "ndim", 1) == 1 and not _are_floats(content):
            self._require_room(len(content))
        return Piece(token_ids(content, self._context.vocab_size))

    # The next methods order their steps so that an interrupt between any two loses only work.

    def _write_ahead(self, ids: NDArray[np.int64]) -> None:
        """Puts tokens past the sequence's end, where a pass can read them. They are not appended."""
        self._require_room(len(ids))
        end = self._length + len(ids)
        if end > len(self._ids):
            self._slot.label = np.resize(self._ids, 2 * end)
        self._slot.cached = min(self._slot.cached, self._length)
        self._ids[self._length : end] = ids

    def _extend(self, piece: Piece, given: Given | None = None) -> None:
        self._write_ahead(piece.ids)
        given = given or self._slot.given.extended(self._length, piece)
        if len(piece.ids):
            self._version += 1
            self._open_constraint = None
        self._set_content(given, self._length + len(piece.ids))

    def _truncate(self, length: int) -> None:
        self._version += 1
        self._slot.cached = min(self._slot.cached, length)
        if self._known is not None and self._known[0] > length:
            self._known = None
        if self._outputs is not None and self._outputs[0] > length:
            self._outputs = None
        self._open_constraint = self._constraint_at(length)
        self._set_content(self._slot.given.cut(length), length)

    def _set_content(self, given: Given, length: int) -> None:
        """Either without the other would put images at the wrong tokens, so an interrupt does not part them."""
        try:
            self._slot.given = given
            self._length = length
        except BaseException:
            self._slot.given = given
            self._length = length
            raise

    def _constraint_at(self, length: int) -> OpenConstraint | None:
        """For a sequence of the first `length` tokens, which must find the matcher's state by itself."""
        opened = self._open_constraint
        return OpenConstraint(opened.constraint, opened.start) if opened and opened.start < length else None

    def _require_open(self) -> None:
        """Comes first in every operation."""
        if self._catch_up:
            self._catch_up()
        if self._closed:
            raise InputError("This sequence is closed. Make a new one with model.sequence(seq.tokens).")
        if self._context.calling_back and self._context.calling_back == threading.get_ident():
            raise InputError(
                "A callback for a further input runs in the middle of a pass, so it cannot use that model's "
                "sequences. Compute its value from the tokens alone, or with another loaded model."
            )

    def _require_tokens(self) -> None:
        self._require_open()
        if not self._length:
            raise InputError("This sequence is empty, so it has no logits. Append a prompt first.")

    def _require_room(self, count: int) -> None:
        if self._length + count > self._context.length:
            raise ContextLengthError(
                f"{self._length} tokens and {count} more exceed the context length of {self._context.length}. "
                "Shorten the content, or rewind first."
            )
