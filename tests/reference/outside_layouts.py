"""Runs in optimum's environment: `outside_layouts.py TASK FOLDER`. Each task fills the folder."""

import sys
from pathlib import Path

import numpy as np
import torch
import transformers

SIZES = {
    "vocab_size": 300,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
LONG_ROPE = {"type": "longrope", "short_factor": np.linspace(1, 2, 8).tolist(), "long_factor": list(range(2, 10))}
TINY = {
    "mistral": ("mistral", {"sliding_window": 8}),
    "phi3": ("phi3", {"original_max_position_embeddings": 16, "rope_scaling": LONG_ROPE}),
    "phi3-partial": ("phi3", {"partial_rotary_factor": 0.5, "hidden_size": 128, "sliding_window": 24}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "gemma2": ("gemma2", {"head_dim": 16, "sliding_window": 8, "attn_logit_softcapping": 2.0}),
    "gemma3": ("gemma3_text", {"head_dim": 16, "sliding_window": 8, "sliding_window_pattern": 2}),
    "olmo": ("olmo", {"clip_qkv": 2.0}),
}


def tiny(folder):
    """Checkpoints, their exports, and for each length the last logits of a run with no cache."""
    from optimum.exporters.onnx import main_export

    tokens = np.random.default_rng(0).integers(3, 300, 40)
    for name, (kind, settings) in TINY.items():
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(kind, **SIZES | settings)
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
        for key, weight in model.named_parameters():
            if "norm" in key or "bias" in key:
                weight += 0.2 * torch.randn_like(weight)
        model.save_pretrained(folder / f"{name}-checkpoint")
        logits = [model(torch.tensor(tokens[None, :end]), use_cache=False).logits[0, -1] for end in range(1, 41)]
        np.savez(folder / f"{name}.npz", tokens=tokens, logits=np.stack(logits))
        main_export(str(folder / f"{name}-checkpoint"), folder / name, task="text-generation-with-past")


def text(folder):
    story = " ".join(f"In {1900 + 7 * n}, the town had {n * n + 3} bridges and a café." for n in range(4))
    for name, source in {"smol": "HuggingFaceTB/SmolLM2-135M-Instruct", "gpt2": "distilbert/distilgpt2"}.items():
        tokens = transformers.AutoTokenizer.from_pretrained(source)(story, return_tensors="pt").input_ids
        logits = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)(tokens).logits
        np.savez(folder / f"{name}.npz", tokens=tokens[0], logits=logits[0])


def encoder_decoders(folder):
    """The source, a prompt with its plain greedy continuation, and the logits after each of those tokens."""
    whisper, t5 = "openai/whisper-tiny", "google/flan-t5-small"
    time = np.arange(48000) / 16000
    sound = 0.3 * np.sin(2 * np.pi * 220 * time * (1 + time)) * np.sin(2 * np.pi * 3 * time)
    features = transformers.AutoFeatureExtractor.from_pretrained(whisper)(sound, sampling_rate=16000).input_features
    question = (
        "Translate to German: The old bridge over the river was closed for the whole winter, so we took the boat."
    )
    ids = transformers.AutoTokenizer.from_pretrained(t5)([question]).input_ids
    prompt = [50258, 50259, 50359, 50363, 440, 1331, 7283, 670, 264, 6810]
    jobs = {
        "whisper": (transformers.AutoModelForSpeechSeq2Seq.from_pretrained(whisper), np.array(features), prompt),
        "t5": (transformers.AutoModelForSeq2SeqLM.from_pretrained(t5), np.array(ids), [0]),
    }
    for name, (model, source, start) in jobs.items():
        encoded, tokens = model.get_encoder()(torch.tensor(source)), list(start)
        while len(tokens) < 24 and tokens[-1] != model.config.eos_token_id:
            logits = model(encoder_outputs=encoded, decoder_input_ids=torch.tensor([tokens]), use_cache=False).logits
            tokens.append(int(logits[0, -1].argmax()))
        np.savez(folder / f"{name}.npz", source=source, prompt=start, tokens=tokens, logits=logits[0])


if __name__ == "__main__":
    with torch.no_grad():
        globals()[sys.argv[1]](Path(sys.argv[2]))
