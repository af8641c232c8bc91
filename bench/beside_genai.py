"""A prompt of 512 and the steps after it, beside onnxruntime-genai on its int4 export of a model.

    python -m bench.beside_genai [lfm2 | qwen3_5 | HUB_ID ...]

`lfm2` and `qwen3_5` are random weights in the shapes of LFM2-350M and Qwen3.5-0.8B.
"""

import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from bench.racing import THREADS, genai_peer, interleaved, print_times
from genloop.bench.contender import GENLOOP_BACKEND, Contender, start_all
from genloop.cli.main import DEFAULT_MODEL
from scripts import environments
from scripts.exports import build_genai, checkpoint_of, genai_export

SHAPES = ("lfm2", "qwen3_5")
PROMPT = 512
ORDINARY_IDS = range(100, 40000)


def add_tokenizer(folder: Path) -> None:
    for path in checkpoint_of(DEFAULT_MODEL).glob("tokenizer*.json"):
        shutil.copyfile(path, folder / path.name)


def exported(shape: str) -> Path:
    folder = environments.OUTSIDE / f"genai-{shape}-random-int4"
    with environments.alone_with(folder), tempfile.TemporaryDirectory(dir=folder.parent) as checkpoint:
        if not folder.is_dir():
            command = [environments.reference(), "-m", "bench.peers.make_hybrid", shape, checkpoint]
            subprocess.run(command, cwd=environments.ROOT, check=True)
            add_tokenizer(Path(checkpoint))
            build_genai(Path(checkpoint), folder, "int4")
            add_tokenizer(folder)  # the builder names the architecture's tokenizer class, which genai may not know
    return folder


def race(model: str) -> None:
    folder = exported(model) if model in SHAPES else genai_export(model, "int4")
    settings = {"source": str(folder), "threads": THREADS}
    ours = Contender("genloop", GENLOOP_BACKEND, settings)
    with ours.started() as first:
        first.ask("ready")  # packs the weights, so that the measured process is a warm start
    with start_all([ours, genai_peer(settings)]) as workers:
        prompts = [random.Random(seed).choices(ORDINARY_IDS, k=PROMPT) for seed in range(3)]
        interleaved(workers, [["greedy", prompts[0][:4], 4]])
        prefill = interleaved(workers, [["first_token", prompt] for prompt in prompts])
        steps = interleaved(workers, [["onward_steps", prompts[0][:8]]] * 9)
        print_times({f"{model}: first token, prompt of {PROMPT}": prefill, f"{model}: decode step after it": steps})


if __name__ == "__main__":
    for name in sys.argv[1:] or SHAPES:
        race(name)
