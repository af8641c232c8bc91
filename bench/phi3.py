"""`python -m bench.phi3`: Phi-3-mini's real size with random weights, in int4, against onnxruntime-genai on one file.

It needs about 13 GB of disk, under the folder of the reference environments. Converting is measured only when
phi3-random-int4 is not there yet.
"""

import json
import os
import random
import shutil
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from bench.racing import THREADS, genai_peer, interleaved, print_times
from genloop.bench.contender import GENLOOP_BACKEND, Contender, start_all
from genloop.cli.main import DEFAULT_MODEL
from scripts import environments
from scripts.exports import checkpoint_of

HIDDEN = 3072
INNER = 8192
LAYERS = 32
VOCAB = 32064
PROMPT = 256
CONFIG = {
    "model_type": "phi3",
    "vocab_size": VOCAB,
    "hidden_size": HIDDEN,
    "intermediate_size": INNER,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 32,
    "max_position_embeddings": 4096,
    "sliding_window": 2047,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 2,
}


def write_checkpoint(folder: Path) -> None:
    """A shard for each layer. Every matrix is another stretch of one long run of random numbers."""
    rng = np.random.default_rng(0)
    pool = (0.02 * rng.standard_normal(2 * VOCAB * HIDDEN, np.float32)).astype(ml_dtypes.bfloat16)

    def tensor(*shape: int) -> np.ndarray:
        start = int(rng.integers(VOCAB * HIDDEN))
        return np.ones(shape, pool.dtype) if len(shape) == 1 else pool[start : start + np.prod(shape)].reshape(shape)

    layer = {
        "input_layernorm": (HIDDEN,),
        "post_attention_layernorm": (HIDDEN,),
        "self_attn.qkv_proj": (3 * HIDDEN, HIDDEN),
        "self_attn.o_proj": (HIDDEN, HIDDEN),
        "mlp.gate_up_proj": (2 * INNER, HIDDEN),
        "mlp.down_proj": (HIDDEN, INNER),
    }
    shards = [{"model.embed_tokens": (VOCAB, HIDDEN), "lm_head": (VOCAB, HIDDEN), "model.norm": (HIDDEN,)}]
    shards += [{f"model.layers.{index}.{name}": shape for name, shape in layer.items()} for index in range(LAYERS)]
    folder.mkdir(parents=True, exist_ok=True)
    weight_map = {}
    for index, shard in enumerate(shards):
        tensors = {f"{name}.weight": tensor(*shape) for name, shape in shard.items()}
        file = f"{index}.safetensors"
        save_file(tensors, folder / file)
        weight_map |= dict.fromkeys(tensors, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    (folder / "config.json").write_text(json.dumps(CONFIG))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(checkpoint_of(DEFAULT_MODEL) / name, folder)


def converted() -> Path:
    checkpoint = environments.OUTSIDE / "phi3-random"
    folder = environments.OUTSIDE / "phi3-random-int4"
    if not folder.is_dir():
        with ProcessPoolExecutor(1) as pool:  # a child's peak starts at its parent's, so this process must stay small
            pool.submit(write_checkpoint, checkpoint).result()
        began = time.perf_counter()
        command = [sys.executable, "-m", "genloop", "convert", str(checkpoint), str(folder), "--precision", "int4"]
        _, status, usage = os.wait4(os.posix_spawn(sys.executable, command, os.environ), 0)
        if status:
            sys.exit("genloop convert failed.")
        peak = usage.ru_maxrss / 2**20
        print(f"Converting took {time.perf_counter() - began:.0f} s, and {peak:.2f} GiB at its peak.", flush=True)
        shutil.rmtree(checkpoint)
    return folder


def main() -> None:
    folder = converted()
    settings = {"source": str(folder), "threads": THREADS}
    ours = Contender("genloop", GENLOOP_BACKEND, settings)
    genai = genai_peer(settings)
    with ours.started() as first:
        first.ask("ready")  # packs the weights, so that the measured process is a warm start
    with start_all([ours, genai]) as workers:
        prompts = [random.Random(seed).choices(range(VOCAB), k=PROMPT) for seed in range(3)]
        interleaved(workers, [["greedy", prompts[0][:4], 4]])
        prefill = interleaved(workers, [["first_token", prompt] for prompt in prompts])
        steps = interleaved(workers, [["steps", PROMPT, prompts[0][:8]]] * 7)
        print_times({f"first token, prompt of {PROMPT}": prefill, f"decode step at {PROMPT}": steps})
        cache_bytes = (PROMPT + 8) * LAYERS * 2 * HIDDEN * 2  # keys and values, in float16
        needed = (folder / "model.onnx.data").stat().st_size + cache_bytes
        for name, worker in workers.items():
            print(f"{name}: {worker.resident() / 2**20:,.0f} MiB, {worker.resident() / needed:.2f}x weights and cache")


if __name__ == "__main__":
    main()
