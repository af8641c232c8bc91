"""YaRN (Peng et al., 2023), which stretches a rope over a longer context than the model was trained on."""

import math

import numpy as np
from numpy.typing import NDArray

from genloop.converter.config import Config


def yarn_frequencies(
    settings: Config, periods: NDArray[np.float32], original: int, factor: float
) -> NDArray[np.float32]:
    """Pairs that turn often within the `original` context keep their frequency, slow ones are divided by `factor`.

    `periods` has each pair's positions per radian.
    """
    first, last = _blended_pairs(settings, 2 * len(periods), original)
    ramp = (np.arange(len(periods), dtype=np.float32) - first) / (last - first)
    kept = 1 - np.clip(ramp, 0, 1)
    return np.asarray(1 / (factor * periods) * (1 - kept) + 1 / periods * kept, np.float32)


def yarn_amplitude(settings: Config, factor: float) -> float:
    """The gain on both queries and keys, which sharpens attention to make up for the longer context."""

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    if settings.get("mscale") and settings.get("mscale_all_dim"):
        implied = gain(settings.number("mscale")) / gain(settings.number("mscale_all_dim"))
    else:
        implied = gain(1)
    return settings.number("attention_factor", implied)


def _blended_pairs(settings: Config, width: int, original: int) -> tuple[float, float]:
    """Where the blend of kept and stretched frequencies begins and ends. `width` counts the rotated features."""
    theta = settings.number("rope_theta", 10000)
    if theta <= 1:
        raise settings.damaged(f"yarn needs a rope_theta above 1, not {theta}")

    def pair_that_turns(key: str, default: float) -> float:
        turns = settings.number(key) if settings.get(key) else default
        return width * (math.log(original / (2 * math.pi)) - math.log(turns)) / (2 * math.log(theta))

    first = pair_that_turns("beta_fast", 32)
    last = pair_that_turns("beta_slow", 1)
    if settings.values.get("truncate", True):
        first = math.floor(first)
        last = math.ceil(last)
    first = max(first, 0)
    last = min(last, width - 1)
    return first, (last + 0.001 if last == first else last)
