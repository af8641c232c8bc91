"""A beam search of one's own, on fork and one batched pass for each step.

Usage: python examples/own_beams.py [MODEL]
"""

import sys

import numpy as np

import genloop

WIDTH, STEPS = 3, 8

model = genloop.load(sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct")
beams, totals = [model.sequence("The best thing about the sea is")], np.zeros(1)

for _ in range(STEPS):
    logits = model.logits(beams)
    logits[:, model.eos_ids] = -np.inf
    scores = totals[:, None] + logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    parents, tokens = np.unravel_index(np.argsort(-scores, axis=None)[:WIDTH], scores.shape)
    children = [beams[parent].fork() for parent in parents]
    for beam in beams:
        beam.close()  # the next forks take over these rows, and copy only what differs
    for child, token in zip(children, tokens, strict=True):
        child.append(token)
    beams, totals = children, scores[parents, tokens]

for beam, total in zip(beams, totals, strict=True):
    print(f"{total:7.2f} {beam.text!r}")
