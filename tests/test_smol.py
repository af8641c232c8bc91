"""Known values from a real model and its tokenizer."""

import os

import pytest

import genloop
from genloop.model import parts_of
from tests.support.helpers import FRANCE, PARIS, assert_close, forcing

pytestmark = pytest.mark.real


def assert_equals_fresh(smol, seq):
    assert_close(seq.logits(), smol.sequence(seq.tokens).logits())


def test_generate_append_and_rewind(smol):
    seq = smol.sequence("The capital of France is")
    seq.generate(max_tokens=6)
    assert list(seq.tokens) == FRANCE + PARIS
    seq.append([260, 3575])
    assert_equals_fresh(smol, seq)
    for length in range(10, 0, -1):
        seq.rewind(to=length)
        assert_equals_fresh(smol, seq)


def test_a_stop_string_across_three_tokens(smol):
    assert "".join(step.text for step in smol.sequence(FRANCE).stream(stop="is. Pa")) == " Par"
    assert smol.sequence(FRANCE).generate(max_tokens=6, stop="is. X").text == smol.decode(PARIS)


def test_end_tokens_from_generation_config(smol_folder, tmp_path):
    for path in smol_folder.iterdir():
        if path.name != "generation_config.json":
            os.link(path, tmp_path / path.name)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [2, 30]}')
    result = genloop.load(tmp_path).sequence(FRANCE).generate()
    assert (result.tokens, result.text) == ((7042, 30), " Paris")


@pytest.mark.parametrize(("tokens", "texts"), [([10813, 38887], ["", "🙂"]), ([10813, 504], ["", "\ufffdThe"])])
def test_split_characters(smol, tokens, texts):
    assert [step.text for step in smol.sequence(FRANCE).stream(**forcing(tokens))] == texts


def test_encoding(smol):
    assert smol.encode("a  1") == [81, 256, 33]
    assert smol.decode(smol.encode("a\0b\tc\r\nd")) == "a\0b\tc\r\nd"
    assert smol.prepare("<|im_end|>")["input_ids"][0].tolist().count(2) == 2  # the system's turn, and the user's


def test_a_reply_that_encodes_differently(smol):
    chat = genloop.Chat(smol)
    assert smol.encode(chat.send("Hi", **forcing([2860, 271])).text) == [7042]
    held, before = chat.sequence.tokens, parts_of(smol).context.computed_tokens
    chat.send("And?", max_tokens=1)
    assert chat.sequence.tokens[: len(held) + 2] == (*held, 2, 198)
    assert parts_of(smol).context.computed_tokens - before == len(chat.sequence) - len(held)
    assert_equals_fresh(smol, chat.sequence)
