"""`python -m bench.concat`: optimum's export of SmolLM2 at 2,000 tokens, against optimum's own `generate`."""

import random

from bench.rounds import OURS, PEER_PATH, THREADS, interleaved, print_times, started
from genloop.bench.command import DEFAULT_MODEL
from genloop.bench.contender import Contender
from scripts import environments
from scripts.exports import optimum_export

if __name__ == "__main__":
    settings = {"source": str(optimum_export(DEFAULT_MODEL)), "threads": THREADS}
    with started(
        Contender("genloop", OURS, settings),
        Contender("genloop, stock", OURS, settings | {"kernels": "stock"}),
        Contender("optimum", "bench.peers.optimum:OptimumRunner", settings, str(environments.optimum()), PEER_PATH),
    ) as workers:
        prompts = [random.Random(seed).choices(range(100, 40000), k=2000) for seed in range(3)]
        print_times({"decode step at 2,000": interleaved(workers, [["generated_step", each, 32] for each in prompts])})
