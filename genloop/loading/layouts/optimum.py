"""The layouts that transformers' config.json describes: optimum's, transformers.js's, and a lone graph.

optimum writes model.onnx, a merged decoder, or one decoder without a past and one with. transformers.js keeps such
graphs under onnx/, in several precisions. A lone graph has any name, and a tokenizer beside it or one folder up.
"""

from functools import partial

from genloop.loading.configs import CONFIG, ModelConfigs
from genloop.loading.layouts.layout import ExportQuery, Files, Graphs, Layout
from genloop.manifest import Manifest

_WITH_PAST = "decoder_with_past_model"
_DECODERS = ("decoder_model_merged", "model", _WITH_PAST, "decoder_model")
_STAGES = {"encoder": "encoder_model", "vision": "vision_encoder", "embedding": "embed_tokens"}
_SUFFIXES = {
    "int4": ("_q4", "_q4f16"),
    "fp32": ("",),
    "fp16": ("_fp16",),
    "bf16": ("_bf16",),
    "int8": ("_int8", "_quantized", "_uint8"),  # last: these round each pass's activations on one scale
}
_CONTEXT = ("max_target_positions", "max_position_embeddings", "n_positions", "n_ctx", "max_seq_len", "seq_length")
_HEADS = ("decoder_attention_heads", "num_attention_heads", "n_head", "num_heads")


def _pick_under(prefix: str, files: Files, query: ExportQuery) -> Graphs | None:
    """Each graph may come in several precisions, which the end of its name tells."""
    if CONFIG not in files:
        return None
    on_gpu = query.device in ("cuda", "dml")

    def offered(stems: tuple[str, ...], *preferred: str) -> dict[str, str]:
        """A file for each precision that there is, the preferred precisions first."""
        found: dict[str, str] = {}
        for precision in (*preferred, *_SUFFIXES):
            suffixes = list(_SUFFIXES[precision])
            if on_gpu:
                suffixes.sort(key=lambda suffix: "f16" not in suffix)
            for name in [f"{prefix}{stem}{suffix}.onnx" for stem in stems for suffix in suffixes]:
                if name in files:
                    found.setdefault(precision, name)
        return found

    floats = ("fp16", "fp32") if on_gpu else ("fp32", "fp16")
    decoders = offered(_DECODERS, "int4", *floats)
    if not decoders:
        return None
    if query.graph and not query.graph.startswith(tuple(prefix + stem for stem in _DECODERS)):
        return None
    decoder = query.graph or query.file_for("decoder", decoders)
    graphs = {"decoder": decoder}
    without_past = decoder.replace(_WITH_PAST, "decoder_model")
    if without_past != decoder and without_past in files:
        graphs["first_pass"] = without_past
    for role, stem in _STAGES.items():
        if variants := offered((stem,), *floats):  # encoders lose much by rounding, and run only once
            graphs[role] = query.file_for(role, variants)
    return graphs


def _pick_lone_graph(files: Files, query: ExportQuery) -> Graphs | None:
    if query.graph:
        return {"decoder": query.graph}
    graphs = [name for name in files if name.endswith(".onnx") and "/" not in name]
    return {"decoder": graphs[0]} if len(graphs) == 1 else None


def read_transformers_config(layout: str, configs: ModelConfigs, graphs: Graphs) -> Manifest:
    """The manifest of those graphs. The configs may also lie one folder up."""
    folder = configs.folder
    stages = {role: folder / name for role, name in graphs.items() if role not in ("decoder", "first_pass")}
    if not (folder / "tokenizer.json").exists() and (folder.parent / "tokenizer.json").exists():
        configs = configs.at(folder.parent)

    vocab_size = configs.size("vocab_size") + configs.size("additional_vocab_size")
    heads = configs.size(*_HEADS)
    context_length = configs.size(*_CONTEXT)
    kv_heads = configs.size("num_key_value_heads")
    head_dim = configs.size("head_dim", "d_kv")
    heads_guessed = not (kv_heads and head_dim)
    if heads and not head_dim:
        head_dim = configs.size("hidden_size", "n_embd", "d_model") // heads
    return Manifest(
        folder=configs.folder,
        layout=layout,
        decoder=folder / graphs["decoder"],
        first_pass=folder / graphs["first_pass"] if "first_pass" in graphs else None,
        stages=stages,
        vocab_size=vocab_size,
        context_length=context_length,
        kv_heads=kv_heads or heads,
        head_dim=head_dim,
        heads_guessed=heads_guessed,
        eos_ids=configs.end_ids(configs.config, vocab_size),
        family=configs.family(),
        start_id=configs.start_id() if "encoder" in stages else None,
        long_rope=configs.long_rope_threshold(),
        long_rope_settings=configs.long_rope_settings(),
    )


OPTIMUM = Layout(partial(_pick_under, ""), partial(read_transformers_config, "optimum"))
TRANSFORMERS_JS = Layout(partial(_pick_under, "onnx/"), partial(read_transformers_config, "transformers.js"))
LONE_GRAPH = Layout(_pick_lone_graph, partial(read_transformers_config, "lone graph"))
