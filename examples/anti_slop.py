"""Bans phrases, however they are split into tokens: when one appears, go back to where it began and choose again.

Usage: python examples/anti_slop.py [MODEL]
"""

import re
import sys
from collections import defaultdict

import numpy as np

import genloop

SLOP = re.compile("once upon a time|nestled|tapestry|testament|little did", re.IGNORECASE)

model = genloop.load(sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct")
seq = model.sequence(model.prepare("Tell me a fairy tale about a village."))
start = len(seq)
dead_ends = defaultdict(list)  # the reply so far -> the tokens that led from there into a phrase


def avoid_dead_ends(tokens, logits):
    logits[dead_ends.get(tuple(tokens[start:].tolist()), [])] = -np.inf
    return logits


stream = seq.stream(max_tokens=60, sampler=genloop.Sampler(temperature=0, processors=[avoid_dead_ends]))
for _ in stream:
    if found := SLOP.search(stream.text):
        reply = seq.tokens[start:]
        while len(stream.text) > found.start():
            stream.rewind(1)  # the loop then goes on from here, even if the stream had ended
        kept = len(seq) - start
        dead_ends[reply[:kept]].append(reply[kept])
        print(f"went back over {found[0]!r}", file=sys.stderr)

print(stream.text)
