"""Records what one checkout computes and writes: `python record.py FOLDER [OTHER_FOLDER]`, started in that checkout.

It uses only the public API and the checkout's own test models, so that it runs on older commits too. With a second
folder, it also opens the sequences that were saved there.
"""

import hashlib
import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import genloop
from tests.support.architectures import TEXT, write_architecture
from tests.support.machine import Way
from tests.support.tiny import write_checkpoint
from tests.support.worlds import WORLDS, World

Results = Iterator[tuple[str, Any]]


def worlds(root: Path) -> Iterator[tuple[str, World]]:
    """The state machine's, and each text architecture in int4 and int8."""
    checkpoint = write_checkpoint(root / "checkpoint")
    folder = genloop.convert(checkpoint, root / "fp32", precision="fp32")
    for name, make in WORLDS.items():
        (root / name).mkdir()
        yield name, make(checkpoint, folder, root / name)
    for name in TEXT:
        source = write_architecture(root / name / "checkpoint", name)
        for precision in ("int4", "int8"):
            converted = genloop.convert(source, root / name / precision, precision=precision)
            yield f"{name} {precision}", World(converted, [Way(None)])


def operations(model: genloop.Model, world: World, way: Way, saved: Path, restored: Path) -> Results:
    """One fixed run through the operations, across a chunk's end and a growth of the cache."""
    rng = np.random.default_rng(0)

    def tokens(count: int) -> list[int]:
        return rng.integers(3, 250, count).tolist()

    sequence = model.sequence(tokens(12), **way.options)
    if world.pictures:
        sequence.append(world.pictures(model, 1)[0])
    yield "prefill", sequence.logits(last=5)
    yield "greedy", sequence.generate(8, min_tokens=8).logprobs
    yield "seeded", sequence.generate(8, min_tokens=8, sampler=genloop.Sampler(top_k=40, seed=1)).tokens
    sequence.append(tokens(265 - len(sequence)))
    yield "long", sequence.logits()
    fork = sequence.fork()
    fork.append(tokens(20))
    sequence.rewind(7)
    yield "batch", model.logits([sequence, fork])
    yield "earlier position", fork.logits_at(10)
    yield "score", sequence.score(tokens(30))
    drafted = fork.generate(8, min_tokens=8, drafter=genloop.PromptLookup(), draft_tokens=3)
    yield "drafted", (*drafted.logprobs, drafted.stats.accepted)
    yield "beams", [beam.score for beam in genloop.beam_search(sequence, 3, 4)]
    results = model.generate([sequence, fork], max_tokens=5, min_tokens=5, sampler=genloop.Sampler(seed=2))
    yield "engine", [result.logprobs for result in results]
    sequence.save(saved)
    callbacks = {name: value for name, value in way.options.get("inputs", {}).items() if callable(value)}
    yield "restored", model.restore(saved, inputs=callbacks).logits()
    # Another commit's cache is computed anew, perhaps to other last bits, so its file counts by its tokens.
    opened = model.restore(restored, adapter=way.options.get("adapter"), inputs=callbacks)
    yield "opened", (*opened.tokens, len(opened.logits()))


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def main(folder: Path, other: Path) -> None:
    folder.mkdir()
    digests = {}
    with tempfile.TemporaryDirectory() as root:
        for name, world in worlds(Path(root)):
            for path in sorted(world.path.glob("*.onnx*")):
                digests[f"{name}: {path.name}"] = digest(path.read_bytes())
            for kernels in ("auto", "stock"):
                model = genloop.load(world.path, device="cpu", kernels=kernels, threads=2)
                for number, way in enumerate(world.ways):
                    case = f"{name}, {kernels}, {number}"
                    for operation, result in operations(model, world, way, folder / case, other / case):
                        digests[f"{case}: {operation}"] = digest(np.asarray(result).tobytes())
    (folder / "digests.json").write_text(json.dumps(digests))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[-1]))
