"""Whether an item's time grows with the number of items: `python -m bench.growth`.

The model is tiny, so that the time is genloop's own.
"""

import gc
import random
import statistics
import string
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import genloop
from genloop.bench.report import table
from genloop.model import parts_of
from tests.support.tiny import write_checkpoint

COUNTS = (1000, 10_000)
ROUNDS = 5
STOPPED_TOKENS = 500


def open_sequences(model: genloop.Model, count: int) -> float:
    """One call of `model.generate`, on sequences that all stay open."""
    rng = random.Random(0)
    sequences = [model.sequence([rng.randrange(3, model.vocab_size) for _ in range(8)]) for _ in range(count)]
    started = time.perf_counter()
    model.generate(sequences, max_tokens=2, min_tokens=2)
    return (time.perf_counter() - started) / count


def resumes(model: genloop.Model, count: int, constraint: genloop.Regex | None) -> float:
    """One token a call. Attention takes longer as the sequence grows, with a constraint or without."""
    sequence = model.sequence([5])
    started = time.perf_counter()
    for _ in range(count):
        sequence.generate(max_tokens=1, min_tokens=1, constraint=constraint)
    return (time.perf_counter() - started) / count


def stop_strings(model: genloop.Model, count: int) -> float:
    rng = random.Random(0)
    stops = ["".join(rng.choices(string.printable, k=12)) for _ in range(count)]
    stream = model.sequence([5]).stream(STOPPED_TOKENS, min_tokens=STOPPED_TOKENS, stop=stops)
    started = time.perf_counter()
    stream.finish()
    return (time.perf_counter() - started) / STOPPED_TOKENS


CASES: dict[str, Callable[[genloop.Model, int], float]] = {
    "an open sequence in model.generate": open_sequences,
    "a resume under a constraint": lambda model, count: resumes(model, count, genloop.Regex("[a-z ]+")),
    "a resume without one": lambda model, count: resumes(model, count, None),
    "a token, with that many stop strings": stop_strings,
    "a token, with none": lambda model, count: stop_strings(model, 0),
}


def afresh(case: Callable[[genloop.Model, int], float], model: genloop.Model, count: int) -> float:
    """The case neither pays for freeing the sequences of the one before it, nor finds their prefixes."""
    gc.collect()
    parts_of(model).context.trim()
    return case(model, count)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "hidden_size": 32, "max_position_embeddings": 16384}
        checkpoint = write_checkpoint(Path(folder) / "checkpoint", **sizes)
        model = genloop.load(genloop.convert(checkpoint, Path(folder) / "model"), device="cpu", threads=1)
        rows = [["microseconds for", *(f"{count:,}" for count in COUNTS)]]
        for name, case in CASES.items():
            rounds = [[afresh(case, model, count) for count in COUNTS] for _ in range(ROUNDS)]
            medians = [statistics.median(samples) for samples in zip(*rounds, strict=True)]
            rows.append([name, *(f"{1e6 * median:.0f}" for median in medians)])
    print(table(rows))


if __name__ == "__main__":
    main()
