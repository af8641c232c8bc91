"""Fits the built-in drafters' confidence to a model's greedy answers, and replays them against tables of a pass's cost.

    python -m bench.calibrate MODEL DRAFT_MODEL --answers answers.json

It times nothing. The answers are generated once and kept in that file. The prompts are model-written, and none is
from Spec-Bench.
"""

import argparse
import itertools
import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import genloop
from genloop.bench.questions import read_questions
from genloop.drafters import draft_model, repeats

Answer = dict[str, list[int]]  # "prompt" and "reply"
Sample = tuple[tuple[float, ...], bool]  # a drafted token's features, and whether it was right

# A pass of 1 to 16 rows, in decode steps of SmolLM2-1.7B in int4.
_ROWS = (1, 2, 3, 4, 6, 8, 12, 16)
COSTS = {
    "AVX-512": np.interp(range(1, 17), _ROWS, (1, 1, 1, 1, 1.1, 1.5, 2, 2.4)),
    "AVX2": np.interp(range(1, 17), _ROWS, (1, 1, 1.15, 1.3, 2, 2.5, 3.7, 5)),
}
_DEPTH = 6  # to which samples are taken


def fitted(samples: list[Sample]) -> NDArray[np.float64]:
    """Logistic regression by Newton's method, with a slight pull towards 0."""
    features = np.array([sample[0] for sample in samples])  # [samples, weights]
    right = np.array([sample[1] for sample in samples])
    weights = np.zeros(features.shape[1])
    for _ in range(25):
        chance = 1 / (1 + np.exp(-features @ weights))
        curvature = (features.T * chance * (1 - chance)) @ features + np.eye(len(weights))
        weights += np.linalg.solve(curvature, features.T @ (right - chance) - weights)
    return weights


def suffix_samples(answers: list[Answer]) -> Iterator[Sample]:
    """From the places where a pass would begin, with the earlier answers as other texts."""
    for index, answer in enumerate(answers):
        earlier = repeats.Index(repeats.BREAK.join(repeats.as_text(each["reply"]) for each in answers[:index]))
        reply = answer["reply"]
        done = 0
        while done < len(reply):
            history = repeats.as_text(answer["prompt"] + reply[:done])
            guesses = repeats.continuation(repeats.search(history, history) + earlier.search(history))
            for (token, features), truth in zip(guesses, reply[done : done + _DEPTH], strict=False):
                yield features, token == truth
                if token != truth:
                    break
                done += 1
            done += 1


def reply_logits(model: genloop.Model, answer: Answer) -> NDArray[np.float32]:
    """[reply, vocab]: the row before each of its tokens."""
    with model.sequence(answer["prompt"] + answer["reply"][:-1]) as sequence:
        return sequence.logits(last=len(answer["reply"]))


def model_samples(small: genloop.Model, answers: list[Answer]) -> Iterator[Sample]:
    for answer in answers:
        tokens = np.array(answer["prompt"] + answer["reply"])
        for position, logits in enumerate(reply_logits(small, answer), len(answer["prompt"])):
            suggested = draft_model.repeats_after(tokens[:position], 1)
            token, features = draft_model.likeliest(logits, suggested[0] if suggested else None)
            yield features, token == tokens[position]


def replayed(answers: list[Answer], cost: NDArray[np.float64]) -> float:
    """The speed-up if each draft is cut to its most expected tokens for the cost, and drafting is free."""
    drafter = genloop.SuffixDrafter()
    spent = 0.0
    for answer in answers:
        reply = answer["reply"]
        done = 0
        while done < len(reply):
            draft = drafter.propose(answer["prompt"] + reply[:done], min(len(cost), len(reply) - done) - 1)
            expected = np.cumsum(np.cumprod([1, *draft.confidence]))
            length = int((expected / cost[: len(expected)]).argmax())
            spent += cost[length]
            pairs = zip(draft.tokens[:length], reply[done:], strict=False)
            done += 1 + len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
    return sum(len(answer["reply"]) for answer in answers) / spent


def report(name: str, samples: list[Sample], weights: tuple[float, ...]) -> None:
    print(f"{name}: {len(samples)} tokens give the weights {fitted(samples).round(2).tolist()}, and it has {weights}")
    claimed = np.array([repeats.confidence(features, weights) for features, _ in samples])
    right = np.array([sample[1] for sample in samples])
    for fifth in np.array_split(claimed.argsort(), 5):
        print(f"  a confidence of {claimed[fifth].mean():.2f} was right in {right[fifth].mean():.2f}")


def report_drawn(model: genloop.Model, small: genloop.Model, answers: list[Answer]) -> None:
    """At temperature 1, rejection sampling keeps a drawn token as often as the two distributions overlap."""
    prompts = [answer["prompt"] for answer in answers]
    sampled = model.generate(prompts, max_tokens=80, sampler=genloop.Sampler(seed=0))
    answers = [{"prompt": ids, "reply": list(each.tokens)} for ids, each in zip(prompts, sampled, strict=True)]
    target, draft = (
        np.exp(genloop.log_softmax(np.concatenate([reply_logits(each, answer) for answer in answers])))
        for each in (model, small)
    )
    overlaps = np.minimum(target, draft).sum(axis=1)
    line = np.polyfit(draft.max(axis=1), overlaps, 1)[::-1].round(2).tolist()
    matched = target[np.arange(len(target)), draft.argmax(axis=1)].mean()
    print(f"Drawn tokens give the line {line}, and it has {draft_model.DRAWN_CONFIDENCE}")
    print(f"  rejection keeps {overlaps.mean():.2f} of first tokens, and match {matched:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Fits the built-in drafters' confidence.")
    parser.add_argument("model")
    parser.add_argument("draft_model")
    parser.add_argument("--answers", type=Path, required=True)
    parser.add_argument("--questions", type=Path, default=Path(__file__).with_name("calibration.jsonl"))
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    model, small = (
        genloop.load(name, precision="int4", threads=args.threads) for name in (args.model, args.draft_model)
    )
    if not args.answers.exists():
        prompts = [model.sequence(model.prepare(each.text)).tokens for each in read_questions(args.questions)]
        pairs = zip(prompts, model.generate(prompts, max_tokens=128), strict=True)
        args.answers.write_text(json.dumps([{"prompt": ids, "reply": each.tokens} for ids, each in pairs]))
    answers = json.loads(args.answers.read_text())
    report("SuffixDrafter", list(suffix_samples(answers)), repeats.WEIGHTS)
    for name, cost in COSTS.items():
        print(f"  replayed on {name}: {replayed(answers, cost):.2f}x")
    report("DraftModel", list(model_samples(small, answers)), draft_model.WEIGHTS)
    report_drawn(model, small, answers[::2])


if __name__ == "__main__":
    main()
