"""How far two texts, or two runs of tokens, agree."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray


def shared_length(first: Sequence[object] | NDArray[Any], second: Sequence[object] | NDArray[Any]) -> int:
    length = min(len(first), len(second))
    if isinstance(first, np.ndarray):
        differing = iter(np.flatnonzero(first[:length] != second[:length]))
        return int(next(differing, length))
    return next((index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), length)
