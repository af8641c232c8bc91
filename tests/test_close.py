"""`model.close()` frees all that the model has, whoever still refers to it."""

import copy
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import numpy as np
import psutil
import pytest

import genloop
from genloop.model import parts_of
from genloop.runtime.device import Device
from genloop.runtime.stage import Stage
from genloop.storage import entries
from tests.support.helpers import assert_fresh
from tests.support.parakeet import melody, tuned_weights, write_parakeet
from tests.support.worlds import GAIN, WORLDS, by_history


def raises_closed():
    return pytest.raises(genloop.InputError, match="^This model is closed. Load it again")


@pytest.fixture
def held(monkeypatch):
    """Weak references to every session and cache buffer that is made."""
    references = []

    def recording(make):
        def record(*arguments):
            references.append(weakref.ref(made := make(*arguments)))
            return made

        return record

    monkeypatch.setattr(Stage, "_open", recording(Stage._open))
    monkeypatch.setattr(Device, "allocate", recording(Device.allocate))
    return references


def assert_freed(held, cache):
    assert held
    assert [reference() for reference in held if reference() is not None] == []
    files = [file.path for file in psutil.Process().open_files()]
    if sys.platform == "linux":
        files += [mapping.path for mapping in psutil.Process().memory_maps()]
    assert [file for file in files if Path(file).is_relative_to(cache) and Path(file).suffix != ".so"] == []
    assert list(cache.glob("prepared/*/model.onnx"))
    entries.evict([cache / "converted", cache / "prepared"], 0)
    assert list(cache.glob("*/*/model.onnx")) == []


@pytest.mark.parametrize("kind", WORLDS)
def test_every_kind_of_model_is_freed(world, kind, request, tmp_path):
    made = world(kind)
    held = request.getfixturevalue("held")
    with genloop.load(made.path, device="cpu", cache_dir=tmp_path) as model:
        sequences = [model.sequence([5, 6, 7], **way.options) for way in made.ways]
        if made.pictures:
            sequences[0].append(made.pictures(model, 0)[0])
        streams = [sequence.stream(min_tokens=9) for sequence in sequences]
        for stream in streams * 3:
            next(stream)
        sequences.append(sequences[-1].fork())
        tokens = [sequence.tokens for sequence in sequences]
    assert_freed(held, tmp_path)
    assert [sequence.tokens for sequence in sequences] == tokens
    for stream in streams:
        with raises_closed():
            next(stream)


def test_a_speech_recognizer_is_freed(tmp_path, held):
    (tmp_path / "model").mkdir()
    folder = write_parakeet(tmp_path / "model", "onnx-asr", tuned_weights("tdt"))
    with genloop.load(folder, device="cpu", cache_dir=tmp_path / "cache") as model:
        transcript = model.transcribe(melody([1, 2, 3]), 16000)
    assert_freed(held, tmp_path / "cache")
    assert model.decode(transcript.tokens) == transcript.text
    with raises_closed():
        model.transcribe(melody([1]), 16000)


def test_an_encoder_stays_in_the_cache_until_then(world, tmp_path):
    model = genloop.load(world("encoder-decoder").path, device="cpu", cache_dir=tmp_path)
    entries.evict([tmp_path / "prepared"], 0)
    assert all(stage.graph.exists() for stage in model.stages.values())


@pytest.mark.parametrize("kernels", ["auto", "stock"])
def test_all_that_needs_the_model_raises(checkpoint, model, held, kernels, tmp_path):
    other, model = model, genloop.load(checkpoint, device="cpu", kernels=kernels, cache_dir=tmp_path / "cache")
    sequence, chat, engine = model.sequence("the cat"), genloop.Chat(model), genloop.Engine(model)
    drafter, stage = genloop.DraftModel(model), model.stages["decoder"]
    sequence.save(tmp_path / "saved")
    chat.send("the", max_tokens=3)
    request = engine.submit("the", min_tokens=50)
    running = engine.run()
    next(running)
    before = (sequence.tokens, sequence.text, copy.deepcopy(chat.messages), request.sequence.tokens, request.text)
    model.close()
    assert_freed(held, tmp_path / "cache")
    for use in [
        sequence.logits,
        sequence.device_logits,
        sequence.fork,
        sequence.generate,
        lambda: sequence.logits(last=2),
        lambda: sequence.append(5),
        lambda: sequence.rewind(1),
        lambda: sequence.score([5]),
        lambda: sequence.save(tmp_path / "saved"),
        lambda: genloop.beam_search(sequence),
        model.sequence,
        lambda: model.prepare("the"),
        lambda: model.generate(["the"]),
        lambda: model.logits([sequence]),
        lambda: model.restore(tmp_path / "saved"),
        lambda: stage.run({}),
        lambda: stage.session.get_inputs(),
        lambda: genloop.Chat(model),
        lambda: chat.send("the"),
        chat.regenerate,
        chat.undo,
        lambda: genloop.Engine(model),
        lambda: engine.submit("the"),
        engine.step,
        engine.run,
        lambda: next(running),
        lambda: other.sequence("the").generate(drafter=drafter),
    ]:
        with raises_closed():
            use()
    assert (sequence.tokens, sequence.text, chat.messages, request.sequence.tokens, request.text) == before
    engine.cancel(request)
    sequence.close()
    model.close()
    assert repr(model).endswith(": closed>")


def test_a_run_that_nobody_looped_over(folder):
    with genloop.load(folder, device="cpu") as model:
        engines = [genloop.Engine(model), genloop.Engine(model)]
        dropped, kept = (engine.submit([5, 6]) for engine in engines)
        engines[0].run()
        running = engines[1].run()
    assert dropped.sequence.tokens == kept.sequence.tokens == (5, 6)
    for request in (dropped, kept):
        assert "This model is closed" in str(request.error)
    running.close()


def test_another_model_of_the_same_files_goes_on(folder, plain, tmp_path):
    first, second = (genloop.load(folder, device="cpu", cache_dir=tmp_path) for _ in range(2))
    first.close()
    entries.evict([tmp_path / "prepared"], 0)
    assert second.stages["decoder"].graph.exists()
    assert_fresh(second.sequence([5, 6, 7]), plain)


def test_it_waits_for_another_threads_pass(world):
    steered = world("further inputs")
    model = genloop.load(steered.path, device="cpu")
    is_in_pass, may_go_on = threading.Event(), threading.Event()

    def steering(tokens):
        is_in_pass.set()
        assert may_go_on.wait(60)
        return by_history(tokens)

    sequence = model.sequence([5], inputs={"steering": steering, "gain": GAIN})
    with ThreadPoolExecutor() as pool:
        logits = pool.submit(sequence.logits)
        assert is_in_pass.wait(60)
        closing = pool.submit(model.close)
        has_waited = not wait([closing], 0.2).done
        may_go_on.set()
    closing.result()
    assert has_waited
    np.testing.assert_allclose(logits.result(), steered.ways[2].fresh([5])[-1], atol=1e-3)
    with raises_closed():
        sequence.logits()


def test_a_callback_within_a_pass_cannot_close_it(world):
    model = genloop.load(world("further inputs").path, device="cpu")
    with pytest.raises(genloop.InputError, match="Close the model afterwards"):
        model.sequence([5], inputs={"steering": lambda tokens: model.close(), "gain": GAIN}).logits()
    assert not parts_of(model).context.is_shut_down


@pytest.mark.parametrize("kind", ["adapters", "encoder-decoder"])
@pytest.mark.parametrize("rounds", [1, 3, 8])
def test_busy_threads_get_right_logits_or_the_error(world, kind, rounds, tmp_path):
    made = world(kind)
    way = made.ways[1]
    want = way.fresh([5, 6, 7, 8])[-2:]
    model = genloop.load(made.path, device="cpu")
    finished = threading.Semaphore(0)

    def work(path):
        try:
            with raises_closed():
                while True:
                    sequence = model.sequence([5, 6, 7], **way.options)
                    sequence.save(path)
                    twin = model.restore(path).fork()
                    twin.append(8)
                    np.testing.assert_allclose(twin.logits(last=2), want, atol=1e-3)
                    model.generate([sequence, twin], max_tokens=3)
                    finished.release()
        finally:
            finished.release(rounds)

    with ThreadPoolExecutor() as pool:
        workers = [pool.submit(work, tmp_path / name) for name in "abc"]
        for _ in range(rounds):
            assert finished.acquire(timeout=120)
        model.close()
    for worker in workers:
        worker.result()
