"""A sampler that tries its best candidates on forks, and takes the one whose continuation is likeliest.

Usage: python examples/look_ahead.py [MODEL]
"""

import sys

import numpy as np

import genloop

WIDTH = 3
DEPTH = 3

model = genloop.load(sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct")
seq = model.sequence("The best thing about the sea is")


def look_ahead(tokens, logits):
    """A sampler may read and fork its own sequence, though not change it."""
    logprobs = genloop.log_softmax(logits)
    candidates = np.argpartition(logprobs, -WIDTH)[-WIDTH:]
    forks = [seq.fork() for _ in candidates]
    for fork, token in zip(forks, candidates, strict=True):
        fork.append(token)
    futures = model.generate(forks, max_tokens=DEPTH)  # in one batch
    # The mean, since a future that meets the end token is shorter.
    scores = [np.mean([logprobs[token], *future.logprobs]) for token, future in zip(candidates, futures, strict=True)]
    return candidates[np.argmax(scores)]


print("greedy:    ", repr(seq.fork().generate(max_tokens=16).text))
print("look-ahead:", repr(seq.generate(max_tokens=16, sampler=look_ahead).text))
