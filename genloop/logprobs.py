"""Log-probabilities from raw logits. Scoring and generating share this, so that they agree."""

import math

import numpy as np
from numpy.typing import NDArray


def log_normalizer(logits: NDArray[np.float32]) -> float:
    peak = logits.max()
    shifted = logits - peak
    return float(peak) + math.log(np.exp(shifted, out=shifted).sum())


def logprob(logits: NDArray[np.float32], token: int) -> float:
    return float(np.float32(float(logits[token]) - log_normalizer(logits)))
