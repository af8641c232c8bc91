"""Finds silence, pauses and voice activity from the signal's energy, without a model."""

import numpy as np
from numpy.typing import NDArray

from genloop.speech.audio import RATE, Samples

STEP = RATE // 50  # samples over which a level is measured
_SILENT_LEVEL = 5e-5  # -86 dB: just above the dither of 16-bit audio
_PAUSE_STEPS = 24  # the length of the pause that `quietest` looks for
_BLOCK = RATE // 10  # samples in one spectrum, about half a syllable. It has a bin every 10 Hz
_BAND_STARTS = (15, 55, 95, 140, 200, 280, 400, 560)  # bins
_OPENING_BLOCKS = 20  # from which `leading_background` takes the noise floor
_FAINT_RATIO = 0.01  # a block with less of the loud blocks' power is no voice
_STANDS_OUT_RATIO = 4  # times the noise floor's power, which steady noise does not reach by chance


def _levels(samples: Samples) -> NDArray[np.float32]:
    """`[steps]`: the RMS of each step, without any DC offset."""
    steps = np.pad(samples, (0, -len(samples) % STEP), "edge").reshape(-1, STEP)
    levels: NDArray[np.float32] = steps.std(axis=1)
    return levels


def leading_silence(samples: Samples) -> int:
    """How many samples pass before the first sound, or all of them."""
    sounding = np.flatnonzero(_levels(samples) > _SILENT_LEVEL)
    return int(sounding[0]) * STEP if len(sounding) else len(samples)


def is_silent(samples: Samples) -> bool:
    return leading_silence(samples) == len(samples)


def leading_background(samples: Samples) -> int:
    """How many samples pass before anything stands out from steady hiss or hum, or all of them.

    Each band is compared with its own floor, so a voice stands out even from noise that is louder on the whole.
    """
    bands = _band_power(samples)
    rises = np.flatnonzero(_stands_out(bands, bands[:_OPENING_BLOCKS]))
    return int(rises[0]) * _BLOCK if len(rises) else len(samples)


class Voicing:
    """Tells how much of a stretch could be a voice: it stands out, and is not far below the loud parts."""

    def __init__(self, samples: Samples) -> None:
        bands = _band_power(samples)
        power = bands.sum(axis=1)
        self._voiced = _stands_out(bands, bands) & (power > _FAINT_RATIO * _quantile(power, 0.95))

    def seconds(self, start: int, end: int) -> float:
        """The seconds of voice between two samples."""
        return int(self._voiced[start // _BLOCK : end // _BLOCK].sum()) * _BLOCK / RATE


def _band_power(samples: Samples) -> NDArray[np.float32]:
    """The power, as `[blocks, bands]`."""
    blocks = np.resize(samples, (max(len(samples) // _BLOCK, 1), _BLOCK))
    power = np.abs(np.fft.rfft(blocks * np.hanning(_BLOCK).astype(np.float32))) ** 2
    bands: NDArray[np.float32] = np.add.reduceat(power, _BAND_STARTS, axis=1)
    return bands


def _stands_out(bands: NDArray[np.float32], background: NDArray[np.float32]) -> NDArray[np.bool_]:
    """`[blocks]`: whether any band of a block is well above the noise floor of `background`."""
    floor = _quantile(background, 0.25)
    return np.asarray((bands > _STANDS_OUT_RATIO * floor + 1e-5 * floor.sum()).any(axis=1))


def _quantile(values: NDArray[np.float32], share: float) -> NDArray[np.float32]:
    return np.asarray(np.sort(values, axis=0)[int(share * len(values))])


def quietest(samples: Samples) -> int:
    """The sample in the middle of the quietest stretch, at a whole step. Of equally quiet ones, the last is taken."""
    energy = np.convolve(_levels(samples) ** 2, np.hanning(_PAUSE_STEPS + 2)[1:-1], "valid")
    first_step = len(energy) - 1 - int(energy[::-1].argmin())
    return (first_step + _PAUSE_STEPS // 2) * STEP
