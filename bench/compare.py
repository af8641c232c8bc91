"""Runs genloop's benchmark with other runtimes as further contenders. scripts/bench.py starts it."""

import argparse
import subprocess
import sys
from pathlib import Path

from bench.racing import Peer, genai_peer
from genloop.bench.command import execute, make_parser, thread_count
from genloop.cli.main import DEFAULT_MODEL, guarded
from scripts import environments
from scripts.exports import checkpoint_of, genai_export, made_once

PEERS = ["genai", "llama.cpp", "openvino"]
# The models of the published tables, by their short names, each with the sizes that it is measured at.
MODELS = {
    "135M": {"model": DEFAULT_MODEL, "contexts": [32, 2000], "prompts": [512, 2000]},
    "1.7B": {"model": "HuggingFaceTB/SmolLM2-1.7B-Instruct", "contexts": [32], "prompts": [256]},
}
# llama.cpp is built from source: its prebuilt packages run several times slower.
_LLAMA_CPP = ["--no-binary", "llama-cpp-python", "llama-cpp-python"]
_FOR_MAKE_GGUF = ["gguf", "safetensors", "ml_dtypes", "huggingface_hub"]


def llama_cpp(hub_id: str, threads: int) -> list[Peer]:
    """llama.cpp without and with flash attention."""
    python = environments.ensure(environments.OUTSIDE / "llamacpp", [_LLAMA_CPP + _FOR_MAKE_GGUF])
    file = environments.OUTSIDE / f"{hub_id.split('/')[-1]}-q4_0.gguf"
    if not file.exists():
        script = environments.ROOT / "bench/peers/make_gguf.py"
        subprocess.run([python, script, hub_id, file], check=True, stdout=sys.stderr)
    backend = "bench.peers.llamacpp:LlamaCppBackend"
    settings = {"source": str(file), "threads": threads}
    return [
        Peer("llama.cpp", backend, settings | {"flash_attention": False}, python),
        Peer("llama.cpp, flash", backend, settings | {"flash_attention": True}, python),
    ]


def openvino(hub_id: str, threads: int) -> Peer:
    python = environments.openvino()
    script = environments.ROOT / "bench/peers/make_openvino.py"

    def export(folder: Path) -> None:
        # -P keeps the script's folder off the path, where its neighbours would hide the packages of their names.
        subprocess.run([python, "-P", script, checkpoint_of(hub_id), folder], check=True, stdout=sys.stderr)

    folder = made_once(f"openvino-{hub_id.split('/')[-1]}", script, export)
    return Peer("OpenVINO", "bench.peers.openvino:OpenVinoBackend", {"source": str(folder), "threads": threads}, python)


def parse(words: list[str]) -> argparse.Namespace:
    description = f"Compares runtimes on onnxruntime-genai's export of a hub model, or of {', '.join(MODELS)}."
    parser = make_parser("python scripts/bench.py", description)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--prepare", action="store_true", help="only install the peers and make their exports")
    known = MODELS.get(parser.parse_args(words).model, {})
    parser.set_defaults(**known)
    args = parser.parse_args(words)
    args.model = known.get("model", args.model)
    return args


def compare(args: argparse.Namespace) -> None:
    hub_id = args.model
    threads = thread_count(args)
    args.model = str(genai_export(hub_id, args.precision or "int4"))
    peers = []
    if "genai" in args.peers:
        peers.append(genai_peer({"source": args.model, "threads": threads}))
    runs_one_sequence = not args.strategies and not args.batches  # which is all that the other two backends can do
    if "llama.cpp" in args.peers and runs_one_sequence:
        peers += llama_cpp(hub_id, threads)
    if "openvino" in args.peers and runs_one_sequence:
        peers.append(openvino(hub_id, threads))
    if not args.prepare:
        execute(args, peers)


if __name__ == "__main__":
    sys.exit(guarded(lambda: compare(parse(sys.argv[1:]))))
