"""Each example runs as a script, and shows what it says it does."""

import ast
import json
import os
import re
import runpy
import subprocess
import sys

import numpy as np
import pytest

import genloop
from scripts.environments import reference
from tests.support.helpers import ROOT, SMOL, SMOLLM3
from tests.support.plain import PlainModel, log_softmax
from tests.support.tiny import EOS, write_checkpoint


@pytest.fixture
def example(capsys, monkeypatch):
    """Returns what the script printed, and its variables."""

    def run(name, *args):
        monkeypatch.setattr(sys, "argv", [name, *map(str, args)])
        variables = runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return capsys.readouterr().out, variables

    return run


def test_top_n_sigma(example, folder, model, plain):
    out, variables = example("top_n_sigma.py", folder)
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


@pytest.mark.real
def test_async_stream(example):
    out, variables = example("async_stream.py")
    _, story, _, capital = (message["content"] for message in variables["chat"].messages)
    shown, rest = out.split(" [interrupted]\n")
    assert shown
    assert story.startswith(shown)
    assert len(story) < 100
    assert rest == capital + "\n"
    assert "Paris" in capital


@pytest.mark.real
def test_characters(example, tmp_path):
    out, first = example("characters.py", SMOL, tmp_path)
    moves = [ast.literal_eval(move) for move in re.findall(r"^  \w+: (.*)", out, re.MULTILINE)]
    assert [list(move) for move in moves] == [["action", "say"]] * 6
    model, cast = first["model"], first["cast"]
    assert json.loads(cast["Wren"].messages[-1]["content"]) == moves[-1]
    if model.kernels == "native":  # elsewhere, prefixes are not shared by default
        assert model.stats.tokens_reused >= 2 * 48

    _, second = example("characters.py", SMOL, tmp_path)
    for name, chat in second["cast"].items():
        assert (chat.messages[:5], len(chat.messages)) == (cast[name].messages, 9)
        assert chat.sequence.tokens[: len(cast[name].sequence)] == cast[name].sequence.tokens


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
def test_anti_slop(example):
    out, variables = example("anti_slop.py")
    model, seq, start, slop = (variables[name] for name in ("model", "seq", "start", "SLOP"))
    assert slop.search(model.sequence(seq.tokens[:start]).generate(60).text)
    assert not slop.search(out)
    assert out == model.decode(seq.tokens[start:]) + "\n"
    assert len(seq) - start > 20


def test_look_ahead(example, folder, plain):
    out, variables = example("look_ahead.py", folder)
    greedy, looking = (line[12:] for line in out.splitlines())
    assert greedy != looking

    def score(tokens):
        """The mean log-probability of the last token and of up to three greedy ones after it."""
        logprobs = [log_softmax(plain.logits(tokens))[-2, tokens[-1]]]
        while len(logprobs) == 1 or (len(logprobs) < 4 and tokens[-1] != EOS):
            row = log_softmax(plain.logits(tokens))[-1]
            tokens = [*tokens, int(row.argmax())]
            logprobs.append(row.max())
        return np.mean(logprobs)

    tokens = variables["seq"].tokens
    for end in range(len(variables["model"].encode("The best thing about the sea is")), len(tokens)):
        candidates = np.argsort(plain.logits(tokens[:end])[-1])[-3:]
        assert tokens[end] == max(candidates, key=lambda token, end=end: score([*tokens[:end], token]))


def test_contrastive(example, folder, model, plain, tmp_path):
    weaker = genloop.convert(write_checkpoint(tmp_path / "weaker", seed=1), tmp_path / "onnx", precision="fp32")
    out, variables = example("contrastive.py", folder, weaker)
    tokens, start = variables["seq"].tokens, model.prepare("Why is the sea salty?")["input_ids"].size
    expert, amateur = (log_softmax(each.logits(tokens))[start - 1 : -1] for each in (plain, PlainModel(weaker)))
    is_plausible = expert >= expert.max(1, keepdims=True) + np.log(0.1)
    wanted = np.where(is_plausible, 1.5 * expert - 0.5 * amateur, -np.inf).argmax(1)
    assert list(tokens[start:]) == wanted.tolist() != expert.argmax(1).tolist()
    assert out == model.decode(wanted) + "\n"


@pytest.mark.parametrize("name", ["token_recycling.py", "medusa_heads.py"])
def test_tree_drafters(example, folder, plain, name):
    out, variables = example(name, folder)
    tokens, result = variables["seq"].tokens, variables["result"]
    assert result.tokens == tuple(plain.logits(tokens)[-1 - len(result.tokens) : -1].argmax(1))
    assert out.startswith(result.text)
    assert result.stats.drafted_by_depth[0] > result.stats.passes  # more than a chain has


@pytest.mark.real
@pytest.mark.parametrize("name", ["token_recycling.py", "medusa_heads.py"])
def test_tree_drafters_save_passes(example, name):
    stats = example(name)[1]["result"].stats
    assert stats.new_tokens > 1.3 * stats.passes


def test_lenient_acceptance(example, folder, checkpoint, model):
    out, variables = example("lenient_acceptance.py", folder, checkpoint)  # the same model in int8 does the guessing
    results = variables["results"]
    sampler = genloop.Sampler(temperature=0.8, top_k=20, seed=0)
    assert results["match"].tokens == model.sequence(variables["prompt"]).generate(60, sampler=sampler).tokens
    assert results["lenient"].stats.accepted > 0
    assert results["rejection"].stats.accepted / results["rejection"].stats.drafted > 0.7
    assert len(out.splitlines()) == 3
    rows = {-1: np.array([0.5, 0.1, 0.4]), 1: np.array([0.0, 0.0, 1.0])}
    draft = genloop.Draft([1, 2, 0], [-1, -1, 1])
    assert variables["lenient"](draft, rows.get, np.random.default_rng(0)) == ([1], 2)


@pytest.mark.real
def test_tool_call(example):
    out, variables = example("tool_call.py")
    messages = variables["chat"].messages
    assert [message["role"] for message in messages] == ["user", "assistant", "tool", "assistant"] * 2
    assert [ast.literal_eval(call) for call in re.findall("call: (.*)", out)] == [
        {"name": "temperature", "arguments": {"city": "Lima"}},
        {"name": "multiply", "arguments": {"a": 1234, "b": 567}},
    ]
    warmth, product = re.findall("answer: (.*)", out)
    assert "23" in warmth
    assert "699678" in product.replace(",", "")

    # A city that the tool does not know cannot be asked for.
    asking = genloop.Chat(variables["model"], tools=variables["tools"])
    written = asking.send("How warm is it in Paris?", constraint=variables["one_call"]).text
    assert re.search("Oslo|Lima|Cairo", written)


@pytest.mark.large
@pytest.mark.real
def test_thinking(example):
    out, variables = example("thinking.py", SMOLLM3, 48)
    direct, thoughts, answer = re.fullmatch("(?s)Without thinking: (.*)Thoughts: (.*)With thinking: (.*)", out).groups()
    assert "84" in direct
    assert "think>" not in direct + thoughts + answer
    assert len(thoughts.split()) > 20
    assert "84" in answer
    assert "/no_think" in variables["model"].decode(variables["direct"].sequence.tokens)
    assert re.fullmatch(r"(?s)<think>\n.+\n</think>\n.*84.*", variables["careful"].messages[-1]["content"])


def test_every_example_is_short():
    def is_long(path):
        return path.read_bytes().count(b"\n") >= (80 if path.stem in ("token_recycling", "medusa_heads") else 50)

    assert [path.name for path in (ROOT / "examples").glob("*.py") if is_long(path)] == []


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
