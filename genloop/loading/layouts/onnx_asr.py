"""NeMo's own export with a vocab.txt, as onnx-asr keeps it. A transducer's decoder and joint are one graph."""

from pathlib import Path

from genloop.errors import ModelError
from genloop.loading.layouts import configs, frames
from genloop.loading.layouts.wanted import Files, Graphs, Wanted
from genloop.manifest import Manifest
from genloop.storage.files import read_json

_TYPES = ("nemo-conformer-ctc", "nemo-conformer-rnnt", "nemo-conformer-tdt")
_SETTINGS = {
    "features_size": "num_mels",
    "subsampling_factor": "subsampling_factor",
    "max_tokens_per_step": "max_symbols_per_step",
}


def pick(files: Files, wanted: Wanted) -> Graphs | None:
    if "vocab.txt" not in files:
        return None
    transducer = frames.pick_stems({"encoder": "encoder-model", "joint": "decoder_joint-model"}, files, wanted)
    if transducer or "tokenizer.json" in files:  # a text model may have a vocab.txt and a model.onnx too
        return transducer
    return frames.pick_stems({"encoder": "model"}, files, wanted)


def read(folder: Path, graphs: Graphs) -> Manifest:
    if (kind := configs.family(folder)) and kind not in _TYPES:
        raise ModelError(
            f"{folder} holds a {kind} model with a vocab.txt. genloop runs {', '.join(_TYPES)} from such a folder; "
            "a text model needs its tokenizer.json."
        )
    config = read_json(folder / "config.json", optional=True)
    settings = {ours: config[theirs] for theirs, ours in _SETTINGS.items() if theirs in config}
    return frames.described(folder, "onnx-asr", graphs, "vocab.txt", settings=settings)
