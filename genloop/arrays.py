"""The array types that every layer shares."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Tokens = NDArray[np.int64]  # [length]
Logits = NDArray[np.float32]  # [vocab] or [rows, vocab], on the host


def shared_length(first: Sequence[object] | NDArray[Any], second: Sequence[object] | NDArray[Any]) -> int:
    """The length of the common prefix of two texts, or of two runs of tokens."""
    length = min(len(first), len(second))
    if isinstance(first, np.ndarray):
        differing = np.flatnonzero(first[:length] != second[:length])
        return int(differing[0]) if differing.size else length
    return next((index for index in range(length) if first[index] != second[index]), length)
