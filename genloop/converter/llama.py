"""The Llama architecture."""

import numpy as np
import onnx_ir as ir

from genloop.converter import rope
from genloop.converter.checkpoint import Checkpoint
from genloop.converter.forms import Form
from genloop.converter.layers import DecoderBuilder, Dimensions
from genloop.converter.unsupported import unsupported
from genloop.converter.weights import WeightFile
from genloop.progress import track


def _dimensions(checkpoint: Checkpoint) -> Dimensions:
    config = checkpoint.config
    if config.get("hidden_act", "silu") not in ("silu", "swish"):
        raise unsupported(checkpoint.folder, f"the activation {config['hidden_act']!r}")
    if config.get("rope_interleaved"):
        raise unsupported(checkpoint.folder, "rope_interleaved")
    hidden, heads = checkpoint.size("hidden_size"), checkpoint.size("num_attention_heads")
    dims = Dimensions(
        vocab=checkpoint.size("vocab_size"),
        hidden=hidden,
        layers=checkpoint.size("num_hidden_layers"),
        heads=heads,
        kv_heads=checkpoint.size("num_key_value_heads", heads),
        head_dim=checkpoint.size("head_dim", hidden // heads),
        context=checkpoint.size("max_position_embeddings", 2048),
    )
    if dims.head_dim % 16:
        raise unsupported(checkpoint.folder, f"heads of size {dims.head_dim} (onnxruntime needs a multiple of 16)")
    return dims


def build(checkpoint: Checkpoint, weights: WeightFile, form: Form) -> tuple[ir.Model, Dimensions]:
    config, dims = checkpoint.config, _dimensions(checkpoint)
    inner = checkpoint.size("intermediate_size")
    epsilon = checkpoint.positive("rms_norm_eps", config.get("rms_norm_eps", 1e-6))
    queries, keys = dims.heads * dims.head_dim, dims.kv_heads * dims.head_dim
    builder = DecoderBuilder(weights, dims, form)
    rotary = builder.rotary_tables(rope.frequencies(checkpoint, dims.head_dim))

    def norm(name: str, x: ir.Value, update: ir.Value | None) -> tuple[ir.Value, ir.Value]:
        return builder.rms_norm(name, x, update, checkpoint.read(f"{name}.weight", dims.hidden), epsilon)

    def linear(prefix: str, x: ir.Value, columns: int, **parts: int) -> ir.Value:
        """One matmul for all the named projections, which have the given numbers of rows."""
        weight = np.concatenate([checkpoint.read(f"{prefix}.{p}.weight", rows, columns) for p, rows in parts.items()])
        bias = None
        if config.get("mlp_bias" if prefix.endswith("mlp") else "attention_bias"):
            bias = np.concatenate([checkpoint.read(f"{prefix}.{p}.bias", rows) for p, rows in parts.items()])
        return builder.linear(f"{prefix}.{'+'.join(parts)}", x, weight, bias)

    embedding = "model.embed_tokens.weight"
    stream, shared = builder.embedding(checkpoint.read(embedding, dims.vocab, dims.hidden))
    update = None
    for index in track(range(dims.layers), f"Converting to {form.precision}"):
        layer = f"model.layers.{index}"
        x, stream = norm(f"{layer}.input_layernorm", stream, update)
        qkv = linear(f"{layer}.self_attn", x, dims.hidden, q_proj=queries, k_proj=keys, v_proj=keys)
        update = linear(f"{layer}.self_attn", builder.attention(index, qkv, rotary), queries, o_proj=dims.hidden)
        x, stream = norm(f"{layer}.post_attention_layernorm", stream, update)
        gate = linear(f"{layer}.mlp", x, dims.hidden, gate_proj=inner)
        up = linear(f"{layer}.mlp", x, dims.hidden, up_proj=inner)
        update = linear(f"{layer}.mlp", builder.swiglu(gate, up), inner, down_proj=dims.hidden)
    x, _ = norm("model.norm", stream, update)

    # A head that the checkpoint stores is used even if the config says that it is tied.
    if config.get("tie_word_embeddings") and "lm_head.weight" not in checkpoint:
        logits = builder.head(x, shared or checkpoint.read(embedding, dims.vocab, dims.hidden))
    else:
        logits = builder.head(x, checkpoint.read("lm_head.weight", dims.vocab, dims.hidden))
    return builder.finish(logits), dims
