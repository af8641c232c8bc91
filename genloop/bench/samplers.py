"""What the built-in processors and a stateful sampler cost on the CPU.

python -m genloop.bench.samplers [MODEL] [--threads N] [--precision P] [--rounds N]
"""

import argparse
import functools
import statistics
import sys
import time
from collections.abc import Callable

import numpy as np

import genloop
from genloop import arguments
from genloop.arrays import Logits, Tokens
from genloop.cli.main import DEFAULT_MODEL, Parser, guarded

VOCABULARY = 150_000
HISTORY = 4000
TARGET_MILLISECONDS = 0.5
TARGET_MILLISECONDS_SUMMING = 1.5  # for TopP and Mirostat, which need the probabilities
TARGET_SPEED = 0.95
_CALLS = 20  # in a round
_STEPS = 128

BuiltIn = Callable[[Tokens, Logits], object]


class _CountingGreedy(genloop.StatefulSampler):
    def start(self, tokens: Tokens) -> int:
        return 0

    def choose(self, tokens: Tokens, logits: Logits, state: int) -> tuple[int, int]:
        return int(logits.argmax()), state + 1


def _built_ins() -> list[tuple[str, BuiltIn, float]]:
    """Each with its name and its target."""
    mirostat = genloop.Mirostat(seed=0)
    processors: list[BuiltIn] = [
        genloop.Temperature(0.8),
        genloop.TopK(50),
        genloop.MinP(0.05),
        genloop.Dry(breakers=range(100, 120)),
        genloop.RepetitionPenalty(1.1),
        genloop.PresencePenalty(0.5),
        genloop.FrequencyPenalty(0.5),
        genloop.NoRepeatNgram(3),
        genloop.LogitBias(dict.fromkeys(range(100), -1.0)),
        genloop.BanSequences([[token, token + 1] for token in range(100)]),
    ]
    return [
        *((type(processor).__name__, processor, TARGET_MILLISECONDS) for processor in processors),
        ("TopP", genloop.TopP(0.9), TARGET_MILLISECONDS_SUMMING),
        ("Mirostat", functools.partial(mirostat.choose, state=2 * mirostat.tau), TARGET_MILLISECONDS_SUMMING),
    ]


def _inputs() -> dict[str, tuple[Tokens, Logits]]:
    """A usual case, and a hard one: top-p keeps most of flat logits, and all of a looping history is a repeat."""
    rng = np.random.default_rng(0)
    text = np.minimum(rng.zipf(1.2, HISTORY), VOCABULARY) - 1
    text[-20:] = text[100:120] = rng.integers(1000, VOCABULARY, 20)
    noise = rng.normal(0, 1, VOCABULARY).astype(np.float32)
    return {"usual": (text, 3 * noise), "flat, looping": (np.arange(HISTORY) % 10, noise)}


def call_milliseconds(built_in: BuiltIn, tokens: Tokens, logits: Logits, rounds: int) -> float:
    seconds = []
    for _ in range(rounds * _CALLS):
        own = logits.copy()
        started = time.perf_counter()
        built_in(tokens, own)
        seconds.append(time.perf_counter() - started)
    return 1e3 * statistics.median(seconds)


def stateful_speed(model: genloop.Model, rounds: int) -> float:
    """Decoding with a trivial stateful sampler, as a multiple of greedy decoding's speed. The two take turns."""
    prompt = model.sequence("Once upon a time")
    ratios = []
    for _ in range(rounds):
        with prompt.fork() as first, prompt.fork() as second:
            # A larger min_tokens would have greedy decoding copy and mask its logits, which flatters the other.
            greedy = first.stream(_STEPS, min_tokens=2)
            stateful = second.stream(_STEPS, min_tokens=2, sampler=_CountingGreedy())
            for _ in zip(greedy, stateful, strict=True):
                pass
            ratios.append(stateful.finish().stats.tokens_per_second / greedy.finish().stats.tokens_per_second)
    return statistics.median(ratios)


def report(args: argparse.Namespace) -> None:
    rounds = arguments.integer("--rounds", args.rounds, least=1)
    inputs = _inputs()
    print(f"Milliseconds a call, at {VOCABULARY:,} logits and {HISTORY:,} tokens of history")
    print(" " * 18 + "".join(f"{heading:>15}" for heading in (*inputs, "target")))
    for name, built_in, target in _built_ins():
        times = [call_milliseconds(built_in, tokens, logits, rounds) for tokens, logits in inputs.values()]
        print(f"{name:<18}" + "".join(f"{value:15.3f}" for value in (*times, target)))
    model = genloop.load(args.model, device="cpu", precision=args.precision, threads=args.threads)
    print(f"\n{model!r}, {args.threads} threads")
    speed = stateful_speed(model, rounds)
    print(f"A stateful sampler decodes at {speed:.3f} x greedy's speed (target: at least {TARGET_SPEED})")


def main(argv: list[str] | None = None) -> int:
    parser = Parser(prog="python -m genloop.bench.samplers", description="Times the built-in samplers on the CPU.")
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL, help=f"default: {DEFAULT_MODEL}")
    parser.add_argument("--precision", default="int4", help="default: int4")
    parser.add_argument("--threads", type=int, default=2, help="default: 2")
    parser.add_argument("--rounds", type=int, default=7, help="default: 7")
    return guarded(lambda: report(parser.parse_args(argv)))


if __name__ == "__main__":
    sys.exit(main())
