"""Encoding: nothing is dropped, and appended text is a continuation."""

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

import genloop
from genloop.text.tokenizer_file import TokenizerConfig, parse, read_source
from tests.support.helpers import copy_of, edit_json
from tests.support.tiny import BOS, EOS, byte_level_tokenizer, sentencepiece_tokenizer, write_checkpoint


@given(st.text(max_size=30) | st.text(" \0\t\r\na1", max_size=30))
def test_nothing_is_dropped(model, text):
    assert model.decode(model.encode(text)) == text
    assert model.sequence(text).text == text


def test_control_tokens(model):
    assert model.encode("<|im_end|>") == [EOS]
    assert model.sequence("a<|im_end|>").tokens[-1] == EOS
    assert model.decode(model.encode("<|im_end|>", special=False)) == "<|im_end|>"
    assert (model.decode([EOS]), model.decode([EOS], special=True)) == ("", "<|im_end|>")


@given(st.lists(st.sampled_from(["Hel", "lo", " lo", " ", "the", "é", "\n", ""]), max_size=6))
def test_appended_text_is_a_continuation(spaced_model, parts):
    seq = spaced_model.sequence("Hel")
    for part in parts:
        seq.append(part)
    assert seq.text == "Hel" + "".join(parts)
    assert seq.tokens.count(BOS) == 1


def test_scored_text_is_a_continuation(spaced_model):
    seq = spaced_model.sequence("Hel")
    assert seq.score("lo").tolist() == seq.score([spaced_model.tokenizer.token_to_id("lo")]).tolist()


def test_bos_starts_a_sequence_once(spaced_model):
    ids = spaced_model.encode("Hello")
    assert BOS not in ids
    assert spaced_model.sequence("Hello").tokens == (BOS, *ids)
    assert spaced_model.sequence("<|im_start|>Hello").tokens.count(BOS) == 1
    assert spaced_model.sequence(ids).tokens == tuple(ids)


@pytest.mark.parametrize(("make", "wanted"), [(sentencepiece_tokenizer, False), (byte_level_tokenizer, True)])
def test_the_config_decides_about_bos(tmp_path, make, wanted):
    source = write_checkpoint(tmp_path, tokenizer=make())
    edit_json(source / "tokenizer_config.json", lambda config: config.update(add_bos_token=wanted))
    assert genloop.load(source, precision="fp32").sequence("Hello").tokens.count(BOS) == wanted


def test_truncation_and_padding_left_over_from_training_are_ignored(folder, model, tmp_path):
    copy, tokenizer = copy_of(folder, tmp_path), byte_level_tokenizer()
    tokenizer.enable_truncation(3)
    tokenizer.enable_padding(length=50)
    tokenizer.save(str(copy / "tokenizer.json"))
    assert genloop.load(copy).encode("a longer text") == model.encode("a longer text")


def test_a_character_that_the_vocabulary_lacks_is_an_error(folder, tmp_path):
    copy = copy_of(folder, tmp_path)
    edit_json(copy / "tokenizer.json", lambda spec: spec["model"]["vocab"].pop("z"))
    with pytest.raises(genloop.InputError, match=r"U\+007A at index 2"):
        genloop.load(copy).encode("abz")


@pytest.mark.parametrize("left", ["a", "a a", "#version"])
def test_the_cached_form_has_the_same_merges(tmp_path, left):
    original = tokenizers.Tokenizer(tokenizers.models.BPE({left: 0, "b": 1, left + "b": 2}, [(left, "b")]))
    original.save(str(tmp_path / "tokenizer.json"))
    assert parse(read_source(tmp_path, TokenizerConfig(tmp_path))).to_str() == original.to_str()
