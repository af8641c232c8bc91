"""A folder from optimum: model.onnx, a merged decoder, or one decoder without a past and one with."""

from pathlib import Path

from genloop.loading.layouts import configs
from genloop.loading.layouts.wanted import Files, Graphs, Wanted
from genloop.manifest import Manifest

_SPLIT = "decoder_with_past_model"
_DECODERS = ("decoder_model_merged", "model", _SPLIT, "decoder_model")
_STAGES = {"encoder": "encoder_model", "vision": "vision_encoder", "embedding": "embed_tokens"}
_SUFFIXES = {
    "int4": ("_q4", "_q4f16"),
    "fp32": ("",),
    "fp16": ("_fp16",),
    "bf16": ("_bf16",),
    "int8": ("_int8", "_quantized", "_uint8"),  # last: these round each pass's activations on one scale
}


def pick(files: Files, wanted: Wanted) -> Graphs | None:
    return pick_under("", files, wanted) if "config.json" in files else None


def read(folder: Path, graphs: Graphs) -> Manifest:
    return configs.described(folder, "optimum", graphs)


def pick_under(prefix: str, files: Files, wanted: Wanted) -> Graphs | None:
    """Each graph may come in several precisions, which the end of its name tells."""
    on_gpu = wanted.device in ("cuda", "dml")

    def offered(stems: tuple[str, ...], *preferred: str) -> dict[str, str]:
        found: dict[str, str] = {}
        for precision in (*preferred, *_SUFFIXES):
            suffixes = sorted(_SUFFIXES[precision], key=lambda suffix: on_gpu and "f16" not in suffix)
            for name in (f"{prefix}{stem}{suffix}.onnx" for stem in stems for suffix in suffixes):
                if name in files:
                    found.setdefault(precision, name)
        return found

    floats = ("fp16", "fp32") if on_gpu else ("fp32", "fp16")
    decoders = offered(_DECODERS, "int4", *floats)
    if not decoders or (wanted.graph and not wanted.graph.startswith(tuple(prefix + stem for stem in _DECODERS))):
        return None
    graphs = {"decoder": wanted.graph or wanted.variant("decoder", decoders)}
    if (first := graphs["decoder"].replace(_SPLIT, "decoder_model")) != graphs["decoder"] and first in files:
        graphs["first_pass"] = first
    for role, stem in _STAGES.items():
        if variants := offered((stem,), *floats):  # encoders lose much by rounding, and run only once
            graphs[role] = wanted.variant(role, variants)
    return graphs
