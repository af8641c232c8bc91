"""What shows the inside of a generation: alternatives, tokens' bytes, reprs and the notebook's view."""

import dataclasses
import html.parser
import inspect
import json
import pickle
import shutil

import numpy as np
import pytest

import genloop
from genloop.text.tokenizer import Tokenizer
from tests.support.helpers import copy_of, edit_json, forcing, some_tokens
from tests.support.plain import log_softmax


@pytest.mark.parametrize("count", [1, 5, 1000])
@pytest.mark.parametrize("way", ["alone", "drafted", "constrained", "batch"])
def test_top_logprobs_are_the_models_own(model, plain, way, count):
    prompt = some_tokens(8)
    options = {"max_tokens": 6, "top_logprobs": count, "sampler": genloop.Sampler(2, top_k=3, seed=0)}
    options |= {
        "drafted": {"drafter": genloop.DraftModel(model), "draft_tokens": 2},
        "constrained": {"constraint": genloop.Regex("123[a-z]+")},
    }.get(way, {})
    if way == "batch":
        result = model.generate([[5], prompt], **options)[1]
    else:
        stream = model.sequence(prompt).stream(**options)
        assert [step.top_logprobs for step in stream] == stream.result.top_logprobs
        result = stream.result
    rows = log_softmax(plain.logits([*prompt, *result.tokens]))[7:-1]
    for row, top, token, logprob in zip(rows, result.top_logprobs, result.tokens, result.logprobs, strict=True):
        assert list(top.values()) == sorted(top.values(), reverse=True)
        assert list(top.values()) == pytest.approx(row[list(top)], abs=1e-3)
        assert list(top.values()) == pytest.approx(np.sort(row)[::-1][:count], abs=1e-3)
        assert top.get(token, logprob) == logprob


def test_results_stay_plain_data(model):
    plain_result, result = (model.sequence([5]).generate(3, top_logprobs=count) for count in (0, 2))
    assert plain_result.top_logprobs == []
    assert len({result, plain_result, *model.sequence([5]).stream(1, top_logprobs=2)}) == 3
    assert json.loads(json.dumps(dataclasses.asdict(result)))["text"] == result.text
    assert pickle.loads(pickle.dumps(result))._repr_html_() == result._repr_html_()
    assert f"[{result.tokens[0]}]" in dataclasses.replace(result)._repr_html_()
    for count in (-1, 1.5, True):
        with pytest.raises(genloop.InputError, match="top_logprobs"):
            model.sequence([5]).stream(top_logprobs=count)


class Page(html.parser.HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text)


def test_a_notebook_shows_each_token_and_runs_none(model):
    text = "<script>alert('\"&amp;')</script> {x} 日本\x1b\u202e\n<|im_start|>"
    result = model.sequence([5]).generate(top_logprobs=300, **forcing(model.encode(text)))
    page = Page(result._repr_html_())
    assert {tag for tag, _ in page.tags} == {"div", "span"}
    assert "".join(page.texts[:-1]) == "<script>alert('\"&amp;')</script> {x} 日本\\x1b\\u202e\\n\n<|im_start|>"
    spans = [attributes for tag, attributes in page.tags if tag == "span"]
    for span, token, logprob in zip(spans, result.tokens, result.logprobs, strict=True):
        assert span.keys() == {"title", "style"}
        chosen, _, *alternatives = span["title"].split("\n")
        assert chosen.startswith(f"{np.exp(logprob):.1%}")
        assert chosen.endswith(f"({token})")
        assert chosen in alternatives
        assert len(alternatives) == 300
        assert f"hsla({120 * np.exp(logprob):.0f}," in span["style"]


def test_every_public_object_has_a_short_repr(model):
    long = "a long text, " * 40
    seq = model.sequence(long)
    stream = seq.stream(100, min_tokens=100, top_logprobs=20)
    step = next(stream)
    result = stream.finish()
    segment = genloop.Segment(0, 1.5, long, tuple(range(500)))
    engine = genloop.Engine(model)
    request = engine.submit([5], max_tokens=1)
    processors = [
        genloop.Temperature(0.5),
        genloop.TopK(4),
        genloop.TopP(0.9),
        genloop.MinP(0.1),
        genloop.Dry(breakers=range(99)),
        genloop.RepetitionPenalty(1.1),
        genloop.PresencePenalty(1, 3),
        genloop.FrequencyPenalty(1),
        genloop.LogitBias(dict.fromkeys(range(99), -1)),
        genloop.BanSequences([[1, 2]] * 99),
        genloop.NoRepeatNgram(3),
    ]
    objects = [
        *processors,
        *(model, seq, stream, step, result, result.stats, model.stages["decoder"], model.prepare(long)),
        *(genloop.Sampler(processors=processors), genloop.Mirostat(seed=1), genloop.PromptLookup()),
        *(genloop.DraftModel(model), genloop.Regex(long), genloop.Choice([long] * 9), genloop.Grammar('start: "a"')),
        genloop.JsonSchema({"properties": {f"{long}{index}": {"type": "string"} for index in range(9)}}),
        genloop.SuffixDrafter([long] * 9),
        draft := genloop.Draft([50000] * 64, range(-1, 63), np.ones((64, 9)), [0.5] * 64),
        genloop.Verdict(draft, list(range(64)), 5, np.ones((65, 9)), {}),
        *(segment, genloop.Transcript(long, (segment,) * 99), request, engine.step()[0]),
        *(engine, genloop.Chat(model, long), model.stats, *model.score([("a", long)])),
    ]
    for each in objects:
        assert len(repr(each)) < 170, repr(each)
        assert " at 0x" not in repr(each)
    classes = {name for name in genloop.__all__ if inspect.isclass(getattr(genloop, name)) and "Error" not in name}
    assert classes - {type(each).__name__ for each in objects} == {"StatefulSampler"}
    assert repr(genloop.Sampler(0.7, seed=0, processors=processors[1:3])) == (
        "Sampler(temperature=0.7, seed=0, processors=(TopK(4), TopP(0.9)))"
    )
    assert repr(result).startswith("<Generation of 100 tokens, length: ")


def test_tokens_bytes_join_to_the_text(model, spaced_model):
    text = "the Hello é日本🐉\ufffd\x00\x7f\xad\n<|im_start|>"
    for each, space in ((model, ""), (spaced_model, " ")):
        assert b"".join(map(each.token_bytes, each.encode(text))) == (space + text).encode()
        assert {bytes([byte]) for byte in range(256)} <= set(map(each.token_bytes, range(each.vocab_size)))
        assert each.token_bytes(np.int64(299)) == b""  # it only pads the vocabulary
        assert each.bos_id == 1
    for token in (-1, 300, "a", [1], 1.0):
        with pytest.raises(genloop.InputError):
            model.token_bytes(token)


@pytest.mark.real
def test_real_vocabularies_bytes_equal_llguidances(smol_folder, shared_data):
    from llguidance import LLTokenizer

    for folder in (smol_folder, shared_data / "tokenizers" / "phi-3-mini"):
        ours = Tokenizer(folder)
        theirs = LLTokenizer(ours.backend.to_str(), eos_token=2)
        ordinary = [token for token in range(ours.backend.get_vocab_size()) if token not in ours.added]
        differing = {
            ours.token_bytes(each) for each in ordinary if ours.token_bytes(each) != theirs.decode_bytes([each])
        }
        assert differing <= {b"\xff"}  # llguidance keeps that byte for marking control tokens


def test_a_model_may_have_no_bos(folder, tmp_path):
    copy = copy_of(folder, tmp_path)
    edit_json(copy / "tokenizer_config.json", lambda config: config.pop("bos_token"))
    assert genloop.load(copy, device="cpu").bos_id is None


@pytest.mark.parametrize(
    ("generation", "search", "wanted"),
    [
        ({}, {}, "temperature=0.0, seed=3"),
        ({"do_sample": True}, {"top_k": 9}, "temperature=1.0, seed=3"),
        (
            {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0.1},
            {},
            "temperature=0.6, top_k=20, top_p=0.95, min_p=0.1, seed=3",
        ),
        (
            {"do_sample": False, "temperature": 0.6, "repetition_penalty": 1.1, "no_repeat_ngram_size": 3},
            {},
            "temperature=0.0, seed=3, processors=(RepetitionPenalty(1.1), NoRepeatNgram(3))",
        ),
        (
            {"eos_token_id": 2, "top_k": None},
            {"do_sample": True, "temperature": 0.7, "top_k": 0, "repetition_penalty": 1.0, "no_repeat_ngram_size": 0},
            "temperature=0.7, seed=3",
        ),
        ({"do_sample": True, "top_p": 7}, {}, None),
        ({}, {"do_sample": "no"}, None),
    ],
)
def test_the_recommended_sampler(folder, tmp_path, generation, search, wanted):
    copy = copy_of(folder, tmp_path)
    (copy / "generation_config.json").write_text(json.dumps(generation))
    edit_json(copy / "genai_config.json", lambda config: config["search"].update(search))
    model = genloop.load(copy, device="cpu")
    (copy / "generation_config.json").write_text('{"do_sample": true, "top_k": 1}')  # too late to count
    if wanted is None:
        with pytest.raises(genloop.ModelError, match=r"gen\w+_config.json has a wrong setting"):
            model.recommended_sampler()
    else:
        assert repr(model.recommended_sampler(seed=3)) == f"Sampler({wanted})"


def test_a_checkpoints_recommendation_survives_its_conversion(checkpoint, tmp_path):
    copy = shutil.copytree(checkpoint, tmp_path / "checkpoint")
    (copy / "generation_config.json").write_text('{"do_sample": true, "temperature": 0.6}')
    assert genloop.load(copy, device="cpu").recommended_sampler().temperature == 0.6
