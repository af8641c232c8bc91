"""Llama in plain NumPy: a reference for the converter that needs no torch."""

import numpy as np

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
# Changes to the tiny config.
VARIANTS = {
    "plain": {},
    "tied": {"tie_word_embeddings": True},
    "biases": {"attention_bias": True, "mlp_bias": True},
    "odd sizes": {"hidden_size": 72, "intermediate_size": 100, "head_dim": 16, "vocab_size": 301},
    "odd and tied": {"hidden_size": 72, "head_dim": 32, "tie_word_embeddings": True},
    "no groups": {"num_key_value_heads": 4, "rope_theta": 500000.0},
    "llama3 rope": {"rope_scaling": LLAMA3},
    "llama3 rope, new spelling": {"rope_parameters": LLAMA3 | {"rope_theta": 500.0}},
    "linear rope": {"rope_scaling": {"type": "linear", "factor": 4.0}},
}


def _frequencies(config, size):
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    for frequency in rope.get("rope_theta", config["rope_theta"]) ** -(np.arange(0, size, 2) / size):
        turns = rope.get("original_max_position_embeddings", 0) * frequency / (2 * np.pi)
        stretched = frequency / rope.get("factor", 1)
        yield np.interp(
            turns, [rope.get("low_freq_factor", 1), rope.get("high_freq_factor", 4)], [stretched, frequency]
        )


def llama_logits(config, weights, tokens, turn=None, window=None):
    """[len(tokens), vocab]. `turn` is each position's rotation, as complex numbers, if not the config's."""
    count, heads = len(tokens), config["num_attention_heads"]
    size = config.get("head_dim", config["hidden_size"] // heads)
    if turn is None:
        turn = np.exp(1j * np.outer(np.arange(count), list(_frequencies(config, size))))

    def norm(name, x):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + config["rms_norm_eps"]) * weights[f"{name}.weight"]

    def linear(name, x):
        return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)

    def split(x):
        x = x.reshape(count, -1, size).swapaxes(0, 1)
        return x.repeat(heads // len(x), axis=0)

    def rotate(x):
        return (x[..., : size // 2] + 1j * x[..., size // 2 :]) * turn

    embedding = weights["model.embed_tokens.weight"]
    x = embedding[tokens].astype(np.float64)
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        h = norm(f"{layer}.input_layernorm", x)
        q, k, v = (split(linear(f"{layer}.self_attn.{part}_proj", h)) for part in "qkv")
        attention = np.tril(np.exp((rotate(q) @ rotate(k).conj().swapaxes(1, 2)).real / size**0.5))
        attention = np.triu(attention, 1 - (window or count))
        mixed = attention / attention.sum(-1, keepdims=True) @ v
        x = x + linear(f"{layer}.self_attn.o_proj", mixed.swapaxes(0, 1).reshape(count, -1))
        h = norm(f"{layer}.post_attention_layernorm", x)
        gate = linear(f"{layer}.mlp.gate_proj", h)
        x = x + linear(f"{layer}.mlp.down_proj", gate / (1 + np.exp(-gate)) * linear(f"{layer}.mlp.up_proj", h))
    return norm("model.norm", x) @ weights.get("lm_head.weight", embedding).T
