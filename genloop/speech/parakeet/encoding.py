"""Audio of any length as one run of encoder frames.

Chunks overlap, and each frame is taken from only one of them. Two chunks may put the same token a frame or two apart,
so the change from one to the next is made where they agree best:

    chunk 1   |=======================:-----|
    chunk 2                    |------:==================:-----|
"""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from genloop.errors import ModelError, NumericsError
from genloop.runtime.stage import Stage
from genloop.speech.audio import RATE, Audio, Samples
from genloop.speech.loudness import is_silent
from genloop.speech.parakeet.settings import FrameSettings

Frames = NDArray[np.float32]  # [frames, width]: encodings for a transducer, and logits for CTC
_SEAM_FRAMES = 8  # that are compared around a seam


class Encoder:
    def __init__(self, stage: Stage, settings: FrameSettings, *, gives_logits: bool) -> None:
        self._stage, self._settings, self._gives_logits = stage, settings, gives_logits

    def encode(self, samples: Samples) -> Frames:
        features = self._settings.features(samples)
        hops, specs = features.shape[1], self._stage.inputs
        feeds = {name: features[None] if len(spec.shape) == 3 else np.array([hops]) for name, spec in specs.items()}
        outputs = list(self._stage.run(feeds).values())
        if (output := next((each for each in outputs if each.ndim == 3), None)) is None:
            raise ModelError(f"The encoder gives no frames: it has {', '.join(self._stage.outputs)}. Export it again.")
        valid = next((int(each[0]) for each in outputs if each.shape == (1,)), None)
        frames = np.ascontiguousarray((output[0] if self._gives_logits else output[0].T)[:valid], np.float32)
        if abs(len(frames) - hops / self._settings.subsampling) > 2:
            raise ModelError(
                f"The encoder made {len(frames)} frames of {hops}, but its subsampling_factor is "
                f"{self._settings.subsampling}. Correct that in the model's config."
            )
        if not np.isfinite(frames.max(axis=1) if self._gives_logits else frames).all():
            raise NumericsError("The encoder's output holds NaN or infinity. If it is 16-bit, use a wider export.")
        return frames

    def runs(self, audio: Audio, chunk_seconds: float) -> Iterator[tuple[int, Frames]]:
        """Runs of frames, each with the index of its first. Only a silent chunk leaves a gap between two."""
        step = self._settings.frame_samples
        length = max(round(chunk_seconds * RATE / step), 5)
        stride = length - length // 5
        first, taken, held = 0, 0, None  # `held` is the last chunk's frames from `first` on
        while True:
            samples = audio.read(first * step, length * step + 1)
            is_last, samples = len(samples) <= length * step, samples[: length * step]
            is_heard = len(samples) >= 2 * self._settings.features.hop and not is_silent(samples)
            frames = self.encode(samples) if is_heard else None
            if held is not None and frames is not None:
                taken = _seam(held, frames, _probabilities if self._gives_logits else np.asarray)
                yield first, held[:taken]
            elif held is not None:
                yield first, held
            if frames is not None:
                yield first + taken, frames[taken : None if is_last else stride]
            if is_last:
                return
            first, taken, held = first + stride, 0, None if frames is None else frames[stride:]


def _probabilities(logits: Frames) -> Frames:
    weights: Frames = np.exp(logits - logits.max(axis=1, keepdims=True))
    weights /= weights.sum(axis=1, keepdims=True)
    return weights


def _seam(earlier: Frames, later: Frames, comparable: Callable[[Frames], Frames]) -> int:
    """How many frames of the overlap to take from the earlier chunk. Neither is trusted near its own edge."""
    count = min(len(earlier), len(later))
    if count < _SEAM_FRAMES:
        return count // 2
    differences = np.abs(comparable(earlier[:count]) - comparable(later[:count])).sum(axis=1)
    around = np.convolve(differences, np.ones(_SEAM_FRAMES))[_SEAM_FRAMES // 2 - 1 :]  # [i] straddles i - 1 and i
    margin = count // 4
    return margin + int(around[margin : count - margin].argmin())
