"""Runs genloop beside onnxruntime-genai and llama.cpp, interleaved. Start it with scripts/bench.py."""

import argparse
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT / "scripts"))

import environments  # noqa: E402
from exports import genai_export  # noqa: E402

from genloop.bench.command import default_threads, make_parser, run  # noqa: E402
from genloop.bench.contender import Contender  # noqa: E402
from genloop.cli.main import guarded  # noqa: E402

PEER_PATH = {"PYTHONPATH": str(ROOT)}


def llama_cpp(hub_id: str, threads: int) -> list[Contender]:
    """Built from source: prebuilt packages run several times slower."""
    packages = [
        "--no-binary",
        "llama-cpp-python",
        "llama-cpp-python",
        "gguf",
        "safetensors",
        "ml_dtypes",
        "huggingface_hub",
    ]
    python = str(environments.ensure(environments.OUTSIDE / "llamacpp", [packages]))
    file = environments.OUTSIDE / f"{hub_id.split('/')[-1]}-q4_0.gguf"
    if not file.exists():
        subprocess.run([python, ROOT / "bench/peers/make_gguf.py", hub_id, file], check=True, stdout=sys.stderr)
    settings = {"source": str(file), "threads": threads}
    return [
        Contender(
            name,
            "bench.peers.llamacpp:LlamaCppRunner",
            settings | {"flash_attention": flash},
            python,
            PEER_PATH,
            batches=False,
        )
        for name, flash in (("llama.cpp", False), ("llama.cpp, flash", True))
    ]


def compare(args: argparse.Namespace) -> None:
    hub_id, threads = args.model, args.threads or default_threads()
    args.model = str(genai_export(hub_id, args.precision or "int4"))
    peers = []
    if "genai" in args.peers:
        settings = {"source": args.model, "threads": threads}
        peers.append(
            Contender("genai", "bench.peers.genai:GenaiRunner", settings, str(environments.reference()), PEER_PATH)
        )
    if "llama.cpp" in args.peers:
        peers += llama_cpp(hub_id, threads)
    run(args, peers)


if __name__ == "__main__":
    parser = make_parser("python scripts/bench.py", "Compares runtimes on onnxruntime-genai's export of a hub model.")
    parser.add_argument("--peers", nargs="*", choices=["genai", "llama.cpp"], default=["genai", "llama.cpp"])
    sys.exit(guarded(lambda: compare(parser.parse_args())))
