"""A recognizer's settings, from its config, its encoder's metadata and its signature."""

import math
from dataclasses import dataclass
from typing import Any

from genloop.errors import ModelError
from genloop.loading.layouts.frames import FrameManifest
from genloop.runtime.stage import Stage
from genloop.speech.audio import RATE
from genloop.speech.features import ParakeetFeatures
from genloop.storage.files import damaged, positive_setting


@dataclass(frozen=True)
class FrameSettings:
    features: ParakeetFeatures
    subsampling: int  # hops to an encoder frame
    max_symbols: int  # tokens at one frame
    blank: int | None
    durations: tuple[int, ...]  # what each of a TDT's duration logits stands for, if the config says

    @property
    def frame_samples(self) -> int:
        return self.features.hop * self.subsampling


def read_settings(manifest: FrameManifest, encoder: Stage) -> FrameSettings:
    folder, metadata = manifest.folder, encoder.session.get_modelmeta().custom_metadata_map
    signals = [spec.shape for spec in encoder.inputs.values() if len(spec.shape) == 3]
    is_nemo = manifest.layout != "sherpa-onnx" or metadata.get("model_type", "EncDec").startswith("EncDec")
    if len(signals) != 1 or len(encoder.inputs) > 2 or not is_nemo or metadata.get("is_giga_am", "0") != "0":
        raise ModelError(
            f"The encoder in {folder} is not that of an offline NeMo model: it takes {', '.join(encoder.inputs)}, and "
            f"its type is {metadata.get('model_type', 'not stated')}. Use an export of Parakeet that does not stream."
        )
    normalization = metadata.get("normalize_type", "per_feature")
    if normalization not in ("per_feature", "", "NA"):
        raise ModelError(f"The model in {folder} normalizes by {normalization!r}. Only per_feature is supported.")
    keys = {"feat_dim": "num_mels", "subsampling_factor": "subsampling_factor"}
    stated: dict[str, Any] = {
        ours: int(metadata[key]) for key, ours in keys.items() if metadata.get(key, "").isdecimal()
    }
    stated |= manifest.settings

    def size(key: str, default: int, most: int = 4096) -> int:
        if (value := positive_setting(stated, key, folder, default)) > most:
            raise damaged(folder, f"{key} is {value}, and the limit is {most}")
        return value

    def amount(key: str, default: float) -> float:
        if type(value := stated.get(key, default)) not in (int, float) or not 0 <= value < math.inf:
            raise damaged(folder, f"{key} must be 0 or a positive number, not {value!r}")
        return float(value)

    if stated.get("sample_rate", RATE) != RATE:
        raise ModelError(f"The model in {folder} hears {stated['sample_rate']} Hz. Only {RATE} Hz is supported.")
    blank, durations = stated.get("blank_id"), stated.get("tdt_durations") or []
    ids = [0 if blank is None else blank, *durations] if isinstance(durations, list) else [None]
    if any(type(value) is not int or value < 0 for value in ids):
        raise damaged(folder, f"blank_id and tdt_durations must be whole numbers, not {blank!r} and {durations!r}")
    usual = ParakeetFeatures()
    features = ParakeetFeatures(
        mels=mels if isinstance(mels := signals[0][1], int) else size("num_mels", usual.mels),
        fft=(fft := size("fft_size", usual.fft)),
        window=size("win_length", usual.window, fft),
        hop=size("hop_length", usual.hop),
        emphasis=amount("preemph", usual.emphasis),
        floor=amount("log_eps", usual.floor) or usual.floor,
        normalized=normalization == "per_feature",
    )
    subsampling, max_symbols = size("subsampling_factor", 8, 64), size("max_symbols_per_step", 10)
    return FrameSettings(features, subsampling, max_symbols, blank, tuple(durations))
