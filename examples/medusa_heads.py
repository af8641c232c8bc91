"""Medusa-style heads: from the hidden state that gave a token, head k guesses the token k places after that one.

Real heads are trained on much text. These are fitted by ridge regression on two of the model's own replies.

Usage: python examples/medusa_heads.py [MODEL]
"""

import sys

import numpy as np

import genloop

HEADS = 3
LAYER = -1


def fit(model, questions):
    """The tokens [known] that the heads can name, and their weights [HEADS, hidden, known]."""
    states, targets = [], []
    for question in questions:
        seq = model.sequence(model.prepare(question))
        reply = seq.generate(max_tokens=60, min_tokens=HEADS + 1).tokens
        hidden = seq.output("hidden_states", layer=LAYER, last=len(reply) + 1)  # row i gave reply[i]
        states += list(hidden[: len(reply) - HEADS])
        targets += [reply[i + 1 : i + 1 + HEADS] for i in range(len(reply) - HEADS)]
    x = np.array(states, np.float64)  # [examples, hidden]
    known = np.unique(targets)
    y = np.array(targets).T[:, :, None] == known  # [HEADS, examples, known]
    gram = x.T @ x
    return known, np.linalg.solve(gram + 0.1 * gram.diagonal().mean() * np.eye(len(gram)), x.T @ y)


class Medusa:
    layers = (LAYER,)

    def __init__(self, known, weights):
        self.known = known
        self.weights = weights
        self.hidden = None

    def observe(self, verdict):
        rows = verdict.hidden[LAYER][-1 - len(verdict.draft.tokens) :]  # the first verdict has the whole prompt's
        self.hidden = rows[1 + verdict.accepted[-1] if verdict.accepted else 0]

    def propose(self, tokens, limit):
        """Each head's best token goes on the trunk, and its second best is a leaf beside that."""
        nodes, parents, confidence = [], [], []
        trunk = -1
        for scores in self.hidden @ self.weights:  # [known]
            best = np.argsort(-scores)[:2]
            parents += [trunk, trunk]
            trunk = len(nodes)
            nodes += self.known[best].tolist()
            confidence += scores[best].clip(0, 1).tolist()
        return genloop.Draft(nodes[:limit], parents[:limit], confidence=confidence[:limit])


model = genloop.load(sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct")
drafter = Medusa(*fit(model, ["List the months of the year.", "Which months are in the first half of the year?"]))
seq = model.sequence(model.prepare("Name all twelve months in order."))
result = seq.generate(max_tokens=60, drafter=drafter, draft_tokens=2 * HEADS)
print(result.text)
print(f"{len(result.tokens)} tokens in {result.stats.passes} passes; kept by depth: {result.stats.accepted_by_depth}")
