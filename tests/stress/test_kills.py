"""SIGKILL at random points: the next run works, nothing is lost, and litter does not pile up."""

import contextlib
import filecmp
import io
import itertools
import json
import random
import shutil
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import genloop
from genloop.cli.main import main
from genloop.runtime import library
from tests.stress.support import SEED, Child, finish, litter, scaled
from tests.support.helpers import some_tokens
from tests.support.tiny import write_checkpoint


@pytest.fixture
def rng():
    return random.Random(SEED)


@pytest.fixture(scope="module")
def larger(tmp_path_factory):
    """Writing its weights takes long enough to be hit."""
    return write_checkpoint(tmp_path_factory.mktemp("larger"), hidden_size=256, intermediate_size=2048)


def kill(seconds, function, *arguments, **environment):
    with Child(function, *arguments, **environment) as child:
        child.receive()
        time.sleep(seconds)


def command(*words):
    yield
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(said := io.StringIO()):
        status = main(list(map(str, words)))
    yield status and said.getvalue()


def first_logits(source, precision="int8"):
    yield
    model = genloop.load(source, device="cpu", precision=precision, kernels="native")
    yield model.sequence([5, 6, 7]).logits()


def cold_logits(source):
    """Builds the kernels too, whether or not the install brought any."""
    library._BUILT = Path(source, "absent")
    yield from first_logits(source)


def own_cache(path):
    """A cold cache, but for the kernels."""
    library.choose_library("native")
    if (built := genloop.storage.roots.cache_root() / "kernels").exists():
        shutil.copytree(built, path / "kernels")
    return path


def are_same(left, right):
    names = sorted(path.name for path in left.iterdir())
    return filecmp.cmpfiles(left, right, names, shallow=False)[0] == names


@pytest.mark.parametrize("exists", [False, True])
def test_convert(larger, tmp_path, rng, exists):
    _, seconds = finish(command, "convert", larger, whole := tmp_path / "whole")
    target, hits = tmp_path / "parent" / "model", 0
    for _ in range(scaled(12)):
        (target if exists else target.parent).mkdir(parents=True, exist_ok=True)
        for _ in range(3):
            kill(rng.uniform(0, seconds), command, "convert", larger, target)
            assert len(list(target.parent.rglob("*.data"))) <= 1
        if not (target / "genai_config.json").exists():
            hits += bool(litter(target.parent))
            if any(target.glob("[!.]*")):  # among the last few renames
                with pytest.raises(genloop.ModelError):
                    genloop.load(target)
            assert finish(command, "convert", larger, target)[0] == 0
            assert litter(target.parent) == []
        assert are_same(whole, target)
        shutil.rmtree(target.parent)
    print(f"{hits} rounds began with litter")


def test_the_cached_conversion(larger, tmp_path, rng):
    want, seconds = finish(first_logits, larger, GENLOOP_CACHE=own_cache(tmp_path / "whole"))
    hits = 0
    for _ in range(scaled(12)):
        cache = own_cache(tmp_path / "cache")
        for _ in range(2):
            kill(rng.uniform(0, seconds / 1.5), first_logits, larger, GENLOOP_CACHE=cache)
        hits += bool(litter(cache))
        np.testing.assert_array_equal(finish(first_logits, larger, GENLOOP_CACHE=cache)[0], want)
        assert [path for path in cache.glob("*/.*/**/*") if path.is_file() and path.stat().st_size] == []
        shutil.rmtree(cache)
    print(f"{hits} rounds began with litter")


@pytest.fixture
def slow_compiler(tmp_path):
    """With nothing in ziglang's own cache."""
    return {"ZIG_LOCAL_CACHE_DIR": tmp_path / "zig", "TMPDIR": tmp_path, "GENLOOP_CACHE": tmp_path / "cache"}


def test_a_kernel_build(checkpoint, rng, slow_compiler):
    cache, want = slow_compiler["GENLOOP_CACHE"], finish(first_logits, checkpoint)[0]
    for turn in range(scaled(6)):
        with Child(cold_logits, checkpoint, **slow_compiler) as child:
            deadline = time.monotonic() + 120
            while not psutil.Process(child.process.pid).children() and not any(cache.glob("kernels/*/contents.json")):
                assert time.monotonic() < deadline
                time.sleep(0.002)
            time.sleep(rng.uniform(0, 1.5) * rng.random())
            child.process.kill()  # its compiler lives on for now
            if turn == scaled(6) - 1:
                np.testing.assert_array_equal(finish(cold_logits, checkpoint, **slow_compiler)[0], want)
                break
        for entry in cache.glob("kernels/[!.]*/"):  # it was quicker than the kill
            shutil.rmtree(entry, ignore_errors=True)
    assert len(list(cache.glob("kernels/[!.]*/genloop_*"))) == 1
    assert litter(cache) == []


def test_processes_on_one_cold_cache(larger, slow_compiler):
    cache, want = slow_compiler["GENLOOP_CACHE"], finish(first_logits, larger)[0]
    for _ in range(scaled(3)):
        with Child(cold_logits, larger, **slow_compiler) as one, Child(cold_logits, larger, **slow_compiler) as two:
            for child in (one, two):
                child.receive()
                np.testing.assert_array_equal(child.receive(), want)
        assert sorted(path.parts[-3] for path in cache.glob("*/*/contents.json")) == [
            "converted",
            "kernels",
            "prepared",
            "tokenizers",
        ]
        assert litter(cache) == []
        shutil.rmtree(cache)


def saves(folder, path):
    model = genloop.load(folder, device="cpu")
    sequences = [model.sequence(some_tokens(690, seed)) for seed in (1, 2)]
    sequences[0].save(path)
    model.logits(sequences)
    yield
    for sequence in itertools.cycle(sequences):
        sequence.save(path)


def test_a_save_over_an_older_file(folder, model, plain, tmp_path, rng):
    wants = {tuple(tokens := some_tokens(690, seed)): plain.logits(tokens)[-1] for seed in (1, 2)}
    path, hits = tmp_path / "saved", 0
    for _ in range(scaled(40)):
        kill(rng.uniform(0, 0.05), saves, folder, path)
        sequence = model.restore(path)
        np.testing.assert_allclose(sequence.logits(), wants[sequence.tokens], rtol=0, atol=1e-3)
        assert sum(each.stat().st_size for each in tmp_path.rglob("*") if each.is_file()) <= 2 * path.stat().st_size
        hits += bool(litter(tmp_path))
    sequence.save(path)
    assert list(tmp_path.iterdir()) == [path]
    print(f"{hits} kills left litter")


def test_a_batch(checkpoint, tmp_path, rng):
    rows = [{"prompt": f"Row {n} é" * rng.randint(1, 9), "max_tokens": rng.randint(1, 30)} for n in range(400)]
    lines = ["not JSON" if n % 97 == 5 else json.dumps(row) for n, row in enumerate(rows)]
    (source := tmp_path / "rows.jsonl").write_text("\n".join(lines))

    def batch(target):
        return command, "batch", checkpoint, source, target, "--seed", 3, "--device", "cpu"

    finish(first_logits, checkpoint)
    _, seconds = finish(*batch(whole := tmp_path / "whole.jsonl"))
    target, counts = tmp_path / "answers.jsonl", []
    for _ in range(scaled(4)):
        target.write_bytes(kept := b"")
        for _ in range(6):
            kill(rng.uniform(0, seconds / 2.5), *batch(target))
            written = target.read_bytes()
            assert written.startswith(kept)
            kept = written[: written.rfind(b"\n") + 1]
            counts.append(kept.count(b"\n"))
        assert finish(*batch(target))[0].startswith("genloop: 5 of the 400 rows in")  # those that are not JSON
        assert target.read_bytes() == whole.read_bytes()
        assert litter(tmp_path) == [".answers.jsonl.run", ".whole.jsonl.run"]  # their settings
    print(f"rows that were done at each kill: {counts}")
