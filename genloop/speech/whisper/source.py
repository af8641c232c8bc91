"""From audio to the input of Whisper's encoder: the log-mel features of one window."""

from dataclasses import dataclass
from typing import Self

from genloop.errors import InputError, ModelError
from genloop.manifest import Manifest
from genloop.speech.audio import RATE, Audio, AudioSource, Samples
from genloop.speech.features import HOP, Features, whisper_features
from genloop.storage.files import damaged, positive_setting

_LARGE_V3_VOCABULARY = 51866  # the models that have it are those with 128 mels
_MAX_MELS = 512
_MAX_POSITIONS = 32768


@dataclass(frozen=True)
class Window:
    """The size of the encoder's input, which is 30 s in the published models."""

    mels: int
    frames: int  # of the features. The encoder has one position for every two

    @classmethod
    def of(cls, manifest: Manifest) -> Self:
        if manifest.family != "whisper":
            raise ModelError(
                f"{manifest.title} holds a {manifest.family or 'text'} model, which does not take audio. "
                "Load a Whisper or Parakeet model, such as openai/whisper-base."
            )
        path = manifest.folder / "config.json"  # for errors
        config = manifest.media_configs["config.json"]
        extractor = manifest.media_configs["preprocessor_config.json"]
        default_mels = 80 if manifest.vocab_size < _LARGE_V3_VOCABULARY else 128
        mels = positive_setting(extractor, "feature_size", path, default_mels)
        positions = positive_setting(config, "max_source_positions", path, 1500)
        mels = positive_setting(config, "num_mel_bins", path, mels)
        if mels > _MAX_MELS or positions > _MAX_POSITIONS:
            raise damaged(
                path,
                f"it has {mels} mels and {positions} positions, past the limits of {_MAX_MELS} and {_MAX_POSITIONS}",
            )
        return cls(mels, 2 * positions)

    @property
    def samples(self) -> int:
        return self.frames * HOP

    def inputs(self, samples: Samples) -> dict[str, Features]:
        """The features are `[1, mels, frames]`."""
        return {"input_features": whisper_features(samples, self.mels, self.frames)[None]}


def source_inputs(manifest: Manifest, source: AudioSource, sample_rate: float | None) -> dict[str, Features]:
    """The encoder's inputs for `model.sequence(source=audio)`."""
    window = Window.of(manifest)
    with Audio(source, sample_rate) as audio:
        samples = audio.read(0, window.samples + 1)
    if len(samples) > window.samples:
        raise InputError(
            f"The audio is longer than the {window.samples / RATE:g} seconds that a sequence can have as its source. "
            "Cut it, or use model.transcribe."
        )
    return window.inputs(samples)
