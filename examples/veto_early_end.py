"""A loop of your own, which refuses the end token until the answer is long enough.

Usage: python examples/veto_early_end.py [MODEL]
"""

import sys

import genloop

model = genloop.load(sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct")
seq = model.sequence(model.prepare("What is the capital of France? Answer in one sentence."))
start = len(seq)

while len(seq) - start < 60:
    logits = seq.logits()
    if logits.argmax() in model.eos_ids:
        if len(seq) - start >= 30:
            break
        print(f"Vetoed an end after {len(seq) - start} tokens.")
        logits[list(model.eos_ids)] = -float("inf")
    seq.append(int(logits.argmax()))

print(model.decode(seq.tokens[start:]))
