"""Bans phrases, however they are split into tokens: when one appears, go back to where it began and choose again.

Usage: python examples/ban_phrases.py [MODEL]
"""

import sys
from collections import defaultdict

import numpy as np

import genloop

PHRASES = ["paris", "the capital"]

model = genloop.load(sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct")
seq = model.sequence(model.prepare("What is the capital of France?"))
start = len(seq)
retreats = 0
banned = defaultdict(list)  # the reply so far -> tokens that led from there into a phrase


def has_phrase(tokens):
    return any(phrase in model.decode(tokens).lower() for phrase in PHRASES)


while len(seq) - start < 30 and seq.tokens[-1] not in model.eos_ids:
    logits = seq.logits()
    logits[banned[seq.tokens[start:]]] = -np.inf
    seq.append(logits.argmax())
    reply = seq.tokens[start:]
    if has_phrase(reply):
        # The phrase begins at the last token from which the reply still holds it.
        first = max(index for index in range(len(reply)) if has_phrase(reply[index:]))
        banned[reply[:first]].append(reply[first])
        seq.rewind(to=start + first)
        retreats += 1

print(model.decode(seq.tokens[start:]))
print(f"went back {retreats} times")
