"""Sampler x constraint x drafter x stop strings x rewind and fork, on a tiny model of any device.

The reference is a loop by hand over `logits` and `append`, with a constraint simple enough to check by hand too.
"""

import itertools

import numpy as np

import genloop
from genloop.arrays import shared_length
from tests.support.tiny import EOS

PROMPT = "the other one, the other two, the other"
ALPHABET, LENGTH = "theor ", 11
COUNT = 12


class Oracle:
    """Knows the answer, and gets every third token wrong."""

    def __init__(self, answer):
        self.answer = list(answer)

    def propose(self, tokens, limit):
        ahead = self.answer[len(tokens) : len(tokens) + limit]
        return [token if (len(tokens) + index) % 3 else (token + 1) % 260 for index, token in enumerate(ahead)]


def own_sampler(tokens, logits):
    allowed = np.flatnonzero(logits > -np.inf)
    ranked = allowed[np.argsort(-logits[allowed], kind="stable")]
    return ranked[len(tokens) % min(3, len(ranked))]


def penalties():
    return [genloop.RepetitionPenalty(1.3), genloop.FrequencyPenalty(0.2)]


SAMPLERS = {
    "greedy": lambda: None,
    "seeded": lambda: genloop.Sampler(temperature=1.5, top_k=20, top_p=0.95, seed=3, processors=penalties()),
    "own": lambda: own_sampler,
}


def by_hand(model, sequence, start, sampler, constrained, stop):
    """Returns the tokens and the text. The constraint's output began at `start`."""
    begin, texts = len(sequence), [model.decode([token]) for token in range(model.vocab_size)]
    before = sequence.text
    for _ in range(COUNT):
        logits = sequence.logits()
        if constrained:
            room = LENGTH - len(model.decode(sequence.tokens[start:]))
            fits = [0 < len(text) <= room and set(text) <= set(ALPHABET) for text in texts]
            fits[EOS] = room == 0
            logits[~np.array(fits)] = -np.inf
        sequence.append(sampler(np.array(sequence.tokens), logits) if sampler else logits.argmax())
        text = sequence.text[shared_length(before, sequence.text) :]  # a character may straddle the beginning
        if sequence.tokens[-1] == EOS or (stop and stop in text):
            break
    return sequence.tokens[begin:], text.split(stop)[0] if stop else text


def run_matrix(model):
    prompt, regex = model.sequence(PROMPT), genloop.Regex(f"[{ALPHABET}]{{{LENGTH}}}")
    start, stopped, accepted = len(prompt), 0, 0
    for name, constrained, stop in itertools.product(SAMPLERS, (False, True), ((), "t")):
        sequence, sampler = prompt.fork(), SAMPLERS[name]()
        first = by_hand(model, sequence, start, sampler, constrained, stop)
        kept = len(first[0]) // 2
        sequence.rewind(to=start + kept)
        second = by_hand(model, sequence, start, sampler, constrained, stop)

        oracle = Oracle(prompt.tokens + first[0])
        for drafter in (None, oracle, genloop.PromptLookup(), genloop.DraftModel(model)):
            options = {"sampler": SAMPLERS[name](), "constraint": regex if constrained else None, "stop": stop}
            options |= {"drafter": drafter, "max_tokens": COUNT, "draft_tokens": 3 if drafter is oracle else None}
            sequence, case = prompt.fork(), (name, constrained, stop, drafter)
            result = sequence.generate(**options)
            assert (result.tokens, result.text) == first, case
            np.testing.assert_allclose(result.logprobs, prompt.score(result.tokens), rtol=0, atol=1e-3)
            stopped, accepted = stopped + (result.finish_reason == "stop"), accepted + result.stats.accepted

            twin = sequence.fork()
            twin.rewind(to=start + kept)
            again = twin.generate(**options)
            assert (again.tokens, again.text) == second, case
            assert sequence.tokens == prompt.tokens + first[0]
            if constrained and again.finish_reason == "eos":
                assert again.parsed == model.decode(twin.tokens[start:])
                assert len(again.parsed) == LENGTH
            for each in (sequence, twin):
                np.testing.assert_allclose(each.logits(), model.sequence(each.tokens).logits(), rtol=0, atol=1e-3)
    assert stopped
    assert accepted
