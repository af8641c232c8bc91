"""Each example runs as a script, and shows what it says it does."""

import ast
import re
import runpy
import sys

import numpy as np
import pytest

import genloop
from tests.support.helpers import ROOT


@pytest.fixture
def example(capsys, monkeypatch):
    """Returns what the script printed, and its variables."""

    def run(name, *args):
        monkeypatch.setattr(sys, "argv", [name, *map(str, args)])
        variables = runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return capsys.readouterr().out, variables

    return run


@pytest.mark.real
def test_veto_early_end(example):
    out, variables = example("veto_early_end.py")
    model, seq, start = (variables[name] for name in ("model", "seq", "start"))
    natural = model.sequence(seq.tokens[:start]).generate()
    assert out.startswith(f"Vetoed an end after {len(natural.tokens) - 1} tokens.\n")
    assert "Paris" in natural.text
    assert natural.text in out
    assert len(seq) - start >= 30
    assert set(model.eos_ids).isdisjoint(seq.tokens[start:])


def test_own_sampler(example, folder, model, plain):
    out, variables = example("own_sampler.py", folder)
    tokens, start = variables["seq"].tokens, model.prepare("Describe the sea in one sentence.")["input_ids"].size
    assert out == model.decode(tokens[start:]) + "\n"
    rows = plain.logits(tokens)[start - 1 : -1]
    gaps = rows.max(1) - rows[np.arange(len(rows)), tokens[start:]]
    assert (gaps <= rows.std(1)).all()
    assert gaps.any()


def test_regenerate(example, folder, model):
    out, variables = example("regenerate.py", folder)
    greedy, kept, *endings = (ast.literal_eval(line[8:]) for line in out.splitlines())
    want = model.sequence(model.prepare("Suggest a name for a bakery, and say why.")).generate(max_tokens=24)
    held = want.tokens[: np.argmin(want.logprobs)]
    assert (greedy, kept, len(set(endings))) == (want.text, model.decode(held), 3)
    assert variables["seq"].tokens[variables["start"] :][: len(held)] == held


def test_chat(example, folder, model):
    out, variables = example("chat.py", folder)
    chat = genloop.Chat(model, system="Answer in one sentence.")
    for question in ("What is the capital of France?", "And of Italy?"):
        assert f"> {question}\n{chat.send(question, max_tokens=40).text}\n" in out
    assert variables["chat"].messages == chat.messages
    first, *later = map(int, re.findall(r"computed (\d+) prompt", out))
    assert max(later) < first / 2
