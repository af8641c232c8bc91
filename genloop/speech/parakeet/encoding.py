"""From samples to the frames that the loops walk."""

import numpy as np
from numpy.typing import NDArray

from genloop.errors import ModelError, NumericsError
from genloop.loading.layouts.frames import FrameManifest
from genloop.runtime.stage import Stage
from genloop.speech.audio import RATE, Samples
from genloop.speech.parakeet.settings import read_settings

Frames = NDArray[np.float32]  # [frames, width]: encodings for a transducer, and logits for CTC


class Encoder:
    def __init__(self, manifest: FrameManifest, stage: Stage) -> None:
        self.stage, self.settings = stage, read_settings(manifest, stage)
        self._gives_logits = "joint" not in manifest.stages

    def find_width(self) -> int:
        """Of a frame, by running a few."""
        return int(self.encode(np.zeros(4 * self.settings.frame_samples, np.float32)).shape[1])

    def encode(self, samples: Samples) -> Frames:
        features = self.settings.features(samples)
        hops, specs = features.shape[1], self.stage.inputs
        feeds = {name: features[None] if len(spec.shape) == 3 else np.array([hops]) for name, spec in specs.items()}
        outputs = list(self.stage.run(feeds).values())
        if (output := next((each for each in outputs if each.ndim == 3), None)) is None:
            raise ModelError(f"The encoder gives no frames: it has {', '.join(self.stage.outputs)}. Export it again.")
        valid = next((int(each[0]) for each in outputs if each.shape == (1,)), None)
        frames = np.ascontiguousarray((output[0] if self._gives_logits else output[0].T)[:valid], np.float32)
        if abs(len(frames) - hops / self.settings.subsampling) > 2:
            raise ModelError(
                f"The encoder made {len(frames)} frames of {hops}, but its subsampling_factor is "
                f"{self.settings.subsampling}. Correct that in the model's config."
            )
        if not np.isfinite(frames.max(axis=1) if self._gives_logits else frames).all():
            raise NumericsError("The encoder's output holds NaN or infinity. If it is 16-bit, use a wider export.")
        return frames


def probe(manifest: FrameManifest, stage: Stage) -> list[Frames]:
    """The frames of made-up sounds. Providers choose their kernels by the length."""
    return [Encoder(manifest, stage).encode(_notes(seconds)) for seconds in (1, 5, 40)]


def _notes(seconds: int) -> Samples:
    """Ten a second over hiss, so that no two frames are alike."""
    rng = np.random.default_rng(0)
    pitch, level = np.repeat(rng.random((2, 10 * seconds)), RATE // 10, axis=1)
    notes = level / 2 * np.sin(np.cumsum(pitch) * np.pi / 2)  # up to a quarter of the rate
    return np.asarray(notes + rng.normal(0, 0.01, len(notes)), np.float32)
