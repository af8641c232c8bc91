"""`python -m bench.hidden [MODEL]`: one layer's hidden states for 300 tokens, against their prefill."""

import functools
import statistics
import sys
import time
from collections.abc import Callable

import numpy as np

import genloop
from bench.racing import THREADS
from genloop.cli.main import DEFAULT_MODEL

TOKENS = 300
ROUNDS = 15


def main() -> None:
    source = sys.argv[1] if len(sys.argv) > 1 else DEFAULT_MODEL
    model = genloop.load(source, device="cpu", precision="int4", threads=THREADS, prefix_reuse=False)
    reads: dict[str, Callable[[genloop.Sequence], object]] = {"prefill": genloop.Sequence.logits}
    for layer in (1, -2, -1):
        read = functools.partial(genloop.Sequence.output, name="hidden_states", layer=layer, last=TOKENS)
        reads[f"layer {layer}"] = read
    times: dict[str, list[float]] = {label: [] for label in reads}
    for seed in range(1 + ROUNDS):  # the first round warms up
        tokens = np.random.default_rng(seed).integers(0, model.vocab_size, TOKENS).tolist()
        for label, action in reads.items():
            with model.sequence(tokens) as sequence:
                start = time.perf_counter()
                action(sequence)
                times[label].append(time.perf_counter() - start)
    medians = {label: statistics.median(seconds[1:]) for label, seconds in times.items()}
    for label, median in medians.items():
        print(f"{label:<9} {1e3 * median:7.1f} ms  {median / medians['prefill']:.2f} x")


if __name__ == "__main__":
    main()
