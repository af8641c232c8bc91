"""Contrastive decoding: of the tokens that a model finds plausible, take the one that it likes most over a weaker one.

Usage: python examples/contrastive.py [MODEL SMALL_MODEL]     (the two must have the same tokenizer)
"""

import sys

import numpy as np

import genloop

PLAUSIBLE = genloop.MinP(0.1)
STRENGTH = 0.5

names = sys.argv[1:] or ["HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"]
expert, amateur = map(genloop.load, names)
follower = amateur.sequence()


def contrast(tokens, logits):
    follower.set_tokens(tokens)  # computes only what is new, so this also follows a rewind
    weak = follower.logits()
    plausible = np.flatnonzero(PLAUSIBLE(tokens, logits) > -np.inf)
    logits[plausible] += STRENGTH * (logits[plausible] - weak[plausible])
    return logits


seq = expert.sequence(expert.prepare("Why is the sea salty?"))
print(seq.generate(max_tokens=40, sampler=genloop.Sampler(temperature=0, processors=[contrast])).text)
