import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import genloop
from genloop import InputError, ModelError, NumericsError
from genloop.speech.parakeet.encoder import FrameEncoder
from tests.support.helpers import python
from tests.support.hub import LocalHub
from tests.support.parakeet import BLANK, PIECES, melody, plain_steps, random_weights, tuned_weights, write_parakeet
from tests.support.samplers import Counting

LOOPS = ["ctc", "rnnt", "tdt"]
KINDS = [kind for kind in itertools.product(["onnx-asr", "sherpa-onnx", "genai"], LOOPS) if kind != ("genai", "ctc")]
TUNE = (np.cumsum(np.random.default_rng(1).integers(1, 3, 90)) % BLANK).tolist()
AUDIO = melody(TUNE[:16])


def load(folder, layout, weights, **options):
    return genloop.load(write_parakeet(folder, layout, weights, **options), device="cpu", threads=1)


@pytest.fixture(scope="module", params=LOOPS)
def tuned(request, tmp_path_factory):
    return load(tmp_path_factory.mktemp("tuned"), "sherpa-onnx", tuned_weights(request.param))


def emitted(steps, loop):
    runs = [next(run) for _, run in itertools.groupby(steps, lambda step: step[0])] if loop == "ctc" else steps
    return [(token, round(frame * 0.08, 3)) for token, frame, _ in runs if token != BLANK]


def timed(transcript):
    return [pair for segment in transcript.segments for pair in zip(segment.tokens, segment.token_times, strict=True)]


@pytest.mark.parametrize(("layout", "loop"), KINDS)
def test_each_layout_and_loop_equals_plain_numpy(layout, loop, tmp_path):
    weights = random_weights(loop)
    model, steps = load(tmp_path, layout, weights), plain_steps(weights, AUDIO)
    assert (model.loop, model.blank_id, model.vocab_size) == (loop, BLANK, len(PIECES))
    assert timed(model.transcribe(AUDIO, 16000)) == emitted(steps, loop)
    assert any(token == BLANK for token, _, _ in steps)
    assert any(one[0] == other[0] != BLANK for one, other in itertools.pairwise(steps))
    assert loop != "tdt" or {0, 2} <= {duration for token, _, duration in steps if token != BLANK}


@pytest.mark.parametrize(("loop", "durations"), [("tdt", [0, 1, 3, 5]), ("rnnt", [])])
def test_a_config_sets_the_durations_and_the_cap(loop, durations, tmp_path):
    weights = random_weights(loop)
    model = load(tmp_path, "genai", weights, tdt_durations=durations, max_symbols_per_step=2)
    want = emitted(plain_steps(weights, AUDIO, durations, 2), loop)
    assert timed(model.transcribe(AUDIO, 16000)) == want != emitted(plain_steps(weights, AUDIO), loop)


@pytest.mark.parametrize("loop", LOOPS)
def test_a_sampler_and_processors_see_every_step(loop, tmp_path):
    weights, seen = random_weights(loop), []
    model = load(tmp_path, "onnx-asr", weights)

    def sampler(tokens, logits):
        assert (tokens.dtype, tokens.flags.writeable, logits.dtype, logits.shape) == ("int64", False, "float32", (7,))
        seen.append(tokens.tolist())
        return logits.argmax()

    result = model.transcribe(AUDIO, 16000, sampler=sampler, processors=[genloop.LogitBias({1: -np.inf, 2: 1})])
    steps = plain_steps(weights, AUDIO, choose=lambda logits: np.argmax(logits + np.array([0, -np.inf, 1, 0, 0, 0, 0])))
    assert timed(result) == emitted(steps, loop) != emitted(plain_steps(weights, AUDIO), loop)
    assert seen == [[token for token, _ in emitted(steps[:count], loop)] for count in range(len(steps))]
    hot = [model.transcribe(AUDIO, 16000, sampler=genloop.Sampler(3, seed=seed)).tokens for seed in (1, 1, 2)]
    assert hot[0] == hot[1] != hot[2]
    with pytest.raises(InputError, match="from 0 to 6"):
        model.transcribe(AUDIO, 16000, sampler=lambda tokens, logits: 7)
    counting = Counting()
    assert (
        1 not in model.transcribe(AUDIO, 16000, sampler=counting, processors=[genloop.LogitBias({1: -np.inf})]).tokens
    )
    assert [len(state) for state in counting.seen] == list(range(len(counting.seen))) != []


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize("loop", ["ctc", "tdt"])
def test_an_encoder_of_any_float_type_hears_the_tune(precision, loop, tmp_path):
    model = load(tmp_path, "sherpa-onnx", tuned_weights(loop), precision=precision)
    assert model.precision == precision
    assert list(model.transcribe(AUDIO, 16000).tokens) == TUNE[:16]


@pytest.mark.parametrize("seconds", [5, 7.3, 11, 40])
def test_chunks_lose_and_double_nothing(tuned, seconds):
    reports = []
    result = tuned.transcribe(melody(TUNE), 16000, chunk_seconds=seconds, progress=lambda *now: reports.append(now))
    assert list(result.tokens) == TUNE
    np.testing.assert_allclose([time for _, time in timed(result)], np.arange(len(TUNE)) * 0.43, atol=0.1)
    assert reports == sorted(reports)
    assert reports[-1] == (result.duration, result.duration) == (38.7, 38.7)


def test_chunks_that_disagree_about_times_are_joined_at_a_token(tuned, monkeypatch):
    def drifting(self, samples, encode=FrameEncoder.encode):
        """As the real model does: late by some frames at a chunk's start, and early at its end."""
        frames = encode(self, samples)
        places = np.arange(len(frames))
        return frames[np.clip(places - np.round(3 - 6 * places / len(frames)).astype(int), 0, len(frames) - 1)]

    monkeypatch.setattr(FrameEncoder, "encode", drifting)
    for seconds in (6, 7, 8, 13):
        result = tuned.transcribe(np.pad(melody(TUNE), 8000), 16000, chunk_seconds=seconds)
        assert list(result.tokens) == TUNE
        assert timed(result) == sorted(timed(result), key=lambda pair: pair[1])


def test_text_and_segments(tuned):
    result = tuned.transcribe(melody([0, 3, 1, 4, 5, 2, 3]), 16000)
    assert result.text == tuned.decode(result.tokens) == "dofa reso. é mifa"
    assert [segment.text for segment in result.segments] == ["dofa reso.", "é mifa"]
    assert result.segments[0].end <= result.segments[1].start == pytest.approx(4 * 0.43, abs=0.1)
    assert all(-2 < score < 0 for segment in result.segments for score in segment.logprobs)


def test_silence_yields_nothing_and_keeps_the_clock(tuned):
    assert tuned.transcribe(np.zeros(50_000), 16000).segments == tuned.transcribe(AUDIO[:200], 16000).segments == ()
    late = tuned.transcribe(np.concatenate([np.zeros(16000 * 16), AUDIO]), 16000, chunk_seconds=10)
    assert timed(late)[-16:] == [(token, pytest.approx(16 + at * 0.43, abs=0.1)) for at, token in enumerate(TUNE[:16])]
    assert late.skipped == ((0, 10),)


def test_threads_may_share_a_model(tuned):
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda at: list(tuned.transcribe(melody(TUNE[at : at + 20]), 16000).tokens), range(8))
    assert list(results) == [TUNE[at : at + 20] for at in range(8)]


def test_what_a_recognizer_cannot_do_is_explained(tuned):
    assert isinstance(tuned, genloop.Model)
    calls = [tuned.sequence, lambda: tuned.generate(["a"]), lambda: tuned.encode("a"), lambda: tuned.prepare("a")]
    for call in [
        *calls,
        lambda: genloop.Chat(tuned).send("a"),
        lambda: genloop.Engine(tuned),
        lambda: genloop.DraftModel(tuned),
        lambda: tuned.tokenizer,
        lambda: tuned.restore("saved"),
        lambda: tuned.logits([]),
    ]:
        with pytest.raises(ModelError, match="transcribe"):
            call()
    wrong = [{"task": "translate"}, {"language": "de"}, {"prompt": "a"}, {"chunk_seconds": 0}, {"sampler": 1}]
    for options in (*wrong, {"stop": 1}, {"stop": bool}):
        with pytest.raises(InputError, match=next(iter(options))):
            tuned.transcribe(AUDIO, 16000, **options)


@pytest.mark.parametrize(
    ("layout", "settings", "message"),
    [
        ("onnx-asr", {"subsampling_factor": 4}, "subsampling_factor is 4"),
        ("onnx-asr", {"model_type": "nemo-conformer-aed"}, "nemo-conformer-aed"),
        ("sherpa-onnx", {"model_type": "zipformer2"}, "zipformer2"),
        ("sherpa-onnx", {"normalize_type": "all_features"}, "all_features"),
        ("genai", {"tdt_durations": [0, 1]}, "durations"),
        ("genai", {"blank_id": "6"}, "blank_id"),
        ("genai", {"type": "nemotron_speech"}, "only Parakeet"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(layout, settings, message, tmp_path):
    with pytest.raises(ModelError, match=message):
        load(tmp_path, layout, tuned_weights("tdt"), **settings).transcribe(AUDIO, 16000)


@pytest.mark.parametrize("loop", LOOPS)
def test_a_vocabulary_may_be_saved_in_any_way_but_must_be_whole(loop, tmp_path):
    path = write_parakeet(tmp_path, "onnx-asr", tuned_weights(loop)) / "vocab.txt"
    text = path.read_text("utf-8")
    path.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert genloop.load(tmp_path).pieces == tuple(PIECES)
    path.write_text("".join(text.splitlines(keepends=True)[:4]), "utf-8")
    with pytest.raises(ModelError, match="vocab.txt"):
        genloop.load(tmp_path)


@pytest.mark.parametrize("loop", LOOPS)
def test_nan_is_never_taken_for_a_token(loop, tmp_path):
    (weights := tuned_weights(loop)).bias[-1] = np.nan
    with pytest.raises(NumericsError):
        load(tmp_path, "sherpa-onnx", weights).transcribe(AUDIO, 16000)


def test_the_hub_gives_only_the_precision_that_is_wanted(tmp_path):
    with LocalHub(tmp_path) as hub:
        folder = write_parakeet(hub.repositories / "a/b", "sherpa-onnx", tuned_weights("tdt"))
        write_parakeet(folder, "sherpa-onnx", tuned_weights("tdt"), "fp16", ".fp16")
        code = "import genloop; print(genloop.load('a/b', precision='fp16').precision)"
        assert python("-c", code, env=hub.env) == "fp16\n"
    assert sorted(hub.downloads) == ["decoder.fp16.onnx", "encoder.fp16.onnx", "joiner.fp16.onnx", "tokens.txt"]
    assert [genloop.load(source).precision for source in (folder, folder / "encoder.fp16.onnx")] == ["fp32", "fp16"]
    with pytest.raises(ModelError, match="no int8 encoder"):
        genloop.load(folder, precision="int8")
