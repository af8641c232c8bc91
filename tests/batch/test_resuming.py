"""A batch goes on where it stopped, under the same settings, and tries its failed rows again."""

import json
import subprocess
import sys
import time

import pytest

from genloop.batch.results import Results
from genloop.batch.rows import RowRunner
from tests.support.batches import CLEAN, jsonl, reply
from tests.support.helpers import ROOT, copy_of, edit_json
from tests.support.tiny import TEMPLATE, write_checkpoint


def test_it_resumes_from_any_byte(batch, tmp_path):
    whole, out = batch("a.jsonl", CLEAN + "oops\n", "--seed", 2), tmp_path / "out.jsonl"
    data = out.read_bytes()
    for cut in (0, 3, 40, data.index(b"\n"), data.index(b"\n") + 1, len(data) - 1, len(data)):
        out.write_bytes(data[:cut])
        assert batch("a.jsonl", CLEAN + "oops\n", "--seed", 2) == whole


def test_another_model_or_flag_cannot_go_on_with_an_output(batch, folder, checkpoint, tmp_path):
    whole, out = batch("a.jsonl", CLEAN, "--seed", 2), tmp_path / "out.jsonl"
    out.write_bytes(begun := out.read_bytes().splitlines(keepends=True)[0])
    other = write_checkpoint(tmp_path / "other", seed=1)
    for flags, model, message in [
        (["--seed", 3], folder, "seed was 2, and is 3"),
        ([], folder, "seed was 2, and is not set"),
        (["--seed", 2, "--stop", "a"], folder, 'stop was [], and is ["a"]'),
        (["--seed", 2, "--raw"], folder, "raw was false"),
        (["--seed", 2, "--precision", "int8"], checkpoint, "precision was"),
        (["--seed", 2, "--precision", "fp32"], other, "model was"),
    ]:
        assert message in batch("a.jsonl", CLEAN, *flags, model=model)
        assert out.read_bytes() == begun
    moved = copy_of(folder, tmp_path)
    assert batch("a.jsonl", CLEAN, "--seed", 2, "--max-batch", 1, "--threads", 1, model=moved) == whole
    out.unlink()
    assert batch("a.jsonl", CLEAN, "--seed", 3) != whole


def test_an_output_without_its_settings_resumes(batch, tmp_path):
    first, kept = batch("a.txt", "one"), tmp_path / ".out.jsonl.run"
    kept.write_text("[")
    assert "cannot be read" in batch("a.txt", "one\ntwo")
    kept.unlink()
    assert batch("a.txt", "one\ntwo", "--seed", 1)[:1] == first
    assert "seed was 1" in batch("a.txt", "one\ntwo\nthree")


def test_a_kill_loses_and_doubles_nothing(batch, folder, tmp_path):
    content, out = "".join(f"prompt {index}\n" for index in range(800)), tmp_path / "out.jsonl"
    whole = batch("a.txt", content, "--seed", 0)
    out.unlink()
    command = [sys.executable, "-m", "genloop", "batch", folder, tmp_path / "a.txt", out, "--max-tokens=5", "--seed=0"]
    with subprocess.Popen([*command, "--device=cpu"], cwd=ROOT) as process:
        while process.poll() is None and not (out.exists() and out.stat().st_size):
            time.sleep(0.002)
        process.kill()
    assert 0 < out.read_bytes().count(b"\n") < 800
    assert batch("a.txt", content, "--seed", 0) == whole


def swap_two_tokens(tokenizer):
    vocab = tokenizer["model"]["vocab"]
    vocab.update(a=vocab["b"], b=vocab["a"])


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("tokenizer_config.json", lambda config: config.update(chat_template=f"Hi {TEMPLATE}"), "template was"),
        ("tokenizer_config.json", lambda config: config.update(bos_token="<|im_end|>"), "tokenizer was"),
        ("tokenizer.json", swap_two_tokens, "tokenizer was"),
    ],
)
def test_another_template_or_tokenizer_cannot_go_on(batch, folder, tmp_path, file, change, message):
    copy = copy_of(folder, tmp_path)
    batch("a.txt", "one", model=copy)
    begun = (tmp_path / "out.jsonl").read_bytes()
    edit_json(copy / file, change)
    assert message in batch("a.txt", "one\ntwo", model=copy)
    assert (tmp_path / "out.jsonl").read_bytes() == begun


def test_other_template_options_cannot_go_on(batch):
    batch("a.txt", "one", "--chat-template-kwargs", '{"a": 1}')
    assert "chat_template_kwargs was" in batch("a.txt", "one\ntwo", "--chat-template-kwargs", '{"a": true}')


@pytest.fixture
def failing(monkeypatch):
    """The prompts that fail for now, and those that were tried."""
    prompts = set()
    tried = []
    submit = RowRunner._submit

    def flaky(self, row):
        tried.append(row.fields["prompt"])
        return "a passing fault" if row.fields["prompt"] in prompts else submit(self, row)

    monkeypatch.setattr(RowRunner, "_submit", flaky)
    return prompts, tried


def test_a_rerun_tries_only_the_failed_rows(batch, failing, tmp_path):
    prompts, tried = failing
    whole = batch("a.txt", "a\nb\nc\nd\ne", "--seed", 1, output="whole.jsonl")
    prompts.update("ac")
    assert ["error" in record for record in batch("a.txt", "a\nb\nc\nd", "--seed", 1)] == [True, False, True, False]
    prompts.clear()
    tried.clear()
    assert batch("a.txt", "a\nb\nc\nd\ne", "--seed", 1) == whole
    assert tried == ["a", "c", "e"]
    assert [path.name for path in tmp_path.glob(".out*")] == [".out.jsonl.run"]


def test_an_interrupted_rerun_keeps_what_it_answered(batch, failing, folder, tmp_path, monkeypatch):
    prompts, tried = failing
    whole = batch("a.txt", "a\nb\nc", output="whole.jsonl")
    prompts.update("ac")
    batch("a.txt", "a\nb\nc")
    prompts.clear()
    write = Results.write

    def interrupted(self, row, answer):
        write(self, row, answer)
        raise OSError("the disk has gone")

    with monkeypatch.context() as patch:
        patch.setattr(Results, "write", interrupted)
        assert "the disk has gone" in batch("a.txt", "a\nb\nc")
    with (tmp_path / ".out.jsonl.retried").open("ab") as file:
        file.write(b'{"replaces": "12')  # as a kill leaves it
    tried.clear()
    assert batch("a.txt", "a\nb\nc") == whole
    assert tried == ["c"]


def test_a_failed_row_may_be_corrected(batch, model):
    batch("a.jsonl", jsonl({"prompt": "a", "temprature": 0}, {"prompt": "b"}) + "oops\n")
    records = batch("a.jsonl", jsonl({"prompt": "a", "temperature": 0}, {"prompt": "b"}, {"prompt": "c"}))
    assert [record["text"] for record in records] == [reply(model, prompt) for prompt in "abc"]


def test_settings_may_change_while_no_row_has_an_answer(batch):
    assert "error" in batch("a.csv", "prompt,system\na,b", "--raw")[0]
    assert "text" in batch("a.csv", "prompt,system\na,b")[0]


# As release 0.1 wrote them for the tiny checkpoint. The texts are changed, to show that they are not generated again.
TABLE = "My prompts\nid,prompt,max_tokens\n1,one,\n2,two,ten\n3,three,,\n4,four,\n"
LINES = [
    '{"line": 3, "id": "1", "prompt": "one", "max_tokens": "", "text": "A", "finish_reason": "eos", "new_tokens": 5}',
    '{"line": 4, "id": "2", "prompt": "two", "max_tokens": "ten", "error": "max_tokens cannot be read from \'ten\'."}',
    '{"line": 5, "id": "3", "prompt": "three", "max_tokens": "", "text": "", "finish_reason": "eos", "new_tokens": 1}',
    '{"line": 6, "id": "4", "prompt": "fo',
]
FORMAT_1 = {
    "format": 1,
    "settings": {
        "model": "5f73c3bf37a93abfd151c47b31e55733749fd7db3e857e84debb40559436a2b5",
        "precision": "fp32",
        "raw": False,
        "max_tokens": 5,
        "min_tokens": 0,
        "stop": [],
    },
}


def test_a_batch_of_format_1_resumes(batch, model, tmp_path):
    (tmp_path / "out.jsonl").write_text("\n".join(LINES), newline="")
    (tmp_path / ".out.jsonl.run").write_text(json.dumps(FORMAT_1))
    assert "seed was not set, and is 1" in batch("a.csv", TABLE, "--seed", 1)
    first, failed, third, last = batch("a.csv", TABLE)
    assert [first, third] == [json.loads(LINES[0]), json.loads(LINES[2])]
    assert "'ten'" in failed["error"]
    assert last["text"] == reply(model, "four")
    assert json.loads((tmp_path / ".out.jsonl.run").read_bytes())["format"] == 2
    texts = [record["text"] for record in batch("a.csv", TABLE.replace("ten", "2"))]
    assert texts == ["A", reply(model, "two", 2), "", last["text"]]


def test_a_newer_format_is_refused(batch, tmp_path):
    batch("a.txt", "one")
    edit_json(tmp_path / ".out.jsonl.run", lambda content: content.update(format=3))
    assert "Upgrade genloop" in batch("a.txt", "one\ntwo")


def test_a_batch_of_format_1_keeps_its_own_columns(batch, model, tmp_path):
    first = {"line": 2, "prompt": "a", "max_new_tokens": "1", "tools": "saw", "text": "A", "finish_reason": "eos"}
    (tmp_path / "out.jsonl").write_text(json.dumps(first) + "\n")
    (tmp_path / ".out.jsonl.run").write_text(json.dumps(FORMAT_1))
    records = batch("a.csv", "prompt,max_new_tokens,tools\na,1,saw\nb,1,hammer\n")
    assert [record["text"] for record in records] == ["A", reply(model, "b")]


def test_a_misspelt_column_may_be_corrected(batch, model):
    answered, failed = batch("a.csv", "prompt,max_tokns\na,\nb,2\n")
    assert "Did you mean 'max_tokens'" in failed["error"]
    records = batch("a.csv", "prompt,max_tokens\na,\nb,2\n")
    assert [record["text"] for record in records] == [answered["text"], reply(model, "b", 2)]
