"""From audio to the encoder's input."""

from dataclasses import dataclass
from typing import Self

from genloop.errors import InputError, ModelError
from genloop.manifest import Manifest
from genloop.speech.audio import RATE, Audio, AudioSource, Samples
from genloop.speech.features import HOP, Features, whisper_features
from genloop.storage.files import damaged, positive_setting

_LARGE_V3_VOCABULARY = 51866  # the models that have it are those with 128 mels
_MAX_MELS, _MAX_POSITIONS = 512, 32768


@dataclass(frozen=True)
class Window:
    """What the encoder hears at once."""

    mels: int
    frames: int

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
        mels = positive_setting(
            extractor, "feature_size", path, 80 if manifest.vocab_size < _LARGE_V3_VOCABULARY else 128
        )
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
        return {"input_features": whisper_features(samples, self.mels, self.frames)[None]}


def source_inputs(manifest: Manifest, source: AudioSource, sample_rate: float | None) -> dict[str, Features]:
    window = Window.of(manifest)
    with Audio(source, sample_rate) as audio:
        samples = audio.read(0, window.samples + 1)
    if len(samples) > window.samples:
        raise InputError(
            f"The audio is longer than the {window.samples / RATE:g} seconds that a sequence can have as its source. "
            "Cut it, or use model.transcribe."
        )
    return window.inputs(samples)
