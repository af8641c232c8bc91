"""Sets of allowed tokens, in the form that llguidance gives and the CUDA kernels take."""

import math

import numpy as np
from numpy.typing import NDArray

from genloop.arrays import Logits

Bitmask = NDArray[np.uint32]  # [ceil(vocab / 32)]: token t is allowed if bit t % 32 of word t // 32 is set


def allow_all(vocab_size: int) -> Bitmask:
    return np.full(math.ceil(vocab_size / 32), 0xFFFFFFFF, np.uint32)


def forbid(allowed: Bitmask, tokens: tuple[int, ...]) -> Bitmask:
    for token in tokens:
        allowed[token // 32] &= ~np.uint32(1 << (token % 32))
    return allowed


def is_allowed(allowed: Bitmask, token: int) -> bool:
    word, bit = divmod(token, 32)
    return bool((allowed[word] >> bit) & 1)


def only_token(allowed: Bitmask) -> int | None:
    """The one token that is allowed, or None if there is a choice."""
    if np.count_nonzero(allowed) != 1:
        return None
    word = int(allowed.argmax())
    bits = int(allowed[word])
    return 32 * word + bits.bit_length() - 1 if bits.bit_count() == 1 else None


def apply_bitmask(logits: Logits, allowed: Bitmask) -> None:
    """Sets the other tokens' logits [vocab] to -inf, in place."""
    banned = np.unpackbits((~allowed).view(np.uint8), count=len(logits), bitorder="little")
    np.putmask(logits, banned.view(bool), -math.inf)
