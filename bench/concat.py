"""`python -m bench.concat`: optimum's export of SmolLM2 at 2,000 tokens, against optimum's own `generate`."""

import random

from bench.racing import THREADS, Peer, genloop_peer, interleaved, print_times
from genloop.bench.contender import start_all
from genloop.cli.main import DEFAULT_MODEL
from scripts import environments
from scripts.exports import optimum_export


def main() -> None:
    settings = {"source": str(optimum_export(DEFAULT_MODEL)), "threads": THREADS}
    contenders = [
        genloop_peer("genloop", settings),
        genloop_peer("genloop, stock", settings | {"kernels": "stock"}),
        Peer("optimum", "bench.peers.optimum:OptimumBackend", settings, environments.optimum()),
    ]
    prompts = [random.Random(seed).choices(range(100, 40000), k=2000) for seed in range(3)]
    with start_all(contenders) as workers:
        steps = interleaved(workers, [["generated_step", prompt, 32] for prompt in prompts])
    print_times({"decode step at 2,000": steps})


if __name__ == "__main__":
    main()
