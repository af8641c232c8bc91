"""What a sequence's logits depend on besides its tokens. All of it is immutable, so forks share it."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from genloop.runtime.device import Buffer

if TYPE_CHECKING:
    from genloop.loading.adapters import Adapter

# A decoder with cross-attention to images: [1, images, rows, width], and [1, tokens, images].
IMAGES, IMAGE_MASK = "image_features", "image_attention_mask"

Callback = Callable[[NDArray[np.int64]], ArrayLike]


@dataclass(frozen=True, eq=False)
class Span:
    """An image. Row i of its features stands at `positions[i]`; a rewind into it leaves fewer positions."""

    key: str  # a digest of its content
    positions: NDArray[np.int64]
    features: Buffer  # float32 [rows, hidden]


@dataclass(frozen=True, eq=False)
class Encoded:
    """An encoder's work on one source."""

    key: str
    source: Mapping[str, NDArray[Any]]
    outputs: Mapping[str, Buffer]  # by the decoder's names


@dataclass(frozen=True, eq=False)
class Piece:
    """Checked content. Its spans and rows count from its first token."""

    ids: NDArray[np.int64]
    spans: tuple[Span, ...] = ()
    rows: Mapping[str, NDArray[Any]] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Given:
    adapter: "Adapter | None" = None
    encoded: Encoded | None = None
    inputs: Mapping[str, NDArray[Any] | Callback] = field(default_factory=dict)
    key: str = ""  # a digest of those three, which hold for the sequence's whole life
    # The rest came with appended content.
    spans: tuple[Span, ...] = ()
    rows: Mapping[str, NDArray[Any]] = field(default_factory=dict)  # [positions, ...]; the last row goes on

    def marks(self, tokens: NDArray[np.int64], long: bool = False) -> NDArray[np.int64]:
        """A number for each token. Two sequences can share their cache for as long as these agree."""
        if self is NOTHING and not long:
            return tokens
        marks = tokens ^ _number(f"{self.key} long" if long else self.key)
        for span in self.spans:
            inside = span.positions[span.positions < len(marks)]
            marks[inside] ^= _number(span.key) + np.arange(len(inside)) * (1 << 32)
        for numbers in self._row_numbers:
            marks ^= numbers[np.minimum(np.arange(len(marks)), len(numbers) - 1)]
        return marks

    @functools.cached_property
    def _row_numbers(self) -> list[NDArray[np.int64]]:
        # Trailing zeros do not count, since the image mask gains a column of them with each later image.
        return [
            np.array([_number(row.tobytes().rstrip(b"\0"), name) for row in rows], np.int64)
            for name, rows in self.rows.items()
        ]

    def cut(self, length: int) -> "Given":
        """For the first `length` tokens."""
        if all(span.positions[-1] < length for span in self.spans) and all(
            len(rows) <= length for rows in self.rows.values()
        ):
            return self
        spans = tuple(
            dataclasses.replace(span, positions=span.positions[span.positions < length])
            for span in self.spans
            if span.positions[0] < length
        )
        rows = {name: rows[:length] for name, rows in self.rows.items() if length}
        if IMAGE_MASK in rows:
            rows[IMAGE_MASK] = rows[IMAGE_MASK][:, : len(spans)]
        return dataclasses.replace(self, spans=spans, rows=rows)

    def extended(self, length: int, piece: Piece) -> "Given":
        """For `length` tokens followed by the piece."""
        if not piece.spans and not piece.rows:
            return self
        rows = dict(self.rows)
        for name, new in piece.rows.items():
            old = continued(rows[name], 0, length) if name in rows else np.zeros((length, *new.shape[1:]), new.dtype)
            rows[name] = self._joined_mask(old, piece) if name == IMAGE_MASK else np.concatenate([old, new])
        moved = (dataclasses.replace(span, positions=span.positions + length) for span in piece.spans)
        return dataclasses.replace(self, spans=(*self.spans, *moved), rows=rows)

    def _joined_mask(self, old: NDArray[Any], piece: Piece) -> NDArray[Any]:
        """The piece's columns are new images. Its tokens before the first of them go on seeing the earlier ones."""
        earlier, new = len(self.spans), piece.rows[IMAGE_MASK]
        mask = np.zeros((len(old) + len(new), earlier + len(piece.spans)), new.dtype)
        mask[len(old) :, earlier:] = new
        if earlier:
            before = piece.spans[0].positions[0] if piece.spans else len(new)
            mask[: len(old) + before, :earlier] = continued(old, 0, len(old) + before)
        return mask


NOTHING = Given()


def continued(rows: NDArray[Any], start: int, end: int) -> NDArray[Any]:
    """Those positions' rows, the last one standing for all later ones."""
    return rows[np.minimum(np.arange(start, end), len(rows) - 1)]


def array_digest(arrays: Mapping[str, NDArray[Any]]) -> str:
    """Equal for equal names, types, shapes and values, whatever the strides."""
    digest = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype} {array.shape}".encode())
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def _number(content: str | bytes, name: str = "") -> int:
    """0 for no content, so that a plain sequence's marks are its tokens."""
    data = content.encode() if isinstance(content, str) else content
    return int.from_bytes(hashlib.sha256(name.encode() + data).digest()[:8]) >> 2 if data else 0
