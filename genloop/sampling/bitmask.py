"""Applies a sampler to a row of logits, wherever that row lives."""

import math
import numbers
import reprlib
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from genloop.errors import InputError
from genloop.logprobs import logprob
from genloop.runtime.device import Device, Rows
from genloop.sampling.sampler import Chooser, Tokens, greedy


def picker_for(device: Device) -> "Picker":
    if not device.samples:
        return Picker()
    from genloop.sampling.cuda_picker import CudaPicker

    return CudaPicker(cast(Any, device))


class Picker:
    """For logits on the host."""

    def pick(
        self, sampler: Chooser | None, history: Tokens, logits: Rows, allowed: NDArray[np.uint32] | None
    ) -> tuple[int, float]:
        """A token, and its log-probability by the raw `logits`, which are not written to.

        `allowed` has a bit for each token: see `allow_all`.
        """
        working = logits if sampler is None and allowed is None else logits.copy()
        if allowed is not None:
            apply_bitmask(working, allowed)
        token = greedy(history, working) if sampler is None else checked_token(sampler(history, working), len(logits))
        return token, logprob(logits, token)


def allow_all(vocab_size: int) -> NDArray[np.uint32]:
    """Token t is bit t % 32 of word t // 32."""
    return np.full(-(-vocab_size // 32), 0xFFFFFFFF, np.uint32)


def forbid(allowed: NDArray[np.uint32], tokens: tuple[int, ...]) -> NDArray[np.uint32]:
    for token in tokens:
        allowed[token // 32] &= ~np.uint32(1 << token % 32)
    return allowed


def is_allowed(allowed: NDArray[np.uint32], token: int) -> bool:
    return bool(allowed[token // 32] >> token % 32 & 1)


def apply_bitmask(logits: NDArray[np.float32], allowed: NDArray[np.uint32]) -> None:
    banned = np.unpackbits((~allowed).view(np.uint8), count=len(logits), bitorder="little")
    np.putmask(logits, banned.view(bool), -math.inf)


def checked_token(token: Any, vocab_size: int) -> int:
    if not isinstance(token, int) and getattr(token, "shape", None) == () and hasattr(token, "item"):
        token = token.item()  # a scalar of NumPy or of another array library
    if isinstance(token, bool) or not isinstance(token, numbers.Integral) or not 0 <= int(token) < vocab_size:
        raise InputError(
            f"The sampler returned {reprlib.repr(token)}. It must return one token id, from 0 to {vocab_size - 1}."
        )
    return int(token)
