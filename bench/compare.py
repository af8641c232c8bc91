"""Runs genloop's benchmark with onnxruntime-genai and llama.cpp as further contenders. scripts/bench.py starts it."""

import argparse
import subprocess
import sys

from bench.racing import Peer, genai_peer
from genloop.bench.command import default_threads, execute, make_parser
from genloop.cli.main import guarded
from scripts import environments
from scripts.exports import genai_export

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


def compare(args: argparse.Namespace) -> None:
    hub_id = args.model
    threads = args.threads or default_threads()
    args.model = str(genai_export(hub_id, args.precision or "int4"))
    peers = []
    if "genai" in args.peers:
        peers.append(genai_peer({"source": args.model, "threads": threads}))
    runs_one_sequence = not args.strategies and not args.batches  # which is all that llama.cpp's backend can do
    if "llama.cpp" in args.peers and runs_one_sequence:
        peers += llama_cpp(hub_id, threads)
    execute(args, peers)


if __name__ == "__main__":
    parser = make_parser("python scripts/bench.py", "Compares runtimes on onnxruntime-genai's export of a hub model.")
    parser.add_argument("--peers", nargs="*", choices=["genai", "llama.cpp"], default=["genai", "llama.cpp"])
    sys.exit(guarded(lambda: compare(parser.parse_args())))
