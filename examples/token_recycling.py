"""Token recycling: whatever the model found likely after a token, it may find likely there again.

Each pass gives logits after every node, the rejected ones too. The drafter keeps their best tokens, and grows a tree
from those, likeliest node first.

Usage: python examples/token_recycling.py [MODEL]
"""

import heapq
import sys

import numpy as np

import genloop

CONFIDENCE = [0.45, 0.12, 0.05]  # that the first, second and third choice of last time is right this time


class Recycling:
    def __init__(self):
        self.successors = {}  # token -> the likeliest next tokens when it was last seen
        self.last = None  # the token that the next pass's first row follows

    def propose(self, tokens, limit):
        nodes, parents, confidence, frontier = [], [], [], []

        def offer(parent, token, chance):
            for successor, share in zip(self.successors.get(token, ()), CONFIDENCE, strict=False):
                heapq.heappush(frontier, (-chance * share, parent, successor, share))

        self.last = int(tokens[-1])
        offer(-1, self.last, 1.0)
        while frontier and len(nodes) < limit:
            priority, parent, token, share = heapq.heappop(frontier)
            offer(len(nodes), token, -priority)
            nodes.append(token)
            parents.append(parent)
            confidence.append(share)
        return genloop.Draft(nodes, parents, confidence=confidence)

    def observe(self, verdict):
        for token, row in zip([self.last, *verdict.draft.tokens], verdict.logits, strict=True):
            best = np.argpartition(row, -len(CONFIDENCE))[-len(CONFIDENCE) :]
            self.successors[token] = best[np.argsort(-row[best])].tolist()
        self.last = verdict.token


model = genloop.load(sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct")
seq = model.sequence(model.prepare("Write the multiplication table of seven."))
result = seq.generate(max_tokens=80, drafter=Recycling(), draft_tokens=12)
print(result.text)
print(f"{len(result.tokens)} tokens in {result.stats.passes} passes; kept by depth: {result.stats.accepted_by_depth}")
