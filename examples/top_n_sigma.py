"""Top-n-sigma, as a processor. It cuts by the spread of the logits, so a high temperature lets no more tokens in.

Usage: python examples/top_n_sigma.py [MODEL]
"""

import sys

import numpy as np

import genloop

N = 1.0


def top_n_sigma(tokens, logits):
    spread = logits[np.isfinite(logits)].std()  # a constraint or min_tokens sets some to -inf
    logits[logits < logits.max() - N * spread] = -np.inf
    return logits


model = genloop.load(sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct")
seq = model.sequence(model.prepare("Describe the sea in one sentence."))
sampler = genloop.Sampler(temperature=2, seed=0, processors=[top_n_sigma])
for step in seq.stream(max_tokens=40, sampler=sampler):
    print(step.text, end="", flush=True)
print()
