"""The trial of a whole decoder, which adds causal attention, the cache and the threads."""

import contextlib
from pathlib import Path

import numpy as np
import tokenizers
from safetensors.numpy import save_file

from genloop.arrays import Logits
from genloop.errors import NumericsError
from genloop.loading.session import Settings
from genloop.loading.sources import Origin
from genloop.model import Model
from genloop.parts import ModelParts
from genloop.runtime.device import Device
from genloop.storage.files import write_json

_VOCABULARY = 32
_WIDTH = 64
_KEYS = 32  # one head of keys and values, for two of queries
_TOKENS = np.random.default_rng(0).integers(0, _VOCABULARY, 150).tolist()  # more than one segment of attention
_LAST_CHUNKS = (7, 2, 1, 1)
# The weights' precision, the cache's, and the root-mean-square difference that rounding may cause, as a share of the
# logits' spread.
_TRIALS = (("fp32", "auto", 0.001), ("int8", "auto", 0.15), ("int8", "int8", 0.15))


def decoder_fault(folder: Path) -> str | None:
    _write_checkpoint(folder)
    with contextlib.closing(_load(folder, "fp32", "stock", "auto")) as stock:
        want = _logits(stock, [len(_TOKENS)])
    for precision, kv_cache, allowed in _TRIALS:
        subject = f"the logits of an {precision} model"
        if kv_cache == "int8":
            subject += " with an int8 cache"
        try:
            with contextlib.closing(_load(folder, precision, "native", kv_cache)) as native:
                whole = _logits(native, [len(_TOKENS)])
                in_chunks = _logits(native, [len(_TOKENS) - sum(_LAST_CHUNKS), *_LAST_CHUNKS])
        except NumericsError:
            return f"{subject} are not numbers"
        share = np.sqrt(np.square(whole - want).mean(axis=1).max()) / want.std()
        if not share <= allowed:
            return f"{subject} are off by {share:.1%} of their spread"
        if not np.array_equal(whole, in_chunks):
            return f"{subject} depend on how its tokens are fed"
    return None


def _load(folder: Path, precision: str, kernels: str, kv_cache: str) -> Model:
    device = Device()
    settings = Settings(precision, threads=2, kernels=kernels, options=None, prefix_reuse=False, kv_cache=kv_cache)
    with Origin(folder).opened(device.kind, precision) as manifest:
        return Model(ModelParts(manifest, device, settings))


def _logits(model: Model, chunks: list[int]) -> Logits:
    """[tokens, vocab], from a pass for each of these numbers of tokens."""
    rows = []
    with model.sequence() as sequence:
        for count in chunks:
            sequence.append(_TOKENS[len(sequence) : len(sequence) + count])
            rows.append(sequence.logits(last=count))
    return np.concatenate(rows)


def _write_checkpoint(folder: Path) -> None:
    """A random Llama of one layer."""
    folder.mkdir()
    config = {
        "model_type": "llama",
        "vocab_size": _VOCABULARY,
        "hidden_size": _WIDTH,
        "intermediate_size": _WIDTH,
        "num_hidden_layers": 1,
        "num_attention_heads": _WIDTH // _KEYS,
        "num_key_value_heads": 1,
        "max_position_embeddings": len(_TOKENS),
    }
    write_json(folder / "config.json", config)
    words = tokenizers.models.WordLevel({str(token): token for token in range(_VOCABULARY)}, unk_token="0")
    tokenizers.Tokenizer(words).save(str(folder / "tokenizer.json"))

    layer = "model.layers.0"
    columns = {"model.embed_tokens": _VOCABULARY, "lm_head": _VOCABULARY}
    columns |= {f"{layer}.self_attn.{name}_proj": _KEYS if name in "kv" else _WIDTH for name in "qkvo"}
    columns |= {f"{layer}.mlp.{name}_proj": _WIDTH for name in ("gate", "up", "down")}
    rng = np.random.default_rng(0)
    weights = {name: rng.normal(0, _WIDTH**-0.5, (count, _WIDTH)) for name, count in columns.items()}
    for name in ("model.norm", f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm"):
        weights[name] = rng.uniform(0.5, 1.5, _WIDTH)
    save_file(
        {f"{name}.weight": each.astype(np.float32) for name, each in weights.items()}, folder / "model.safetensors"
    )
