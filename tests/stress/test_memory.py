"""Memory, file descriptors, threads and mappings stay flat. Each case has a process of its own."""

import ctypes
import gc
import itertools
import tempfile
from pathlib import Path

import numpy as np
import psutil
import pytest

import genloop
from genloop.kv import cache
from genloop.vision import encoder, pipeline
from tests.stress.support import SEED, Child, scaled
from tests.support import parakeet
from tests.support.architectures import write_architecture
from tests.support.vision import picture
from tests.support.worlds import WORLDS

MIB = 1 << 20
SLACK = {"bytes": 4 * MIB, "descriptors": 0, "threads": 0, "mappings": 12}


def footprint():
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)  # the free memory that glibc keeps swings by 10 MiB from one load to the next
    process = psutil.Process()
    return {
        "bytes": process.memory_info().rss,
        "descriptors": process.num_fds(),
        "threads": process.num_threads(),
        "mappings": len(process.memory_maps(grouped=False)),
    }


def measured(work, count, *arguments):
    """`work` yields how many units it has done. The first third of `count` more is for warming up."""
    done, marks = 0, [count // 3, count // 3 + count]
    for units in work(*arguments):
        if (done := done + units) >= marks[0]:
            yield footprint()
            if not (marks := marks[1:]):
                return


def assert_flat(work, count, *arguments):
    with Child(measured, work, scaled(count), *arguments) as child:
        before, after = child.receive(3600), child.receive(3600)
    growth = {name: after[name] - before[name] for name in SLACK}
    print(f"{scaled(count):,} after warming up, from {before['bytes'] // MIB} MiB: {growth}")
    assert {name: grown for name, grown in growth.items() if grown > SLACK[name]} == {}


def steps(path, options, ways, has_images):
    """Loops, rewinds, forks, batches, the engine and saving, on sequences that come and go."""
    encoder.FEATURE_BYTES = pipeline.TILE_BYTES = 1 << 16  # so that the caches of images are full after warming up
    cache._RESERVE_BYTES = 0  # likewise for the prefixes, whose reserve is then 2,560 tokens
    model, rng = genloop.load(path, device="cpu", threads=1, **options), np.random.default_rng(SEED)
    sampler, drafter = genloop.Sampler(seed=SEED, top_k=20), genloop.PromptLookup()

    def new(turn):
        way = dict(ways[turn % len(ways)])
        if "source" in way:  # never the same twice, as with images
            way["source"] = {name: array + np.float32(turn / 1000) for name, array in way["source"].items()}
        sequence = model.sequence(rng.integers(3, 250, rng.integers(1, 200)), **way)
        if has_images:
            sequence.append(model.prepare("What is this?", images=[picture(turn)]))
        return sequence

    live, engine = [new(turn) for turn in range(4)], genloop.Engine(model, 3)
    with tempfile.TemporaryDirectory() as folder:
        for turn in itertools.count(4):
            sequence = live[turn % 4] = new(turn)
            for _ in range(20):
                sequence.append(int(sequence.logits().argmax()))
            sequence.rewind(int(rng.integers(20)))
            count = 20 + len(sequence.fork().generate(20, sampler=sampler).tokens)
            count += len(sequence.generate(10, drafter=drafter).tokens)
            for _ in range(5):
                for member, row in zip(live, model.logits(live), strict=True):
                    member.append(int(row.argmax()))
            for member in live:
                engine.submit(member.fork(), max_tokens=5, sampler=sampler)
            count += 20 + len(list(engine.run()))
            if turn % 10 == 0:
                sequence.save(Path(folder, "saved"))
                model.restore(Path(folder, "saved")).logits()
            yield count


@pytest.mark.parametrize(("precision", "kernels"), [("int4", "native"), ("fp32", "stock")])
def test_steps(checkpoint, precision, kernels):
    assert_flat(steps, 100_000, checkpoint, {"precision": precision, "kernels": kernels}, [{}], False)


@pytest.mark.parametrize("kind", [kind for kind in WORLDS if "rope" not in kind or kind == "long rope"])
def test_steps_of_each_kind(world, kind):
    ways = [way.options for way in world(kind).ways][: 2 if kind == "further inputs" else None]  # no callback
    assert_flat(steps, 10_000, world(kind).path, {}, ways, bool(world(kind).pictures))


def transcriptions(path):
    model = genloop.load(path, device="cpu", threads=1)
    options = {"max_tokens": 8, "fallback": ()} if not hasattr(model, "loop") else {}
    for turn in itertools.count():
        model.transcribe(parakeet.melody([1, 2, 3], turn), 16000, **options)
        yield 1


@pytest.fixture
def sources(checkpoint, world, tmp_path):
    return {
        "text": lambda: checkpoint,
        "images": lambda: world("images").path,
        "whisper": lambda: write_architecture(tmp_path, "whisper"),
        "parakeet": lambda: parakeet.write_parakeet(tmp_path, "sherpa-onnx", parakeet.tuned_weights("tdt")),
    }


@pytest.mark.parametrize("kind", ["whisper", "parakeet"])
def test_transcriptions(sources, kind):
    assert_flat(transcriptions, 200, sources[kind]())


def loads(path, kind):
    for turn in itertools.count():
        model = genloop.load(path, device="cpu", threads=2, kernels="stock" if turn % 2 else "auto")
        if kind == "parakeet":
            model.transcribe(parakeet.melody([1, 2]), 16000)
        elif kind == "whisper":
            model.sequence(source=parakeet.melody([1, 2]), sample_rate=16000).logits()
        else:
            genloop.Chat(model).send("Hello", [picture(turn)] if kind == "images" else None, max_tokens=3)
        del model
        yield 1


@pytest.mark.parametrize("kind", ["text", "images", "whisper", "parakeet"])
def test_loads(sources, kind):
    assert_flat(loads, 200, sources[kind](), kind)
