"""Writes a Llama checkpoint as a Q4_0 GGUF file for the benchmark, which feeds ids and so needs no vocabulary.

    make_gguf.py HUB_ID OUTPUT

Every matrix is Q4_0, the embedding too, as every matrix is int4 in onnxruntime-genai's export.
"""

import json
import sys
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401 (lets safetensors read bfloat16)
import numpy as np
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file

source = Path(snapshot_download(sys.argv[1], allow_patterns=["config.json", "model.safetensors"]))
config = json.loads((source / "config.json").read_text())
partial = Path(sys.argv[2] + ".partial")
writer = gguf.GGUFWriter(partial, "llama")
writer.add_vocab_size(config["vocab_size"])
writer.add_context_length(config["max_position_embeddings"])
writer.add_embedding_length(config["hidden_size"])
writer.add_feed_forward_length(config["intermediate_size"])
writer.add_block_count(config["num_hidden_layers"])
writer.add_head_count(config["num_attention_heads"])
writer.add_head_count_kv(config["num_key_value_heads"])
writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
writer.add_rope_freq_base(config["rope_theta"])
writer.add_tokenizer_model("none")

names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
rotated = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
for name, stored in load_file(source / "model.safetensors").items():
    weight = stored.astype(np.float32)
    kind = None
    if heads := rotated.get(name.split(".")[-2]):  # llama.cpp rotates neighbouring features, not the two halves
        weight = weight.reshape(heads, 2, -1, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)
    if weight.ndim == 2:
        kind = gguf.GGMLQuantizationType.Q4_0
        weight = gguf.quantize(weight, kind)
    writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weight, raw_dtype=kind)
writer.write_header_to_file()
writer.write_kv_data_to_file()
writer.write_tensors_to_file()
writer.close()
partial.rename(sys.argv[2])
