"""Runs in the reference environment: `outside_builder.py FOLDER`.

FOLDER has `tokenizer.json` and `tokens.npy`. This adds tiny random models, their exports and transformers' logits.
"""

import runpy
import sys
from pathlib import Path

import numpy as np
import torch
import transformers

SIZES = {
    "vocab_size": 300,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "initializer_range": 0.15,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
LOCAL_AND_GLOBAL = {"layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 8, "head_dim": 16}
GRANITE = {"embedding_multiplier": 3, "attention_multiplier": 0.1, "residual_multiplier": 0.3, "logits_scaling": 2}
GRANITE_4 = {"layer_types": ["attention"] * 4, "num_local_experts": 0, "num_experts_per_tok": 0}
GRANITE_4 |= {"shared_intermediate_size": 96, "position_embedding_type": "rope", "tie_word_embeddings": True}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 256}
YARN |= {"beta_fast": 32, "beta_slow": 1}
MINISTRAL_YARN = YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}
GEMMA_3_ROPE = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
}
GEMMA_3 = {"rope_parameters": GEMMA_3_ROPE, "query_pre_attn_scalar": 24, **LOCAL_AND_GLOBAL}
GEMMA_3 |= {"hidden_size": 96}  # not a square, since the builder rounds its root
GEMMA_4 = {"global_head_dim": 512, "num_global_key_value_heads": 1, "attention_k_eq_v": True}
GEMMA_4 |= {"final_logit_softcapping": 3.0, **LOCAL_AND_GLOBAL}
SHARED = {"num_kv_shared_layers": 2, "hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": 300}
SHARED |= {"attention_k_eq_v": False, "num_global_key_value_heads": None}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
# The models that have a text model within them.
TOWERS = {
    "gemma3": {"vision_config": TOWER},
    "gemma4_unified": {},
    "mistral3": {"vision_config": TOWER | {"model_type": "pixtral", "head_dim": 16}},
}

# For each model: its type, and its settings. Those of a model that has a text model within it go to that.
MODELS = {
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2}),
    "granite": ("granite", GRANITE),
    "granite4": ("granitemoehybrid", GRANITE | GRANITE_4),
    "yarn": ("qwen3", {"head_dim": 16, "rope_parameters": YARN}),
    "smooth_yarn": ("qwen3", {"head_dim": 16, "rope_parameters": YARN | {"truncate": False}}),
    "smollm3_yarn": ("smollm3", {"no_rope_layer_interval": 2, "rope_parameters": YARN}),
    "ministral_yarn": ("mistral3", {"model_type": "ministral3", "head_dim": 16, "rope_parameters": MINISTRAL_YARN}),
    "gemma3": ("gemma3", GEMMA_3),
    "gemma4": ("gemma4_unified", GEMMA_4),
    "gemma4_shared": ("gemma4_text", GEMMA_4 | SHARED),
}


def random_model(kind, settings):
    settings = SIZES | settings
    if kind not in TOWERS:
        return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **settings))
    config = transformers.AutoConfig.for_model(kind, text_config=settings, **TOWERS[kind])
    return transformers.AutoModelForImageTextToText.from_config(config)


def save_checkpoint(name, root):
    """Norms and layers' scales begin as ones, which would hide their loss."""
    torch.manual_seed(0)
    model = random_model(*MODELS[name]).eval()
    for key, tensor in model.state_dict().items():
        if "norm" in key or "scal" in key:
            tensor += 0.2 * torch.randn_like(tensor)
        if "q_norm" in key and name.startswith("gemma4"):  # nothing else scales its scores
            tensor *= len(tensor) ** -0.5
    model.save_pretrained(root / name)
    transformers.PreTrainedTokenizerFast(tokenizer_file=str(root / "tokenizer.json")).save_pretrained(root / name)
    tokens = torch.from_numpy(np.load(root / "tokens.npy"))
    result = model(input_ids=tokens[None], use_cache=False)
    np.savez(root / f"{name}.npz", logits=result.logits[0])


def run(module, *arguments):
    """In this process, since importing torch takes longer than an export."""
    sys.argv = [module, *map(str, arguments)]
    runpy.run_module(module, run_name="__main__")


def build_genai(name, precision, root):
    places = ["-i", root / name, "-o", root / f"{name}-{precision}", "-c", root / "scratch"]
    run("onnxruntime_genai.models.builder", *places, "-p", precision, "-e", "cpu", "--extra_options", "hf_token=false")


def build_mobius(name, root):
    """It too reads Gemma 4's head sizes as config.json first had them."""
    transformers.Gemma4TextConfig.allow_global_per_layer_attribute_access = True
    transformers.Gemma4TextConfig.global_head_dim = MODELS[name][1]["global_head_dim"]
    options = ["--dtype", "f32", "--ep", "cpu", "--runtime", "ort-genai"]
    run("mobius", "build", "--config", root / name, *options, root / f"{name}-fp32")


def main(root):
    runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "genai_builder.py"))
    for name in MODELS:
        save_checkpoint(name, root)
        if name == "gemma4_shared":  # onnxruntime-genai does not export that form
            build_mobius(name, root)
        else:
            build_genai(name, "fp32", root)
            if "yarn" not in name:
                build_genai(name, "int4", root)


if __name__ == "__main__":
    torch.set_num_threads(1)
    with torch.no_grad():
        main(Path(sys.argv[1]))
