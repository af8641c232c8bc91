import itertools
import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

import genloop
from genloop.executor.conditioning import array_digest
from genloop.model import parts_of
from genloop.speech.features import ParakeetFeatures, whisper_features
from genloop.speech.whisper.tokens import WhisperTokens
from scripts import exports
from scripts.environments import reference
from tests.support.speech import read_clips, word_errors

pytestmark = pytest.mark.reference

SCRIPT = Path(__file__).with_name("outside_speech.py")
WHISPER = "openai/whisper-tiny"
PLAIN = {"plain": {}, "timed": {"timestamps": True}}
CASES = {
    "1272-141231-0002": PLAIN | {"beams": {"beams": 3}},
    "jfk": PLAIN
    | {
        "prompt": {"prompt": "AND SO, MY FELLOW CITIZENS"},
        "translate": {"language": "de", "task": "translate"},
        "spanish": {"language": "es"},
    },
}
FOLDERS = {
    "converter": lambda: WHISPER,
    "optimum": lambda: exports.optimum_export(WHISPER, "automatic-speech-recognition"),
    "genai": lambda: exports.genai_export(WHISPER, "fp32"),
    "mobius": lambda: exports.mobius_export(WHISPER),
}


@pytest.fixture(scope="module")
def clips(shared_data):
    return read_clips(shared_data)


def made(task, clips, *more):
    def make(folder):
        for name, (_, samples, _) in clips.items():
            np.save(folder / f"{name}.npy", samples)
        (folder / "cases.json").write_text(json.dumps(CASES))
        done = subprocess.run([reference(), SCRIPT, task, folder, *more], capture_output=True, encoding="utf-8")
        assert done.returncode == 0, done.stderr[-3000:]

    heard = array_digest({name: samples for name, (_, samples, _) in clips.items()})  # decoders differ in the last bits
    folder = exports.made_once(f"{task}-{heard[:8]}", SCRIPT, make)
    assert task != "whisper" or json.loads((folder / "cases.json").read_text()) == CASES, f"Delete {folder}."
    return folder, json.loads((folder / "results.json").read_text())


@pytest.mark.parametrize("mels", [80, 128])
def test_the_front_ends(clips, mels):
    whisper = np.load(made("whisper", clips, WHISPER)[0] / "features.npz")
    parakeet = np.load(made("tiny_parakeets", clips)[0] / "features.npz")
    for name, (_, samples, _) in clips.items():
        np.testing.assert_allclose(whisper_features(samples, mels), whisper[f"{name}-{mels}"], rtol=0, atol=1e-4)
        masked = parakeet[f"{name}-{mels}"].T  # its last frame is padding
        np.testing.assert_allclose(ParakeetFeatures(mels)(samples), masked[:, :-1], rtol=0, atol=5e-4)


@pytest.mark.parametrize("source", FOLDERS)
def test_whisper_gives_the_tokens_of_transformers(clips, source):
    model, results = genloop.load(FOLDERS[source](), device="cpu", precision="fp32"), made("whisper", clips, WHISPER)[1]
    vocabulary = WhisperTokens(parts_of(model).manifest, model.tokenizer)
    for name, cases in CASES.items():
        for case, options in cases.items() if source == "converter" else PLAIN.items():
            result, want = model.transcribe(clips[name][0], fallback=(), **options), results[f"{name}-{case}"]
            assert list(result.tokens) == [token for token in want if token < vocabulary.end], (name, case)
            assert result.language == options.get("language", "en")
            times = [
                round((token - vocabulary.timestamp_begin) * 0.02, 2)
                for token in want
                if token >= vocabulary.timestamp_begin
            ]
            assert not times or [time for each in result.segments for time in (each.start, each.end)] == times


@pytest.mark.parametrize("source", ["genai", "mobius"])
def test_suppressed_tokens_are_derived_where_no_config_lists_them(source):
    model = genloop.load(folder := FOLDERS[source](), device="cpu")
    assert not (folder / "generation_config.json").exists()
    vocabulary = WhisperTokens(parts_of(model).manifest, model.tokenizer)
    stated = json.loads((FOLDERS["optimum"]() / "generation_config.json").read_text())
    assert vocabulary.suppressed == stated["suppress_tokens"]
    assert vocabulary.suppressed_first == stated["begin_suppress_tokens"]
    assert {f"<|{code}|>": token for code, token in vocabulary.languages.items()} == stated["lang_to_id"]
    assert model.context_length == 448


def assert_walks_alike(model, samples, steps):
    """Returns the transcript, in which every choice, blanks too, and every time is as in transformers' `steps`."""
    chosen, blank = [], model.blank_id
    model.transcribe(samples, 16000, sampler=lambda _, logits: chosen.append(int(logits.argmax())) or chosen[-1])
    assert chosen == [token for token, _ in steps[: len(chosen)]]
    assert steps[len(chosen) :] in ([], [[blank, 1]])  # CTC's padding
    frames = itertools.accumulate((duration for _, duration in steps), initial=0)
    want = [(token, round(frame * 0.08, 2)) for (token, _), frame in zip(steps, frames, strict=False)]
    want = [next(run) for _, run in itertools.groupby(want, lambda step: step[0])] if model.loop == "ctc" else want
    result = model.transcribe(samples, 16000)
    times = [time for segment in result.segments for time in segment.token_times]
    assert list(zip(result.tokens, times, strict=True)) == [step for step in want if step[0] != blank]
    return result


@pytest.mark.parametrize("loop", ["ctc", "rnnt", "tdt"])
def test_parakeet_walks_as_transformers_does(clips, loop):
    folder, results = made("tiny_parakeets", clips)
    model = genloop.load(folder / loop, device="cpu")
    assert model.loop == loop
    for name, steps in results[loop].items():
        assert_walks_alike(model, clips[name][1], steps)
    steps, blank = [step for each in results[loop].values() for step in each], model.blank_id
    assert len({token for token, _ in steps} - {blank}) > 3
    assert any(token == blank for token, _ in steps)
    assert any(one[0] == other[0] != blank for one, other in itertools.pairwise(steps))
    spoken = {duration for token, duration in steps if token != blank}
    assert {"ctc": {1}, "rnnt": {0, 1}, "tdt": {0, 1, 2}}[loop] <= spoken  # 1 in an RNNT is the cap


@pytest.mark.skipif(not os.environ.get("GENLOOP_LARGE_TESTS"), reason="takes 7 GB of disk; set GENLOOP_LARGE_TESTS=1")
def test_real_parakeet(clips):
    folder, results = made("real_parakeet", clips, "nvidia/parakeet-ctc-0.6b")
    model = genloop.load(folder / "ctc", device="cpu")
    for name, (_, samples, words) in clips.items():
        assert word_errors(assert_walks_alike(model, samples, results["ctc"][name]).text, words) == 0
    _, recordings, words = zip(*list(clips.values()) * 2, strict=True)
    truth = " ".join(words)
    for seconds, misheard in ((40, 0), (15, 0), (8, 1)):  # with so little context, it takes a "were" for an "are"
        text = model.transcribe(np.concatenate(recordings), 16000, chunk_seconds=seconds).text
        assert len(text.split()) == len(truth.split()), text
        assert word_errors(text, truth) <= misheard, (seconds, text)
