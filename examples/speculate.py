"""Speculative decoding by hand: a small model guesses, and the large one checks all the guesses in one pass.

Usage: python examples/speculate.py [MODEL SMALL_MODEL]
"""

import sys

import genloop

names = sys.argv[1:] or ["HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"]
model, small = map(genloop.load, names)
seq = model.sequence(model.prepare("Count from one to twenty in words."))
draft = small.sequence(seq.tokens)
start = len(seq)
passes = 0

while len(seq) - start < 40 and seq.tokens[-1] not in model.eos_ids:
    guesses = draft.generate(max_tokens=4).tokens
    seq.append(guesses)
    picks = seq.logits(last=len(guesses) + 1).argmax(axis=1)  # what the model says before and after each guess
    kept = 0
    while kept < len(guesses) and guesses[kept] == picks[kept] and picks[kept] not in model.eos_ids:
        kept += 1
    for each in (seq, draft):
        each.rewind(len(guesses) - kept)
        each.append(picks[kept])
    passes += 1

print(model.decode(seq.tokens[start:]))
print(f"{len(seq) - start} tokens in {passes} passes")
