"""Random tensors under transformers' names, large enough for every layer to matter."""

import numpy as np


def linear(rng, name, rows, columns, bias=True):
    weights = {f"{name}.weight": rng.normal(0, 1.3 / columns**0.5, (rows, columns))}
    return weights | ({f"{name}.bias": rng.normal(0, 0.3, rows)} if bias else {})


def norm(rng, name, width, bias=True, centre=1):
    weights = {f"{name}.weight": rng.uniform(centre - 0.5, centre + 0.5, width)}
    return weights | ({f"{name}.bias": rng.normal(0, 0.2, width)} if bias else {})


def attention(rng, name, width, key_bias=True):
    weights = {}
    for part in ("q", "k", "v", "out"):
        weights |= linear(rng, f"{name}.{part}_proj", width, width, key_bias or part != "k")
    return weights


def mlp(rng, name, width, inner):
    return linear(rng, f"{name}.fc1", inner, width) | linear(rng, f"{name}.fc2", width, inner)


def text_weights(rng, config):
    if config["model_type"] == "gemma3":
        return _gemma3_with_tower(rng, config)
    gpt2 = config["model_type"] == "gpt2"
    weights = _gpt2(rng, config) if gpt2 else _llama_like(rng, config)
    if not config.get("tie_word_embeddings", config["model_type"] in ("gpt2", "gemma3_text", "smollm3")):
        weights["lm_head.weight"] = rng.normal(0, 0.3, (config["vocab_size"], width_of(config)))
    return weights


def _gemma3_with_tower(rng, config):
    tied = {"model_type": "gemma3_text", "tie_word_embeddings": config.get("tie_word_embeddings", True)}
    weights = text_weights(rng, config["text_config"] | tied)
    weights = {f"language_model.{name}": weight for name, weight in weights.items()}
    vision = config["vision_config"]
    weights |= tower_weights(rng, "vision_tower.vision_model", vision)
    weights |= norm(rng, "multi_modal_projector.mm_soft_emb_norm", vision["hidden_size"], False)
    shape = (vision["hidden_size"], config["text_config"]["hidden_size"])
    return weights | {"multi_modal_projector.mm_input_projection_weight": rng.normal(0, 0.3, shape)}


def width_of(config):
    return config.get("hidden_size") or config["n_embd"]


def _llama_like(rng, config):
    kind, hidden, inner = config["model_type"], config["hidden_size"], config["intermediate_size"]
    gemma, heads = kind == "gemma3_text", config["num_attention_heads"]
    head_dim = config.get("head_dim", {"qwen3": 128, "gemma3_text": 256}.get(kind, hidden // heads))
    queries, keys = heads * head_dim, config["num_key_value_heads"] * head_dim
    rows = {"self_attn.q_proj": queries, "self_attn.k_proj": keys, "self_attn.v_proj": keys}
    rows |= {"mlp.gate_proj": inner, "mlp.up_proj": inner}
    if kind == "phi3":
        rows = {"self_attn.qkv_proj": queries + 2 * keys, "mlp.gate_up_proj": 2 * inner}
    down = "mlp.down_proj"
    if kind == "granitemoehybrid":
        inner, down = config["shared_intermediate_size"], "shared_mlp.output_linear"
        rows = {name: count for name, count in rows.items() if "attn" in name} | {"shared_mlp.input_linear": 2 * inner}
    norms = dict.fromkeys(["input_layernorm", "post_attention_layernorm"], hidden)
    if gemma:
        norms |= dict.fromkeys(["pre_feedforward_layernorm", "post_feedforward_layernorm"], hidden)
    if gemma or kind == "qwen3":
        norms |= dict.fromkeys(["self_attn.q_norm", "self_attn.k_norm"], head_dim)
    weights = {"model.embed_tokens.weight": rng.normal(0, 0.1 if gemma else 0.3, (config["vocab_size"], hidden))}
    weights |= norm(rng, "model.norm", hidden, False, not gemma)
    for index in range(config["num_hidden_layers"]):
        layer, attention_bias = f"model.layers.{index}", config.get("attention_bias")
        for name, count in rows.items():
            bias = config.get("mlp_bias") if "mlp" in name else attention_bias or kind == "qwen2"
            weights |= linear(rng, f"{layer}.{name}", count, hidden, bias)
        weights |= linear(rng, f"{layer}.self_attn.o_proj", hidden, queries, attention_bias)
        weights |= linear(rng, f"{layer}.{down}", hidden, inner, config.get("mlp_bias"))
        for name, width in norms.items():
            weights |= norm(rng, f"{layer}.{name}", width, False, not gemma)
    return weights


def _gpt2(rng, config):
    hidden, positions = config["n_embd"], config["n_positions"]
    inner = config.get("n_inner") or 4 * hidden
    shapes = {"attn.c_attn": (3 * hidden, hidden), "attn.c_proj": (hidden, hidden)}
    shapes |= {"mlp.c_fc": (inner, hidden), "mlp.c_proj": (hidden, inner)}
    weights = {"wte.weight": rng.normal(0, 0.3, (config["vocab_size"], hidden))}
    weights |= {"wpe.weight": rng.normal(0, 0.3, (positions, hidden))} | norm(rng, "ln_f", hidden)
    for index in range(config["n_layer"]):
        weights |= norm(rng, f"h.{index}.ln_1", hidden) | norm(rng, f"h.{index}.ln_2", hidden)
        weights[f"h.{index}.attn.bias"] = np.tri(positions)[None, None]
        for part, shape in shapes.items():
            weights |= {name: weight.T for name, weight in linear(rng, f"h.{index}.{part}", *shape).items()}
    return {f"transformer.{name}": weight for name, weight in weights.items()}


def tower_weights(rng, name, config):
    """CLIP's or SigLIP's."""
    width, patch, clip = config["hidden_size"], config["patch_size"], config["model_type"] == "clip_vision_model"
    rows = (config["image_size"] // patch) ** 2 + clip
    weights = {
        "embeddings.patch_embedding.weight": rng.normal(0, 1 / patch, (width, 3, patch, patch)),
        "embeddings.position_embedding.weight": rng.normal(0, 0.5, (rows, width)),
        "embeddings.class_embedding" if clip else "embeddings.patch_embedding.bias": rng.normal(0, 0.5, width),
    }
    weights |= norm(rng, "post_layernorm", width) | (norm(rng, "pre_layrnorm", width) if clip else {})
    for index in range(config["num_hidden_layers"]):
        layer = f"encoder.layers.{index}"
        weights |= norm(rng, f"{layer}.layer_norm1", width) | attention(rng, f"{layer}.self_attn", width)
        weights |= norm(rng, f"{layer}.layer_norm2", width)
        weights |= mlp(rng, f"{layer}.mlp", width, config["intermediate_size"])
    return {f"{name}.{part}": weight for part, weight in weights.items()}


def whisper_weights(rng, config):
    width, mels = config["d_model"], config["num_mel_bins"]
    weights = {"decoder.embed_tokens.weight": rng.normal(0, 0.3, (config["vocab_size"], width))}
    for name, channels in (("encoder.conv1", mels), ("encoder.conv2", width)):
        weights[f"{name}.weight"] = rng.normal(0, channels**-0.5, (width, channels, 3))
        weights[f"{name}.bias"] = rng.normal(0, 0.3, width)
    for side, positions in (("encoder", "max_source_positions"), ("decoder", "max_target_positions")):
        weights[f"{side}.embed_positions.weight"] = rng.normal(0, 0.5, (config[positions], width))
        weights |= norm(rng, f"{side}.layer_norm", width)
        for index in range(config[f"{side}_layers"]):
            layer = f"{side}.layers.{index}"
            weights |= norm(rng, f"{layer}.final_layer_norm", width) | mlp(rng, layer, width, config[f"{side}_ffn_dim"])
            for block in ("self_attn", "encoder_attn") if side == "decoder" else ("self_attn",):
                weights |= norm(rng, f"{layer}.{block}_layer_norm", width)
                weights |= attention(rng, f"{layer}.{block}", width, key_bias=False)
    return {f"model.{name}": weight for name, weight in weights.items()}
