import json

import numpy as np
import pytest

import genloop
from tests.support.helpers import python
from tests.support.recordings import recorded
from tests.support.speech import read_clips, word_errors

pytestmark = pytest.mark.real

WHISPER = "openai/whisper-tiny"


@pytest.fixture(scope="module")
def whisper():
    return genloop.load(WHISPER, device="cpu", threads=1)


@pytest.fixture(scope="module")
def clips(shared_data):
    return read_clips(shared_data)


def hiss(seconds, level):
    return np.random.default_rng(0).normal(0, level, int(16000 * seconds)).astype(np.float32)


def test_one_command(clips):
    path, _, words = clips["jfk"]
    result = json.loads(python("-m", "genloop", "transcribe", WHISPER, path, "--format", "json"))
    assert (word_errors(result["text"], words), result["language"], result["duration"]) == (0, "en", 11)


def test_the_other_clip(whisper, clips):
    path, _, words = clips["1272-141231-0002"]
    assert word_errors(whisper.transcribe(path).text, words) <= 6  # as many as transformers makes in float32


@pytest.mark.parametrize(("start", "level"), [(35, 0), (35, 1e-3), (25, 1e-3)])
def test_words_after_a_long_wait_appear(whisper, clips, start, level):
    _, samples, words = clips["jfk"]
    result = whisper.transcribe(np.concatenate([hiss(start, level), samples]), 16000)
    assert word_errors(result.text, words) == 0
    assert result.segments[0].start == pytest.approx(start, abs=1)


def test_no_word_is_lost_at_a_border(whisper, clips):
    (_, first, _), (_, second, words) = clips["1272-141231-0002"], clips["jfk"]
    text = whisper.transcribe(np.concatenate([second[:35000], first, hiss(9, 1e-3), second]), 16000).text
    assert word_errors(text.split("thinking about")[1], words) == 0


def test_a_phones_recording_and_opposite_phase_give_the_words(whisper, clips):
    _, samples, words = clips["jfk"]
    assert word_errors(whisper.transcribe(recorded(samples, "m4a", video=True)).text, words) == 0
    assert word_errors(whisper.transcribe(np.stack([samples, -samples]), 16000).text, words) == 0


@pytest.mark.slow
def test_no_sentence_is_lost_where_speech_recurs(whisper, clips):
    both = np.concatenate([clips["jfk"][1], clips["1272-141231-0002"][1]])
    result = whisper.transcribe(np.tile(both, 40), 16000)
    phrases = ("fellow", "what your country", "what you can", "chest", "arena", "thinking about")
    assert {phrase: result.text.lower().count(phrase) for phrase in phrases} == dict.fromkeys(phrases, 40)


def test_noise_yields_no_text(whisper):
    click = hiss(8, 1e-4)
    click[30000] = 0.5
    assert [whisper.transcribe(audio, 16000).segments for audio in (hiss(5, 0.05), click)] == [(), ()]
