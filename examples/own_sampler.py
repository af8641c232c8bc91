"""A sampler is any function from (tokens, logits) to a token id. This one is top-n-sigma.

Usage: python examples/own_sampler.py [MODEL]
"""

import sys

import numpy as np

import genloop

rng = np.random.default_rng(0)


def top_n_sigma(tokens, logits):
    """Draws from the tokens whose logits lie within one standard deviation of the best."""
    ids = np.flatnonzero(logits >= logits.max() - logits.std())
    weights = np.exp(logits[ids] - logits.max())
    return rng.choice(ids, p=weights / weights.sum())


model = genloop.load(sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct")
seq = model.sequence(model.prepare("Describe the sea in one sentence."))
for step in seq.stream(max_tokens=40, sampler=top_n_sigma):
    print(step.text, end="", flush=True)
print()
