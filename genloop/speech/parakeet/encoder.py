"""Runs a NeMo encoder, from samples to frames. Its settings come from the config, its metadata and its signature."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from genloop.errors import ModelError, NumericsError
from genloop.loading.layouts.frames import FrameManifest
from genloop.runtime.stage import Stage
from genloop.speech.audio import RATE, Samples
from genloop.speech.features import ParakeetFeatures
from genloop.storage.files import damaged, positive_setting

Frames = NDArray[np.float32]  # [frames, width]: encodings for a transducer, and logits for CTC

_METADATA_NAMES = {"feat_dim": "num_mels", "subsampling_factor": "subsampling_factor"}  # sherpa-onnx's, and genai's


@dataclass(frozen=True)
class FrameSettings:
    features: ParakeetFeatures
    subsampling: int  # feature hops per encoder frame
    max_symbols: int  # the most tokens that a transducer may emit at one frame
    blank: int | None  # the blank's id, if the config says
    durations: tuple[int, ...]  # the frames that each of a TDT's duration logits stands for, if the config says

    @property
    def frame_samples(self) -> int:
        return self.features.hop * self.subsampling


class FrameEncoder:
    """The log-mel front end and the encoder stage."""

    def __init__(self, manifest: FrameManifest, stage: Stage) -> None:
        self.stage = stage
        self.settings = _read_settings(manifest, stage)
        self._gives_logits = "joint" not in manifest.stages  # a CTC model is this one graph

    def find_width(self) -> int:
        """The width of a frame, found by encoding a little silence."""
        silence = np.zeros(4 * self.settings.frame_samples, np.float32)
        return int(self.encode(silence).shape[1])

    def encode(self, samples: Samples) -> Frames:
        features = self.settings.features(samples)  # [mels, hops]
        hops = features.shape[1]
        # Exporters name the tensors differently. The one of rank 3 is the signal, and the other is its length.
        feeds = {
            name: features[None] if len(spec.shape) == 3 else np.array([hops])
            for name, spec in self.stage.inputs.items()
        }
        outputs = list(self.stage.run(feeds).values())
        output = next((each for each in outputs if each.ndim == 3), None)
        if output is None:
            raise ModelError(f"The encoder gives no frames: it has {', '.join(self.stage.outputs)}. Export it again.")
        valid_frames = next((int(each[0]) for each in outputs if each.shape == (1,)), None)
        padded = output[0] if self._gives_logits else output[0].T  # encodings come as [1, width, frames]
        frames = np.ascontiguousarray(padded[:valid_frames], np.float32)
        if abs(len(frames) - hops / self.settings.subsampling) > 2:
            raise ModelError(
                f"The encoder made {len(frames)} frames of {hops}, but its subsampling_factor is "
                f"{self.settings.subsampling}. Correct that in the model's config."
            )
        must_be_finite = frames.max(axis=1) if self._gives_logits else frames  # a logit may be -inf
        if not np.isfinite(must_be_finite).all():
            raise NumericsError("The encoder's output holds NaN or infinity. If it is 16-bit, use a wider export.")
        return frames


def _read_settings(manifest: FrameManifest, encoder: Stage) -> FrameSettings:
    folder = manifest.folder
    metadata = encoder.session.get_modelmeta().custom_metadata_map
    signal_shapes = [spec.shape for spec in encoder.inputs.values() if len(spec.shape) == 3]  # [batch, mels, hops]
    is_nemo = manifest.layout != "sherpa-onnx" or metadata.get("model_type", "EncDec").startswith("EncDec")
    if len(signal_shapes) != 1 or len(encoder.inputs) > 2 or not is_nemo or metadata.get("is_giga_am", "0") != "0":
        raise ModelError(
            f"The encoder in {folder} is not that of an offline NeMo model: it takes {', '.join(encoder.inputs)}, and "
            f"its type is {metadata.get('model_type', 'not stated')}. Use an export of Parakeet that does not stream."
        )
    normalization = metadata.get("normalize_type", "per_feature")
    if normalization not in ("per_feature", "", "NA"):
        raise ModelError(f"The model in {folder} normalizes by {normalization!r}. Only per_feature is supported.")
    stated: dict[str, Any] = {
        name: int(metadata[key]) for key, name in _METADATA_NAMES.items() if metadata.get(key, "").isdecimal()
    }
    stated |= manifest.settings

    def size(key: str, default: int, limit: int = 4096) -> int:
        value = positive_setting(stated, key, folder, default)
        if value > limit:
            raise damaged(folder, f"{key} is {value}, and the limit is {limit}")
        return value

    def amount(key: str, default: float) -> float:
        value = stated.get(key, default)
        if type(value) not in (int, float) or not 0 <= value < math.inf:
            raise damaged(folder, f"{key} must be 0 or a positive number, not {value!r}")
        return float(value)

    if stated.get("sample_rate", RATE) != RATE:
        raise ModelError(f"The model in {folder} hears {stated['sample_rate']} Hz. Only {RATE} Hz is supported.")
    blank = stated.get("blank_id")
    durations = stated.get("tdt_durations") or []
    is_blank_valid = blank is None or _is_whole_number(blank)
    are_durations_valid = isinstance(durations, list) and all(map(_is_whole_number, durations))
    if not (is_blank_valid and are_durations_valid):
        raise damaged(folder, f"blank_id and tdt_durations must be whole numbers, not {blank!r} and {durations!r}")

    defaults = ParakeetFeatures()
    declared_mels = signal_shapes[0][1]
    mels = declared_mels if isinstance(declared_mels, int) else size("num_mels", defaults.mels)
    fft = size("fft_size", defaults.fft)
    features = ParakeetFeatures(
        mels=mels,
        fft=fft,
        window=size("win_length", defaults.window, limit=fft),
        hop=size("hop_length", defaults.hop),
        emphasis=amount("preemph", defaults.emphasis),
        floor=amount("log_eps", defaults.floor) or defaults.floor,
        normalized=normalization == "per_feature",
    )
    return FrameSettings(
        features=features,
        subsampling=size("subsampling_factor", 8, limit=64),
        max_symbols=size("max_symbols_per_step", 10),
        blank=blank,
        durations=tuple(durations),
    )


def _is_whole_number(value: Any) -> bool:
    return type(value) is int and value >= 0


def probe(manifest: FrameManifest, stage: Stage) -> list[Frames]:
    """For the self-check: the frames of made-up sounds of several lengths, since providers pick kernels by length."""
    return [FrameEncoder(manifest, stage).encode(_notes(seconds)) for seconds in (1, 5, 40)]


def _notes(seconds: int) -> Samples:
    """Ten random notes a second over hiss, so that no two frames are alike."""
    rng = np.random.default_rng(0)
    pitch, level = np.repeat(rng.random((2, 10 * seconds)), RATE // 10, axis=1)
    notes = level / 2 * np.sin(np.cumsum(pitch) * np.pi / 2)  # up to a quarter of the rate
    return np.asarray(notes + rng.normal(0, 0.01, len(notes)), np.float32)
