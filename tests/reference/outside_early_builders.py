"""Runs in the early builders' environment. Makes tiny random Phi-3s, and their exports.

outside_early_builders.py checkpoints FOLDER
outside_early_builders.py exports FOLDER CHECKPOINTS BUILDER_FOLDER VERSION PROVIDER...
"""

import importlib
import sys
from pathlib import Path

import numpy as np
import torch
import transformers

SIZES = {
    "vocab_size": 300,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
FACTORS = {"short_factor": np.linspace(1.05, 2, 16).tolist(), "long_factor": np.geomspace(1.1, 60, 16).tolist()}
LONG = {"max_position_embeddings": 131072, "rope_scaling": {"type": "longrope", **FACTORS}}
# The first two have the lengths of Phi-3-mini. The third has grouped heads, as Phi-3-medium has, and a window that
# makes all of its context affordable.
MODELS = {
    "4k": {"max_position_embeddings": 4096, "sliding_window": 2047},
    "128k": LONG | {"original_max_position_embeddings": 4096, "sliding_window": 262144},
    "narrow": LONG | {"original_max_position_embeddings": 64, "sliding_window": 24, "num_key_value_heads": 2},
}
LENGTHS = {"4k": 4096, "128k": 4200, "narrow": 131072}
BLOCK = 1024


def random_model(config):
    """int4 and fp16 hold its matrices exactly, so that their rounding hides no fault."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    for weight in model.parameters():
        if weight.ndim == 2:
            weight.data = torch.randint(-7, 8, weight.shape) / 32
            weight.data[:, ::32] = -8 / 32  # each block's largest, which sets its scale
    return model


def logits_of(model, tokens):
    """`[tokens, vocab]`: after each token, what a run over the tokens up to there gives."""
    config = model.config
    threshold = config.original_max_position_embeddings
    reach = config.num_hidden_layers * config.sliding_window  # no token depends on any further back

    def run(start, stop):
        first = max(start - reach, 0)
        ids, positions = torch.tensor(tokens[None, first:stop]), torch.arange(first, stop)[None]
        return model(ids, position_ids=positions, use_cache=False).logits[0, start - first :].numpy()

    edges = [0, *range(threshold, len(tokens), BLOCK), len(tokens)]
    return np.concatenate(list(map(run, edges, edges[1:])))


def checkpoints(root):
    for name, settings in MODELS.items():
        model = random_model(transformers.Phi3Config(**SIZES | settings))
        model.save_pretrained(root / name)
        transformers.PreTrainedTokenizerFast(tokenizer_file=str(root / "tokenizer.json")).save_pretrained(root / name)
        tokens = np.random.default_rng(0).integers(3, 300, LENGTHS[name])
        with torch.no_grad():
            np.save(root / f"{name}-logits.npy", logits_of(model, tokens))
        np.save(root / f"{name}-tokens.npy", tokens)


def exports(root, sources, builder_folder, version, *providers):
    """int4 as in the official folders, and the floats of that provider.

    0.3.0 scales the tables rightly only if the config calls its rope "su", as Phi-3's first ones did, and this
    transformers renames that. "128k" keeps the fault, and "narrow" gets what "su" gave.
    """
    sys.path.insert(0, builder_folder)
    builder = importlib.import_module("builder")
    released = getattr(builder.Model, "make_mscale", None)
    for provider in providers:
        options = {"cpu": {"int4_accuracy_level": 4}, "cuda": {}, "dml": {"int4_block_size": 128}}[provider]
        if version == "0.7.1":
            options["hf_token"] = "false"
        for name in MODELS:
            if version == "0.3.0":
                builder.Model.make_mscale = builder.Model.make_mscale_su if name == "narrow" else released
            for precision in ("int4", "fp32" if provider == "cpu" else "fp16"):
                source, folder = Path(sources, name), root / f"{provider}-{name}-{precision}"
                builder.create_model(None, str(source), str(folder), precision, provider, "scratch", **options)


if __name__ == "__main__":
    {"checkpoints": checkpoints, "exports": exports}[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:])
