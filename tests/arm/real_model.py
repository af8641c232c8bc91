"""SmolLM2-135M on two processors. `python3 scripts/arm.py --real` runs `record` here and `compare` on Arm."""

import sys
from pathlib import Path

import numpy as np

import genloop
from tests.support.helpers import SMOL
from tests.support.plain import log_softmax

PRECISIONS = ("int4", "int8")
TEXT = (
    "The river rose through the night, and by morning the lower fields were under water. The farmers moved their sheep "
    "to the hill behind the church, where they waited for two days."
)


def all_logits(model, tokens):
    with model.sequence(tokens) as sequence:
        return sequence.logits(last=len(tokens))


def divergence(want, got):
    want, got = log_softmax(want), log_softmax(got)
    return (np.exp(want) * (want - got)).sum(-1).mean()


def record(folder):
    with genloop.load(SMOL, device="cpu", precision="fp32", kernels="stock") as exact:
        tokens = exact.encode(TEXT)
        logits = {"fp32": all_logits(exact, tokens)}
    for precision in PRECISIONS:
        path = genloop.convert(SMOL, folder / precision, precision=precision)
        with genloop.load(path, kernels="native", cache_dir=folder / "cache") as model:
            logits[precision] = all_logits(model, tokens)
    np.savez(folder / "logits.npz", tokens=tokens, **logits)


def check_ways_of_feeding(model, tokens, whole):
    first = model.sequence(tokens[:5])
    np.testing.assert_array_equal(first.logits(last=5), whole[:5], "a chunk")
    for position in (5, 6):
        first.append(tokens[position])
        np.testing.assert_array_equal(first.logits(), whole[position], "a step")
    first.append(tokens[7:9])
    np.testing.assert_array_equal(model.logits([first, model.sequence(tokens[:3])]), whole[[8, 2]], "a batch")


def compare(folder):
    recorded = np.load(folder / "logits.npz")
    tokens = recorded["tokens"].tolist()
    for precision in PRECISIONS:
        with genloop.load(
            folder / precision, kernels="native", prefix_reuse=False, cache_dir=folder / "cache"
        ) as model:
            whole = all_logits(model, tokens)
            check_ways_of_feeding(model, tokens, whole)
        here, there = (divergence(recorded["fp32"], logits) for logits in (whole, recorded[precision]))
        bits = "the same bits" if np.array_equal(whole, recorded[precision]) else "other bits"
        print(f"{precision} on {model.instruction_set}: the same bits in a step, a chunk and a batch.")
        print(f"  KL from fp32 over {len(tokens)} tokens: {here:.5f}. The recording has {there:.5f}, and {bits}.")
        assert abs(here - there) <= 0.1 * there


if __name__ == "__main__":
    {"record": record, "compare": compare}[sys.argv[1]](Path(sys.argv[2]))
