"""Each example runs as a script, and shows what it says it does."""

import ast
import os
import re
import runpy
import subprocess
import sys

import numpy as np
import pytest

import genloop
from scripts.environments import reference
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


def test_speculate(example, folder, checkpoint, model):
    out, variables = example("speculate.py", folder, checkpoint)  # the same model in int8 does the guessing
    tokens, start = variables["seq"].tokens, variables["start"]
    assert tokens[start:] == model.sequence(tokens[:start]).generate(max_tokens=len(tokens) - start).tokens
    assert out.endswith(f"{len(tokens) - start} tokens in {variables['passes']} passes\n")
    assert variables["passes"] < (len(tokens) - start) / 2


def test_own_beams(example, folder, model):
    out, variables = example("own_beams.py", folder)
    prompt, endless = model.sequence("The best thing about the sea is"), genloop.LogitBias({2: -np.inf})
    want = genloop.beam_search(prompt, 3, 8, length_penalty=0, processors=[endless])
    assert [beam.tokens[len(prompt) :] for beam in variables["beams"]] == [beam.tokens for beam in want]
    assert len(out.splitlines()) == 3


@pytest.mark.real
def test_ban_phrases(example):
    out, variables = example("ban_phrases.py")
    assert not any(phrase in out.lower() for phrase in variables["PHRASES"])
    assert variables["retreats"] >= 1
    assert len(variables["seq"]) - variables["start"] > 3


@pytest.mark.reference
@pytest.mark.real
def test_outside_processors():
    command = [reference(), ROOT / "examples" / "outside_processors.py"]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    capital, year = map(ast.literal_eval, done.stdout.splitlines())
    assert capital.startswith("The capital of France is")
    assert "Paris" not in capital
    assert re.fullmatch("19[0-9]{2}", year)
