"""Streamed text adds up to the decoded text, with no half characters and no lost spaces."""

import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

from genloop.model import parts_of
from genloop.text.detokenizer import Detokenizer
from tests.support.helpers import forcing
from tests.support.tiny import BOS

WORDS = ["Hello", "lo", " the", " ", "  ", "\n", "\t", "\0", "é", "日本", "🙂", "\ufffd", "a", "<|im_start|>"]
texts = st.lists(st.sampled_from(WORDS), max_size=12).map("".join)
cuts = st.integers(0, 100)
many = settings(max_examples=400)


def streamed(model, history, tokens):
    detokenizer = Detokenizer(parts_of(model).tokenizer, history)
    return [*map(detokenizer.push, tokens), detokenizer.flush()]


def check_continuation(model, before, after):
    seq = model.sequence(before)
    history, shown = seq.tokens, seq.text
    seq.append(after)
    text = "".join(streamed(model, history, seq.tokens[len(history) :]))
    if before.endswith("<|im_start|>") and "<|im_start|>" not in after:  # a space that the tokenizer adds is no text
        assert text == after
    elif not before.endswith("<|im_start|>"):
        assert shown + text == seq.text


def check_cut_anywhere(model, text, cut):
    """A history that ends inside a character: the stream gives that whole character."""
    ids = model.encode(text.replace("\ufffd", ""))
    cut %= len(ids) + 1
    assume(ids[:cut][-1:] != [BOS])
    before = "".join(streamed(model, [], ids[:cut])[:-1])
    assert before + "".join(streamed(model, ids[:cut], ids[cut:])[:-1]) == model.decode(ids)


@many
@given(texts, texts)
def test_byte_level_text(model, before, after):
    check_continuation(model, before, after)


@many
@given(texts, texts)
@example("Hello", " the")
@example("", "  the")
def test_sentencepiece_text(spaced_model, before, after):
    check_continuation(spaced_model, before, after)


@many
@given(texts, cuts)
def test_byte_level_history_cut_anywhere(model, text, cut):
    check_cut_anywhere(model, text, cut)


@many
@given(texts, cuts)
def test_sentencepiece_history_cut_anywhere(spaced_model, text, cut):
    check_cut_anywhere(spaced_model, text, cut)


@many
@given(st.lists(st.integers(0, 299), max_size=20))
def test_any_byte_level_ids(model, ids):
    assert "".join(streamed(model, [], ids)) == model.decode(ids)


@many
@given(st.lists(st.sampled_from([b"a", b"\n", "é".encode(), "🙂".encode(), b"\xf0\x9f", b"\xff", b"\x80"]), max_size=8))
@example([b"\n", b"\xff"])
@example(["é".encode(), b"\xf0\x9f"])
@example([b"\xff", b"a"])
def test_broken_byte_tokens_spoil_only_themselves(spaced_model, parts):
    data, word = b"".join(parts), spaced_model.encode("the")
    ids = [spaced_model.tokenizer.token_to_id(f"<0x{byte:02X}>") for byte in data]
    text = "".join(streamed(spaced_model, word, ids + word))
    assert text == data.decode(errors="replace") + " the"
    assert spaced_model.decode(word + ids + word) == "the" + text


def test_a_character_comes_with_its_last_byte(model):
    smile, letter = model.encode("🙂"), model.encode("a")
    for ids, want in [(smile, ["", "", "", "🙂"]), (smile[:2] + letter, ["", "", "\ufffda"]), (smile[:1], ["\ufffd"])]:
        assert [step.text for step in model.sequence("x").stream(**forcing(ids))] == want


def test_a_reply_keeps_its_first_space(spaced_model):
    seq = spaced_model.sequence("Hello")
    assert seq.generate(**forcing(spaced_model.encode("the lo"))).text == " the lo"


@pytest.mark.parametrize("byte", [0xFF, 0x80, 0xF0])
def test_a_long_run_of_invalid_bytes_is_decoded_a_few_at_a_time(spaced_model, monkeypatch, byte):
    lengths = []
    decode = parts_of(spaced_model).tokenizer.decode
    monkeypatch.setattr(
        parts_of(spaced_model).tokenizer,
        "decode",
        lambda ids, **options: lengths.append(len(ids)) or decode(ids, **options),
    )
    ids = [spaced_model.tokenizer.token_to_id(f"<0x{byte:02X}>")] * 500
    assert "".join(streamed(spaced_model, spaced_model.encode("the"), ids)) == "\ufffd" * 500
    assert max(lengths) < 10
