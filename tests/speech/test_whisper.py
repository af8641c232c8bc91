"""On tiny random weights. Where the text matters, a sampler plays the model's part."""

import itertools
import json

import numpy as np
import pytest

import genloop
from genloop import ContextLengthError, InputError, ModelError
from genloop.speech.features import whisper_features
from genloop.speech.whisper import decoding
from tests.support.architectures import write_architecture
from tests.support.helpers import copy_of, edit_json
from tests.support.parakeet import melody
from tests.support.samplers import Counting

END = "<|endoftext|>"
OPENING = "<|startoftranscript|><|en|><|transcribe|>"


def hiss(seconds):
    """Sound in which nothing stands out as a voice."""
    return np.random.default_rng(0).normal(0, 0.1, int(16000 * seconds)).astype(np.float32)


CLIP = hiss(3)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Its window is 10 s."""
    return write_architecture(tmp_path_factory.mktemp("whisper"), "whisper", max_source_positions=500)


@pytest.fixture(scope="module")
def whisper(source):
    return genloop.load(source, device="cpu", threads=1, precision="fp32")


@pytest.fixture
def encodings(whisper, monkeypatch):
    """The seconds of audio in each run of the encoder."""
    stage, seen = whisper.stages["encoder"], []

    def run_held(feeds, run=stage.run_held):
        features = feeds["input_features"][0]
        seen.append(round(np.flatnonzero(features.max(axis=0) > features.min())[-1] / 100, 1))
        return run(feeds)

    monkeypatch.setattr(stage, "run_held", run_held)
    return seen


class Script:
    """Says these texts, one for each window, and keeps what came before each."""

    def __init__(self, model, *texts):
        self._model, self._texts, self._left, self.openings = model, list(texts), [], []

    def __call__(self, tokens, logits):
        if not self._left:
            self._left = self._model.encode(self._texts.pop(0) + END)
            self.openings.append(self._model.decode(tokens, special=True))
        return self._left.pop(0)


@pytest.fixture
def trusting(monkeypatch):
    """Random weights find any script unlikely."""
    monkeypatch.setattr(decoding, "LOGPROB_THRESHOLD", -1e9)


def cues(transcript):
    return [(segment.start, segment.end, segment.text) for segment in transcript.segments]


def test_greedy_equals_a_loop_of_ones_own(whisper, encodings):
    result = whisper.transcribe(CLIP, 16000, fallback=(), max_tokens=20)
    assert encodings == [3.0]
    sequence = whisper.sequence(source={"input_features": whisper_features(CLIP, 80, 1000)[None]})
    language = max(("en", "zh", "de", "es"), key=lambda code: sequence.logits()[whisper.encode(f"<|{code}|>")[0]])
    sequence.append(f"<|{language}|><|transcribe|><|notimestamps|>")
    banned = [
        1,
        2,
        7,
        *whisper.encode("<|startoftranscript|><|translate|><|transcribe|><|startoflm|><|startofprev|><|nospeech|>"),
    ]
    for step in range(20):
        logits = sequence.logits()
        logits[banned if step else banned + whisper.encode(" " + END)] = -np.inf
        sequence.append(int(logits.argmax()))
    assert result.language == language
    assert result.tokens == tuple(token for token in sequence.tokens[4:] if token < 256) != ()


def test_a_window_leaves_no_prefix_in_the_cache(source):
    whisper = genloop.load(source, device="cpu", threads=1, precision="fp32", prefix_reuse=True)
    for _ in range(2):
        assert whisper.transcribe(CLIP, 16000, prompt="the cat", sampler=Script(whisper, " hi")).text == "hi"
    assert whisper.stats.tokens_reused == 0


def test_a_source_may_be_audio(whisper):
    features = whisper_features(CLIP, 80, 1000)[None]
    np.testing.assert_array_equal(
        whisper.sequence(source=CLIP, sample_rate=16000).logits(),
        whisper.sequence(source={"input_features": features}).logits(),
    )
    with pytest.raises(InputError, match="10 seconds.*transcribe"):
        whisper.sequence(source=hiss(10.1), sample_rate=16000)


def test_language_task_and_prompt_open_the_sequence(whisper):
    script = Script(whisper, " hé")
    result = whisper.transcribe(CLIP, 16000, "DE-at", "translate", prompt=" a<|0.00|><|en|> ", sampler=script)
    assert (result.text, result.language, cues(result)) == ("hé", "de", [(0, 3, "hé")])
    opening = "<|startofprev|> a<|0.00|><|en|><|startoftranscript|><|de|><|translate|><|notimestamps|>"
    assert script.openings == [opening]
    lengths = []
    whisper.transcribe(CLIP, 16000, prompt="<|0.00|>", max_tokens=1, sampler=lambda t, _: lengths.append(len(t)) or 0)
    assert lengths == [1 + len(" <|0.00|>") + 4]


@pytest.mark.parametrize("stated", ["de", "<|de|>", "German", "forced"])
def test_the_language_in_the_generation_config_holds_unless_one_is_named(whisper, source, tmp_path, stated):
    forced = [[1, *whisper.encode("<|de|>")], [2, *whisper.encode("<|transcribe|>")]]
    setting = {"forced_decoder_ids": forced} if stated == "forced" else {"language": stated}
    folder = copy_of(source, tmp_path)
    edit_json(folder / "generation_config.json", lambda config: config.update(setting))
    model = genloop.load(folder, device="cpu", threads=1, precision="fp32")
    assert whisper.transcribe(CLIP, 16000, sampler=Script(whisper, "a")).language != "de"
    for named, want in ((None, "de"), ("es", "es")):
        script = Script(model, "a")
        assert model.transcribe(CLIP, 16000, named, sampler=script).language == want
        assert script.openings == [f"<|startoftranscript|><|{want}|><|transcribe|><|notimestamps|>"]


def test_a_stated_language_that_the_model_lacks_is_refused(source, tmp_path):
    folder = copy_of(source, tmp_path)
    edit_json(folder / "generation_config.json", lambda config: config.update(language="klingon"))
    with pytest.raises(ModelError, match="generation_config.json.*klingon"):
        genloop.load(folder, device="cpu", threads=1, precision="fp32").transcribe(CLIP, 16000)


def test_an_english_only_model(source, tmp_path):
    edit_json(
        (folder := copy_of(source, tmp_path)) / "generation_config.json", lambda c: c.update(is_multilingual=False)
    )
    model = genloop.load(folder, device="cpu", threads=1, precision="fp32")
    assert model.transcribe(CLIP, 16000, sampler=(script := Script(model, "a"))).language == "en"
    assert script.openings == ["<|startoftranscript|><|notimestamps|>"]
    for options in ({"language": "de"}, {"task": "translate"}):
        with pytest.raises(InputError, match="only transcribes English"):
            model.transcribe(CLIP, 16000, **options)


def test_a_stateful_sampler_starts_anew_in_each_window(whisper):
    counting = Counting()
    whisper.transcribe(hiss(25), 16000, "en", sampler=counting, min_tokens=3, max_tokens=3)
    windows = len(counting.seen) // 3
    assert windows > 1
    assert [len(state) for state in counting.seen] == [0, 1, 2] * windows


@pytest.mark.parametrize("seed", range(3))
def test_timestamps_come_in_rising_pairs_whatever_is_drawn(whisper, seed):
    zero, drawn, draw = whisper.encode("<|0.00|>")[0], [], genloop.Sampler(1, seed=seed)

    def sampler(tokens, logits):
        drawn.append([]) if tokens[-1] == whisper.encode("<|transcribe|>")[0] else None
        drawn[-1].append(draw(tokens, logits))
        return drawn[-1][-1]

    result = whisper.transcribe(hiss(25), 16000, timestamps=True, sampler=sampler, max_tokens=30)
    for tokens in drawn:
        times, shape = [t - zero for t in tokens if t >= zero], "".join("T" if t >= zero else "w" for t in tokens)
        assert times == sorted(times)
        assert times[0] <= 50
        assert shape.startswith("Tw")
        assert "TTT" not in shape
        assert "wTw" not in shape[:-1]
    times = [time for start, end, _ in cues(result) for time in (start, end)]
    assert times == sorted(times) != []
    assert times[-1] <= 25


def test_an_unfinished_segment_is_heard_again_with_the_text_before_it(whisper, encodings, trusting):
    audio = hiss(16)
    texts = "<|0.00|> a<|2.00|><|3.00|> b<|7.00|><|7.00|> cut", "<|0.50|> whole<|9.80|>"
    script, reports = Script(whisper, *texts), []
    result = whisper.transcribe(
        audio, 16000, "en", prompt="p", sampler=script, progress=lambda *now: reports.append(now)
    )
    assert cues(result) == [(0, 2, "a"), (3, 7, "b"), (7.5, 16, "whole")]
    assert (result.text, result.duration, reports) == ("a b whole", 16, [(0, 16), (7, 16), (16, 16)])
    assert script.openings[1] == f"<|startofprev|> p<|0.00|> a<|2.00|><|3.00|> b<|7.00|>{OPENING}"
    assert len(encodings) == 2
    whisper.transcribe(audio, 16000, "en", condition=False, sampler=(script := Script(whisper, *texts)))
    assert script.openings == [OPENING] * 2


def test_a_window_ends_at_a_pause(whisper):
    audio = np.concatenate([hiss(8), hiss(0.5) / 50, hiss(4)])
    result = whisper.transcribe(audio, 16000, sampler=Script(whisper, "<|0.00|>一<|8.00|>", "<|0.00|>二<|4.00|>"))
    assert result.text == "一二"
    assert 8 < result.segments[1].start < 8.5


@pytest.mark.parametrize("first", ["<|0.00|> a<|9.00|>", "<|0.00|> a"])
def test_speech_that_the_model_passes_over_is_heard_again(whisper, encodings, trusting, first):
    """First in one long segment, and then after the last one."""
    texts = first, "<|0.00|> first<|1.00|>", "<|0.00|> and all of the rest of it<|8.00|>"
    script = Script(whisper, *texts)
    result = whisper.transcribe(melody([0, 1, 2] * 7), 16000, "en", timestamps=True, sampler=script)
    assert cues(result) == [(0, 1, "first"), (1, 9, "and all of the rest of it")]
    assert encodings[1] < encodings[0] / 2
    assert script.openings == [OPENING] * 3


def test_an_end_that_is_dated_past_lost_words_is_not_resumed_from(whisper, trusting):
    first = "<|0.00|> so many words<|2.00|><|2.00|> b<|3.50|><|3.50|>"
    script = Script(whisper, first, "<|0.00|> b and all of the rest of it too<|8.00|>")
    result = whisper.transcribe(melody([0, 1, 2] * 7), 16000, "en", timestamps=True, sampler=script)
    assert [(start, text) for start, _, text in cues(result)] == [
        (0, "so many words"),
        (2, "b and all of the rest of it too"),
    ]


@pytest.mark.parametrize("timed", [False, True])
def test_speech_with_more_tokens_than_the_context_holds_is_heard_in_halves(whisper, encodings, trusting, timed):
    begin, end = ("<|0.00|>", "<|9.00|>") if timed else ("", "")
    texts = begin + "x" * 448, f"{begin} first{end}", f"{begin} second{end}"
    scripts = [Script(whisper, text) for text in texts]
    result = whisper.transcribe(
        hiss(9), 16000, "en", timestamps=timed, sampler=lambda *step: scripts[len(encodings) - 1](*step)
    )
    assert (result.text, result.segments[-1].end) == ("first second", 9)


def test_a_constraint_keeps_its_one_window(whisper, encodings, trusting):
    assert len(whisper.transcribe(hiss(9), 16000, constraint=genloop.Regex("a{500}")).segments) == len(encodings) == 1


def test_a_window_that_fails_is_tried_without_the_earlier_text(whisper, encodings, trusting):
    previous, task = whisper.encode("<|startofprev|><|transcribe|>")

    def misled(tokens, logits):
        """Loops if it is shown earlier text."""
        script = whisper.encode(f"<|0.00|>{'a' * 60 if tokens[0] == previous else ' b'}<|4.00|>{END}")
        logits[:] = -np.inf
        logits[script[tokens[::-1].tolist().index(task)]] = 0
        return logits

    assert whisper.transcribe(hiss(15), 16000, processors=[misled], fallback=()).text == "b b"
    assert len(encodings) == 2


def test_silence_is_not_even_encoded(whisper, encodings):
    nothing = genloop.Transcript("", (), None, 31.25, skipped=((0, 31.25),))
    assert whisper.transcribe(np.zeros(500_000, np.int16), 16000) == nothing
    assert encodings == []
    audio = np.concatenate([np.zeros(16000 * 35), CLIP])
    result = whisper.transcribe(audio, 16000, sampler=Script(whisper, "<|0.50|> a<|3.50|>"))
    assert cues(result) == [(pytest.approx(35, abs=0.03), pytest.approx(38, abs=0.03), "a")]
    assert result.skipped == ((0, pytest.approx(34.5, abs=0.03)),)
    assert json.loads(result.format("json"))["skipped"] == [list(result.skipped[0])]


def test_a_window_without_words_is_listed_as_skipped(whisper, trusting):
    result = whisper.transcribe(hiss(15), 16000, sampler=Script(whisper, "<|0.00|> a<|9.90|>", "<|0.00|> <|9.90|>"))
    assert result.text == "a"
    assert result.skipped == ((result.segments[0].end, 15),)


def test_fallback_is_seeded_and_shares_the_encoding(whisper, encodings, monkeypatch):
    monkeypatch.setattr(decoding, "is_unsure", lambda result: False)
    calls = itertools.count()

    def looping(tokens, logits):
        """Says "a" forever, by a margin that only a high temperature overcomes."""
        next(calls)
        logits[:] = -np.inf
        logits[:256], logits[whisper.encode("a")[0]] = 0, 7
        return logits

    def run(**options):
        return whisper.transcribe(CLIP, 16000, processors=[looping], max_tokens=60, **options).text

    assert run(fallback=()) == "a" * 60
    first = run()
    assert next(calls) >= 60 * 5
    assert len(set(first)) > 3
    assert first == run() != run(seed=1)
    assert len(encodings) == 4


def test_the_options_of_generate(whisper):
    def run(**options):
        return whisper.transcribe(CLIP, 16000, **{"fallback": (), "max_tokens": 12} | options)

    assert run(drafter=genloop.PromptLookup(), draft_tokens=3).tokens == run().tokens == run(beams=1).tokens
    assert run(constraint=genloop.Choice(["yes", "no"]), beams=2).parsed in ("yes", "no")
    assert run(constraint=genloop.Regex("[x-z]{5}")).text.strip("xyz") == ""
    assert run(sampler=Script(whisper, " one two"), stop="tw").text == "one"
    script = Script(whisper, "<|0.00|> a<|1.00|><|1.00|> b. c<|2.00|>")
    assert whisper.transcribe(hiss(30), 16000, sampler=script, stop=".").text == "a b"
    script = Script(whisper, "<|0.00|> a b<|9.90|>", "<|0.00|> c d<|9.90|>")
    assert whisper.transcribe(hiss(30), 16000, sampler=script, stop=iter(["x", "b c"])).text == "a"


def test_a_sequence_with_a_source_stops_at_an_id_or_a_callable(whisper):
    for stop in (whisper.encode("b")[0], lambda tokens: tokens[-1] == whisper.encode("b")[0]):
        sequence = whisper.sequence(OPENING, source=CLIP, sample_rate=16000)
        result = sequence.generate(sampler=Script(whisper, "abc"), stop=stop)
        assert (list(result.tokens), result.finish_reason) == (whisper.encode("ab"), "stop")


def test_a_draft_model_hears_the_same_source(whisper, source):
    drafter = genloop.DraftModel(genloop.load(source, device="cpu", threads=1, precision="fp32"))
    for audio in (CLIP, melody([1, 2])):
        sequence = whisper.sequence(source=audio, sample_rate=16000)
        result = sequence.fork().generate(12, drafter=drafter, draft_tokens=3)
        assert result.tokens == sequence.generate(12).tokens
        assert result.stats.accepted == result.stats.drafted > 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"language": "klingon"}, "de, en, es, zh"),
        ({"language": ["en"]}, "language must be"),
        ({"task": "sing"}, "transcribe, translate"),
        ({"promt": "a"}, "Did you mean 'prompt'"),
        ({"temperature": 1}, "genloop.Sampler"),
        ({"prompt": 3}, "prompt must be"),
        ({"beams": 0}, "at least 1"),
        ({"beams": 2, "sampler": genloop.Sampler()}, "does not go with"),
        ({"fallback": 0.5}, "list of temperatures"),
        ({"fallback": [-1]}, "temperature"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"stop": 5}, "only at strings"),
        ({"stop": ["a", lambda tokens: True], "beams": 2}, "only at strings"),
        ({"stop": "<|1.00|>"}, "only at strings"),
        ({"progress": True}, "progress must be"),
        ({"constraint": genloop.Regex("a"), "timestamps": True}, "does not go with timestamps"),
    ],
)
def test_bad_options_are_refused_before_any_work(whisper, encodings, options, message):
    with pytest.raises(InputError, match=message):
        whisper.transcribe(CLIP, 16000, **options)
    assert encodings == []


def test_a_long_prompt_and_a_text_model_are_refused(whisper, model):
    for prompt in ("a" * 223, "a" * 10**7):
        with pytest.raises(ContextLengthError, match="223 tokens"):
            whisper.transcribe(CLIP, 16000, prompt=prompt)
    with pytest.raises(ModelError, match="not a speech model"):
        model.transcribe(CLIP, 16000)
