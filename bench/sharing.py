"""What forks, reused prefixes and trees cost: `python -m bench.sharing [MODEL]`, in int4 on 2 threads."""

import argparse
import statistics
import time
from collections.abc import Callable

import numpy as np
import psutil

import genloop
from genloop.bench.report import table

_RNG = np.random.default_rng(0)
_TREES = {
    "a chain": list(range(-1, 15)),
    "a tree with 8 leaves": [-1, -1, -1, 0, 0, 0, 1, 1, 2, 3, 3, 4, 6, 9, 9, 13],
    "16 leaves": [-1] * 16,
}


def some_tokens(model: genloop.Model, count: int) -> list[int]:
    return _RNG.integers(10, model.vocab_size, count).tolist()


def seconds_of(action: Callable[..., object], *arguments: object) -> float:
    started = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - started


def forks(model: genloop.Model) -> list[list[str]]:
    origin = model.sequence(some_tokens(model, 2000))
    origin.logits()
    before = psutil.Process().memory_info().rss
    held: list[genloop.Sequence] = []
    seconds = [seconds_of(lambda: held.append(origin.fork())) for _ in range(100)]
    for fork in held:
        fork.append(some_tokens(model, 32))
        fork.logits()
    added = psutil.Process().memory_info().rss - before
    for fork in held:
        fork.close()
    left = psutil.Process().memory_info().rss - before
    return [
        ["a fork of 2,000 tokens", f"{1e3 * statistics.median(seconds):.3f} ms"],
        ["100 such forks, each 32 tokens further", f"{added / 2**20:.0f} MiB"],
        ["once they are closed", f"{left / 2**20:.0f} MiB"],
    ]


def chats(model: genloop.Model) -> list[list[str]]:
    ratios = []
    for number in range(5):
        system = f"{number}. " + "You keep the inn at the crossroads here. " * 100
        pair = [genloop.Chat(model, system=system) for _ in range(2)]
        first, second = (
            seconds_of(lambda chat, text: chat.send(text, max_tokens=1), chat, text)
            for chat, text in zip(pair, ["Who are you?", "What is for dinner?"], strict=True)
        )
        ratios.append(second / first)
    name = f"first token of a second chat with {len(model.encode(system)):,} tokens of system prompt"
    return [[name, f"{statistics.median(ratios):.1%} of the first's"]]


def trees(model: genloop.Model) -> list[list[str]]:
    """The sequence moves on between rounds, so that its last block is filled to every degree."""
    sequence = model.sequence(some_tokens(model, 480))
    samples: dict[str, list[float]] = {name: [] for name in _TREES}
    for _ in range(13):
        sequence.append(some_tokens(model, 5))
        sequence.logits()
        for name, parents in _TREES.items():
            samples[name].append(seconds_of(sequence.tree_logits, some_tokens(model, 16), parents))
    chain = np.array(samples.pop("a chain"))
    return [
        [f"16 nodes at 500 tokens, as {name}", f"{np.median(own / chain):.3f} chains"] for name, own in samples.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parts = {part.__name__: part for part in (forks, chats, trees)}
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    args = parser.parse_args()
    model = genloop.load(args.model, device="cpu", precision="int4", threads=2)
    print(table([[args.model, ""], *(row for name in args.only for row in parts[name](model))]))


if __name__ == "__main__":
    main()
