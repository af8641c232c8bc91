"""A beam search of one's own, on fork and one batched pass for each step.

Usage: python examples/own_beams.py [MODEL]
"""

import sys

import numpy as np

import genloop

WIDTH = 3
STEPS = 8

model = genloop.load(sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct")
beams = [model.sequence("The best thing about the sea is")]
totals = np.zeros(1)  # [beams]: the sum of each beam's log-probabilities

for _ in range(STEPS):
    logits = model.logits(beams)  # [beams, vocab]
    logits[:, model.eos_ids] = -np.inf
    scores = totals[:, None] + logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    best = np.argsort(-scores, axis=None)[:WIDTH]
    parents, tokens = np.unravel_index(best, scores.shape)
    children = [beams[parent].fork() for parent in parents]
    for beam in beams:
        beam.close()  # frees the part of its cache that no child shares
    for child, token in zip(children, tokens, strict=True):
        child.append(token)
    beams = children
    totals = scores[parents, tokens]

for beam, total in zip(beams, totals, strict=True):
    print(f"{total:7.2f} {beam.text!r}")
