"""The layouts of CTC and transducer models, which decode an encoder's frames: sherpa-onnx's and onnx-asr's.

sherpa-onnx keeps a NeMo model's settings in the encoder's metadata. onnx-asr keeps NeMo's own export with a vocab.txt,
and there a transducer's decoder and joint are one graph.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from genloop.errors import ModelError
from genloop.loading.configs import ModelConfigs
from genloop.loading.layouts.layout import ExportQuery, Files, Graphs, Layout
from genloop.manifest import Manifest

_SUFFIXES = {"fp32": "", "int8": ".int8", "fp16": ".fp16", "bf16": ".bf16", "int4": ".int4"}
_ONNX_ASR_TYPES = ("nemo-conformer-ctc", "nemo-conformer-rnnt", "nemo-conformer-tdt")
_GENAI_NAMES = {  # of onnx-asr's settings
    "features_size": "num_mels",
    "subsampling_factor": "subsampling_factor",
    "max_tokens_per_step": "max_symbols_per_step",
}


@dataclass(frozen=True)
class FrameManifest(Manifest):
    """Its stages are an "encoder" and, in a transducer, a "joint" with perhaps a "decoder" before it."""

    decodes_frames: bool = True
    pieces: Path = Path()  # lines of a piece and its id, or a tokenizer.json
    settings: Mapping[str, Any] = field(default_factory=dict)  # unchecked, and under the names that genai gives them
    width_last: bool = False  # the joint takes `[1, 1, width]`, not `[1, width, 1]`
    frame_input: str = ""  # the joint's, unless it is the first


def frame_manifest(folder: Path, layout: str, graphs: Graphs, pieces: str, **more: Any) -> FrameManifest:
    stages = {role: folder / name for role, name in graphs.items()}
    scorer = stages.get("joint", stages["encoder"])  # the graph that gives the logits
    return FrameManifest(folder, layout, scorer, family="parakeet", stages=stages, pieces=folder / pieces, **more)


def _pick_stems(stems: Mapping[str, str], files: Files, query: ExportQuery) -> Graphs | None:
    """For each role, STEM.onnx or a variant such as STEM.int8.onnx. A graph that the user named sets the precision."""
    offered = {role: _by_precision(stem, files) for role, stem in stems.items()}
    if not all(offered.values()):
        return None
    if query.graph:
        named = [precision for each in offered.values() for precision, name in each.items() if name == query.graph]
        if not named:
            return None
        query = ExportQuery(query.device, named[0])
    elif isinstance(query.precision, str) and query.precision not in offered["encoder"]:
        raise ModelError(
            f"The export has no {query.precision} encoder. Choose the precision {' or '.join(offered['encoder'])}."
        )
    graphs = {}
    for role, variants in offered.items():
        graphs[role] = next(iter(variants.values())) if len(variants) == 1 else query.file_for(role, variants)
    return graphs


def _by_precision(stem: str, files: Files) -> dict[str, str]:
    names = {precision: f"{stem}{suffix}.onnx" for precision, suffix in _SUFFIXES.items()}
    return {precision: name for precision, name in names.items() if name in files}


def _pick_sherpa_onnx(files: Files, query: ExportQuery) -> Graphs | None:
    if "tokens.txt" not in files:
        return None
    transducer = _pick_stems({"encoder": "encoder", "decoder": "decoder", "joint": "joiner"}, files, query)
    return transducer or _pick_stems({"encoder": "model"}, files, query)


def _read_sherpa_onnx(configs: ModelConfigs, graphs: Graphs) -> Manifest:
    return frame_manifest(configs.folder, "sherpa-onnx", graphs, "tokens.txt")


def _pick_onnx_asr(files: Files, query: ExportQuery) -> Graphs | None:
    if "vocab.txt" not in files:
        return None
    transducer = _pick_stems({"encoder": "encoder-model", "joint": "decoder_joint-model"}, files, query)
    if transducer or "tokenizer.json" in files:  # a text model may have a vocab.txt and a model.onnx too
        return transducer
    return _pick_stems({"encoder": "model"}, files, query)


def _read_onnx_asr(configs: ModelConfigs, graphs: Graphs) -> Manifest:
    family = configs.family()
    if family and family not in _ONNX_ASR_TYPES:
        raise ModelError(
            f"{configs.folder} holds a {family} model with a vocab.txt. genloop runs {', '.join(_ONNX_ASR_TYPES)} "
            "from such a folder; a text model needs its tokenizer.json."
        )
    settings = {_GENAI_NAMES[key]: configs.config[key] for key in _GENAI_NAMES if key in configs.config}
    return frame_manifest(configs.folder, "onnx-asr", graphs, "vocab.txt", settings=settings)


SHERPA_ONNX = Layout(_pick_sherpa_onnx, _read_sherpa_onnx)
ONNX_ASR = Layout(_pick_onnx_asr, _read_onnx_asr)
