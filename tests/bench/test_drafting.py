import argparse
import json
import sys

import pytest

import genloop
from bench import speculation
from genloop.bench import drafting
from genloop.bench.questions import read_questions
from genloop.cli.main import main
from tests.support.helpers import greedy_tokens

MINE = """
shown = []

def make(model):
    lengths = []
    shown.append(lengths)
    return lambda tokens, limit: lengths.append(tuple(tokens)) or [5]

def nothing(model):
    pass

def keep_none(draft, probs, rng):
    return [], int(probs(-1).argmax())
"""


@pytest.fixture
def bench(folder, tmp_path, monkeypatch, capsys):
    (tmp_path / "my_drafter.py").write_text(MINE)
    turns = [("writing", "the cat"), ("qa", "the other"), ("coding", "a dog"), ("qa", "the other")]
    (tmp_path / "q.jsonl").write_text("".join(json.dumps({"category": c, "turns": [t, "x"]}) + "\n" for c, t in turns))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def call(*flags):
        usual = ["--threads", 1, "--device", "cpu", "--max-tokens", 13, "--rounds", 2, "--json", "out.json"]
        status = main(list(map(str, ["bench", folder, "--questions", "q.jsonl", *usual, *flags])))
        written = (tmp_path / "out.json").read_text() if (tmp_path / "out.json").exists() else ""
        return status, *capsys.readouterr(), json.loads(written or "null")

    yield call
    sys.modules.pop("my_drafter", None)


def test_several_drafters_against_one_baseline(bench, folder, plain):
    names = [str(folder), "my_drafter:make", "genloop:SuffixDrafter", "lookup"]
    status, out, error, results = bench(*(f"--drafter={name}" for name in names), "--draft-tokens", 2)
    assert status == 0, error
    assert [drafter["name"] for drafter in results["drafters"]] == names
    assert len(results["runs"]) == 3 * 2 * 5
    for run in results["runs"]:
        assert run["ids"] == greedy_tokens(plain, results["questions"][run["question"]]["ids"], 13)
        if run["drafter"] == "plain":
            assert (run["tokens"], run["passes"], run["draft_seconds"]) == (12, 12, 0)
    itself, mine = (drafter["all"] for drafter in results["drafters"][:2])
    assert itself["tokens_per_pass"] > 2 > mine["tokens_per_pass"]
    assert len(itself["accepted_by_depth"]) == 2
    assert min(itself["draft_seconds"], itself["verify_seconds"]) > 0
    assert itself["speed_up"] == pytest.approx(itself["tokens_per_second"] / itself["plain_tokens_per_second"])
    assert list(results["drafters"][0]["tasks"]) == ["conversation", "qa"]
    assert out.count("gave the tokens of plain decoding") == 4
    assert "A tree of 16 nodes takes" in out

    prompts = [tuple(question["ids"]) for question in results["questions"]]
    counts = [[histories.count(prompt) for prompt in prompts] for histories in sys.modules["my_drafter"].shown]
    assert counts == [[0, 0, 0], [1, 1, 1], [1, 1, 1]]  # the warm-up's drafter, and each round's


def test_each_prompt_is_read_once_and_each_timed_pass_has_its_rows(model, monkeypatch):
    before = model.stats
    cost = drafting.pass_cost(model)
    rows = sum(map(int, cost["ms_by_rows"])) + 16
    assert model.stats.tokens_computed - before.tokens_computed == min(256, model.context_length // 2) + 7 * rows
    prompt = model.sequence(range(5, 45))
    prompt.logits()
    before = model.stats
    drafting._timed(prompt, {"max_tokens": 5})
    assert model.stats.tokens_computed - before.tokens_computed == 5


def test_rules_side_by_side(bench, folder):
    rules = ["--accept=match", "--accept=rejection", "--accept=my_drafter:keep_none"]
    status, _, error, results = bench(
        "--drafter", folder, *rules, "--temperature", 3, "--draft-tokens", 3, "--per-task", 1
    )
    assert status == 0, error
    match, rejection, own = results["drafters"]
    assert [each["matches_plain"] for each in (match, rejection, own)] == [True, None, None]
    assert rejection["all"]["tokens_per_pass"] > match["all"]["tokens_per_pass"] >= own["all"]["tokens_per_pass"] == 1
    assert len(results["questions"]) == 2


def test_other_tokens_than_plain_decodings_fail_it(bench, monkeypatch):
    timed = drafting._timed
    monkeypatch.setattr(drafting, "_timed", lambda prompt, options: timed(prompt, options) | {"ids": [len(options)]})
    status, out, error, results = bench("--drafter", "suffix", "--per-task", 1)
    assert (status, results["drafters"][0]["differing_questions"]) == (1, [0, 1])
    assert "OTHER TOKENS" in out
    assert "questions 1, 2" in error


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "go together"),
        (["--drafter=missing:make"], "missing:make cannot be imported"),
        (["--drafter=my_drafter:shown"], "must be a function"),
        (["--drafter=my_drafter:nothing"], "returned None"),
        (["--drafter=suffix", "--accept=typical"], "accept"),
        (["--drafter=suffix", "--draft-tokens=65"], "draft_tokens"),
        (["--drafter=suffix", "--per-task=0"], "--per-task"),
        (["--drafter=suffix", "--strategies"], "Leave out"),
        (["--drafter=suffix", "--temperature=-1"], "temperature"),
        (["--drafter=suffix", "--max-tokens=1"], "--max-tokens"),
        (["--drafter=suffix", "--questions=none.txt"], "cannot be read"),
    ],
)
def test_a_mistake_is_one_line(bench, flags, message):
    status, out, error, _ = bench(*flags)
    assert (status != 0, out, len(error.splitlines())) == (True, "", 1)
    assert message in error


def test_files_of_questions(tmp_path):
    path = tmp_path / "mine.txt"
    path.write_text("Why?\r\n\r\n{x} is\u2028what?\r\nWhy?\r\n", "utf-16", newline="")
    assert read_questions(path) == [("mine", "Why?"), ("mine", "{x} is\u2028what?")]
    for text, message in [("\n", "no question"), ('{"turns": ["a"]}\n{"turns": []}', "Line 2"), ('{"a', "Line 1")]:
        path.write_text(text)
        with pytest.raises(genloop.InputError, match=message):
            read_questions(path)


def test_spec_benchs_six_tasks(shared_data):
    questions = read_questions(shared_data / "spec-bench" / "questions.jsonl", 2)
    tasks = ["conversation", "translation", "summarization", "qa", "math_reasoning", "rag"]
    assert [question.task for question in questions] == [task for task in tasks for _ in range(2)]


def test_the_targets_are_measured_on_one_reading_of_each_prompt(checkpoint, tmp_path, capsys):
    (tmp_path / "q.txt").write_text("the cat\nthe other\na dog\n")
    settings = {"questions": tmp_path / "q.txt", "folder": tmp_path, "per_task": 2, "max_tokens": 12, "threads": 1}
    speculation.measure(
        argparse.Namespace(
            model=str(checkpoint), draft_model=str(checkpoint), parts=["large"], sampled_draft=4, **settings
        )
    )
    results = json.loads((tmp_path / "large.json").read_text())
    assert [each["matches_plain"] for each in results["drafters"]] == [True, True, True, None, None]
    assert len(results["runs"]) == 2 * 6
    match, rejection = (each["all"]["tokens_per_pass"] for each in results["drafters"][3:])
    assert f"{rejection / match:.3f}x" in capsys.readouterr().out.strip().splitlines()[-1]
