"""What a sequence's logits depend on besides its tokens. All of it is immutable, so forks share it."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from genloop.arrays import Tokens
from genloop.kv.prefixes import PREFIX_KEY, PrefixKeys
from genloop.runtime.device import Buffer

if TYPE_CHECKING:
    from genloop.loading.adapters import Adapter

# The inputs of a decoder with cross-attention to images.
IMAGES = "image_features"  # [1, images, rows, width]
IMAGE_MASK = "image_attention_mask"  # [1, tokens, images]

Callback = Callable[[Tokens], ArrayLike]  # gives an extra input's value for the last of these tokens
# Extra inputs that have a value for each token, by name: [positions, ...]. The last row serves all later positions.
TokenInputs = Mapping[str, NDArray[Any]]


@dataclass(frozen=True, eq=False)
class ImageSpan:
    """An image in a sequence. Row i of its features stands at `positions[i]`. A rewind into it cuts `positions`."""

    key: str  # a digest of its content
    positions: NDArray[np.int64]  # [rows], ascending
    features: Buffer  # float32 [rows, hidden]


@dataclass(frozen=True, eq=False)
class EncoderOutput:
    key: str  # a digest of `source`
    source: Mapping[str, NDArray[Any]]  # the encoder's inputs, which a saved sequence holds
    tensors: Mapping[str, Buffer]  # by the names of the decoder's inputs


@dataclass(frozen=True, eq=False)
class PrefixDigests:
    """What cached positions depend on besides their tokens. Unlike a `Conditioning`, it keeps nothing large alive."""

    key: str
    images: list[tuple[int, NDArray[np.int64]]]  # each one's digest and positions
    token_inputs: list[NDArray[np.int64]]  # for each input, its rows' digests

    def keys(self, tokens: Tokens, long_rope: bool = False, group: int = 0) -> PrefixKeys:
        digests = np.full(len(tokens), _hash(f"{self.key} long" if long_rope else self.key) ^ group)
        for digest, all_positions in self.images:
            positions = all_positions[all_positions < len(tokens)]
            digests[positions] ^= digest + np.arange(len(positions))
        for rows in self.token_inputs:
            digests ^= rows_at(rows, 0, len(tokens))
        keys = np.empty(len(tokens), PREFIX_KEY)
        keys["token"] = tokens
        keys["digest"] = digests
        return keys


@dataclass(frozen=True, eq=False)
class Conditioning:
    # These hold for the sequence's whole life.
    adapter: "Adapter | None" = None
    encoder_output: EncoderOutput | None = None
    inputs: Mapping[str, NDArray[Any] | Callback] = field(default_factory=dict)  # extra inputs of the decoder
    key: str = ""  # a digest of those three
    # These came with appended content.
    images: tuple[ImageSpan, ...] = ()
    token_inputs: TokenInputs = field(default_factory=dict)

    @functools.cached_property
    def digests(self) -> PrefixDigests:
        # Trailing zeros do not count, since the image mask gains a column of them with each later image.
        token_inputs = [
            np.array([_hash(row.tobytes().rstrip(b"\0"), name) for row in rows], np.int64)
            for name, rows in self.token_inputs.items()
        ]
        return PrefixDigests(self.key, [(_hash(image.key), image.positions) for image in self.images], token_inputs)

    def prefix_keys(self, tokens: Tokens) -> PrefixKeys:
        return self.digests.keys(tokens)

    def cut(self, length: int) -> "Conditioning":
        """The conditioning of the first `length` tokens."""
        images_fit = all(image.positions[-1] < length for image in self.images)
        if images_fit and all(len(rows) <= length for rows in self.token_inputs.values()):
            return self
        images = tuple(
            dataclasses.replace(image, positions=image.positions[image.positions < length])
            for image in self.images
            if image.positions[0] < length
        )
        token_inputs = {name: rows[:length] for name, rows in self.token_inputs.items() if length}
        if IMAGE_MASK in token_inputs:
            token_inputs[IMAGE_MASK] = token_inputs[IMAGE_MASK][:, : len(images)]
        return dataclasses.replace(self, images=images, token_inputs=token_inputs)

    def extended(self, length: int, images: tuple[ImageSpan, ...], token_inputs: TokenInputs) -> "Conditioning":
        """For `length` tokens followed by new ones. The arguments' positions count from the first new token."""
        if not images and not token_inputs:
            return self
        joined = dict(self.token_inputs)
        for name, new in token_inputs.items():
            old = rows_at(joined[name], 0, length) if name in joined else np.zeros((length, *new.shape[1:]), new.dtype)
            joined[name] = self._joined_mask(old, new, images) if name == IMAGE_MASK else np.concatenate([old, new])
        moved = [dataclasses.replace(image, positions=image.positions + length) for image in images]
        return dataclasses.replace(self, images=(*self.images, *moved), token_inputs=joined)

    def _joined_mask(self, old: NDArray[Any], new: NDArray[Any], new_images: tuple[ImageSpan, ...]) -> NDArray[Any]:
        """[tokens, images]. New tokens before the first new image go on seeing the earlier images."""
        earlier = len(self.images)
        mask = np.zeros((len(old) + len(new), earlier + len(new_images)), new.dtype)
        mask[len(old) :, earlier:] = new
        if earlier:
            end = len(old) + (new_images[0].positions[0] if new_images else len(new))
            mask[:end, :earlier] = rows_at(old, 0, end)
        return mask


UNCONDITIONED = Conditioning()


def rows_at(rows: NDArray[Any], start: int, end: int) -> NDArray[Any]:
    """The rows for these positions. The last row stands for all later ones."""
    return rows[np.minimum(np.arange(start, end), len(rows) - 1)]


def array_digest(arrays: Mapping[str, NDArray[Any]]) -> str:
    """Equal for equal names, types, shapes and values, whatever the strides."""
    digest = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype} {array.shape}".encode())
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def _hash(content: str | bytes, name: str = "") -> int:
    """62 bits, and 0 for no content."""
    data = content.encode() if isinstance(content, str) else content
    return int.from_bytes(hashlib.sha256(name.encode() + data).digest()[:8]) >> 2 if data else 0
