"""Silence and pauses, told by the level alone."""

import numpy as np
from numpy.typing import NDArray

from genloop.speech.audio import RATE, Samples

STEP = RATE // 50
_SILENT = 5e-5  # -86 dB: just above the dither of 16-bit audio
_PAUSE_STEPS = 12


def _levels(samples: Samples, step: int) -> NDArray[np.float32]:
    """Of each step, without a constant offset."""
    levels: NDArray[np.float32] = np.pad(samples, (0, -len(samples) % step), "edge").reshape(-1, step).std(axis=1)
    return levels


def leading_silence(samples: Samples) -> int:
    """How many samples pass before the first sound, or all of them."""
    sounding = np.flatnonzero(_levels(samples, STEP) > _SILENT)
    return int(sounding[0]) * STEP if len(sounding) else len(samples)


def is_silent(samples: Samples) -> bool:
    return leading_silence(samples) == len(samples)


def is_steady(samples: Samples) -> bool:
    """Whether nothing stands out from the usual level, as with hiss or hum. Syllables do."""
    levels = _levels(samples, 5 * STEP)
    return bool(levels.max() < 1.5 * np.median(levels))


def quietest(samples: Samples) -> int:
    """The middle of the best pause, at a whole step. Of equal ones it is the last."""
    energy = np.convolve(_levels(samples, STEP) ** 2, np.hanning(_PAUSE_STEPS + 2)[1:-1], "valid")
    return (len(energy) - 1 - int(energy[::-1].argmin()) + _PAUSE_STEPS // 2) * STEP
