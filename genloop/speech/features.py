"""The front ends: log-mel features of 16 kHz audio, always in float32.

Nothing here calls BLAS, whose threads would go on spinning while onnxruntime needs the cores.
"""

import functools
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from genloop.speech.audio import RATE, Samples

HOP = 160  # samples from one frame of features to the next
Features = NDArray[np.float32]  # [mels, frames]

_FRAMES_AT_ONCE = 256  # these stay in the processor's cache
_WHISPER_FFT = 400
# Slaney's mel scale is linear up to the knee, and logarithmic above it.
_KNEE_HZ = 1000.0
_KNEE_MEL = 15.0
_LOG_STEP = np.log(6.4) / 27


def whisper_features(samples: Samples, mels: int = 80, frames: int = 3000) -> Features:
    """Whisper's log-mel spectrogram of one window. Shorter audio is padded with silence."""
    padded = np.zeros(frames * HOP, np.float32)
    padded[: len(samples)] = samples
    centred = np.pad(padded, _WHISPER_FFT // 2, "reflect")
    window = np.hanning(_WHISPER_FFT + 1)[:-1]  # periodic
    sounding = min(frames, (len(samples) + _WHISPER_FFT // 2) // HOP + 1)  # later frames see only padding
    energy = np.zeros((mels, frames), np.float32)
    energy[:, :sounding] = _mel_energy(centred, window, HOP, sounding, mels)
    logs = np.log10(np.maximum(energy, 1e-10, out=energy), out=energy)
    scaled: Features = (np.maximum(logs, logs.max() - 8) + 4) / 4
    return scaled


@dataclass(frozen=True)
class ParakeetFeatures:
    """NeMo's front end. The audio must be at least two hops long."""

    mels: int = 80
    fft: int = 512
    window: int = 400
    hop: int = HOP
    emphasis: float = 0.97  # the pre-emphasis coefficient
    floor: float = 2**-24  # added before the logarithm
    normalized: bool = True  # each mel band gets mean 0 and deviation 1

    def __call__(self, samples: Samples) -> Features:
        emphasized = np.concatenate([samples[:1], samples[1:] - np.float32(self.emphasis) * samples[:-1]])
        margin = self.fft - self.window
        window = np.pad(np.hanning(self.window), (margin // 2, margin - margin // 2))
        energy = _mel_energy(np.pad(emphasized, self.fft // 2), window, self.hop, len(samples) // self.hop, self.mels)
        logs: Features = np.log(energy + np.float32(self.floor))
        if self.normalized:
            logs -= logs.mean(axis=1, keepdims=True, dtype=np.float64).astype(np.float32)
            logs /= logs.std(axis=1, ddof=1, keepdims=True) + np.float32(1e-5)
        return logs


def _mel_energy(padded: Samples, window: NDArray[np.floating], hop: int, frames: int, mels: int) -> Features:
    """The power spectrum of each frame, summed into mel bands."""
    framed = sliding_window_view(padded, len(window))[::hop][:frames]  # [frames, fft]
    taper = window.astype(np.float32)
    power = np.empty((len(window) // 2 + 1, frames), np.float32)  # [bins, frames]
    for start in range(0, frames, _FRAMES_AT_ONCE):
        spectrum = np.fft.rfft(framed[start : start + _FRAMES_AT_ONCE] * taper)
        power[:, start : start + _FRAMES_AT_ONCE] = (spectrum.real**2 + spectrum.imag**2).T
    energy = np.empty((mels, frames), np.float32)
    for row, (first, weights) in zip(energy, _mel_filters(len(power), mels), strict=True):
        np.einsum("b,bf->f", weights, power[first : first + len(weights)], out=row)
    return energy


@functools.cache
def _mel_filters(bins: int, mels: int) -> list[tuple[int, NDArray[np.float32]]]:
    """Triangular filters of equal area. Each is given as its first bin, and its weights from there on."""
    steps = np.linspace(0, _KNEE_MEL + np.log(RATE / 2 / _KNEE_HZ) / _LOG_STEP, mels + 2)
    corners = _KNEE_HZ * np.where(steps < _KNEE_MEL, steps / _KNEE_MEL, np.exp((steps - _KNEE_MEL) * _LOG_STEP))
    hertz = np.linspace(0, RATE / 2, bins)
    filters = []
    for low, peak, high in sliding_window_view(corners, 3):
        first, end = np.searchsorted(hertz, [low, high])
        weights = np.interp(hertz[first:end], [low, peak, high], [0, 2 / (high - low), 0])
        filters.append((int(first), weights.astype(np.float32)))
    return filters
