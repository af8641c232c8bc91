"""Tiny random Llama checkpoints.

They have several KV heads, since aliasing faults pass with one, and large weights, since small ones repeat one token.
"""

import json

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

CONTROL = ["<|pad|>", "<|im_start|>", "<|im_end|>"]
BOS, EOS = 1, 2
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CONFIG = {
    "model_type": "llama",
    "vocab_size": 300,
    "hidden_size": 64,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 700,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": EOS,
}


def _bpe(symbols, merges, **options):
    tokens = [*CONTROL, *symbols, *(left + right for left, right in merges)]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges, **options))
    tokenizer.add_special_tokens(CONTROL)
    return tokenizer


def byte_level_tokenizer():
    merges = [("Ġ", "t"), ("h", "e"), ("Ġt", "he"), ("l", "o"), ("H", "e"), ("He", "l"), ("i", "n"), ("e", "r")]
    tokenizer = _bpe(sorted(pre_tokenizers.ByteLevel.alphabet()), merges)
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def sentencepiece_tokenizer(legacy=False):
    """Adds a space and BOS before a text, and spells unknown characters in byte tokens."""
    symbols = [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁Hadehilnorstuw"]
    merges = [("▁", "H"), ("▁H", "e"), ("▁He", "l"), ("l", "o"), ("▁", "lo"), ("▁", "t"), ("h", "e"), ("▁t", "he")]
    tokenizer = _bpe(symbols, merges, byte_fallback=True)
    if legacy:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.post_processor = processors.TemplateProcessing("<|im_start|> $A", special_tokens=[("<|im_start|>", BOS)])
    return tokenizer


def random_weights(config, seed=0):
    rng = np.random.default_rng(seed)
    hidden, inner, vocab = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    head_dim = config.get("head_dim", hidden // config["num_attention_heads"])
    queries, keys = config["num_attention_heads"] * head_dim, config["num_key_value_heads"] * head_dim
    shapes = {
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    weights = {"model.embed_tokens.weight": rng.normal(0, 0.3, (vocab, hidden))}
    weights["model.norm.weight"] = rng.uniform(0.5, 1.5, hidden)
    if not config["tie_word_embeddings"]:
        weights["lm_head.weight"] = rng.normal(0, 0.3, (vocab, hidden))
    for layer in range(config["num_hidden_layers"]):
        for norm in ("input_layernorm", "post_attention_layernorm"):
            weights[f"model.layers.{layer}.{norm}.weight"] = rng.uniform(0.5, 1.5, hidden)
        for name, shape in shapes.items():
            weights[f"model.layers.{layer}.{name}.weight"] = rng.normal(0, 1.3 / shape[1] ** 0.5, shape)
            if config.get("mlp_bias" if name.startswith("mlp") else "attention_bias"):
                weights[f"model.layers.{layer}.{name}.bias"] = rng.normal(0, 0.3, shape[0])
    return {name: weight.astype(np.float32) for name, weight in weights.items()}


def write_checkpoint(folder, *, tokenizer=None, template=TEMPLATE, seed=0, **settings):
    """A transformers folder. `settings` replace entries of config.json."""
    config = CONFIG | settings
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(random_weights(config, seed), folder / "model.safetensors")
    write_tokenizer(folder, tokenizer, template)
    return folder


def write_tokenizer(folder, tokenizer=None, template=TEMPLATE):
    (tokenizer or byte_level_tokenizer()).save(str(folder / "tokenizer.json"))
    names = {"bos_token": CONTROL[BOS], "eos_token": CONTROL[EOS]}
    (folder / "tokenizer_config.json").write_text(json.dumps(names | ({"chat_template": template} if template else {})))
