"""A batch writes only to its own output."""

import os
import stat

import pytest
from filelock import FileLock

from genloop.cli.main import main

posix = pytest.mark.skipif(os.name == "nt", reason="needs links and modes")
ANSWER = '{"line": 1, "prompt": "other", "text": "", "finish_reason": "eos", "new_tokens": 1}'


@pytest.mark.parametrize(
    "existing",
    [
        "my notes",
        "[]\n",
        ANSWER + "\n",
        ANSWER,
        ANSWER[:40],
        '{"line": 1, "prompt": "other", "error": "too long"}',
        '{"line": 1, "prompt": "hi"}\n',
        '{"line": 1}',
        '{"line": 1, "error": "missing semicolon"}\n',
    ],
)
def test_another_file_is_never_overwritten(batch, tmp_path, existing):
    (tmp_path / "out.jsonl").write_text(existing)
    assert "not the answer to this input" in batch("a.txt", "hi")
    assert (tmp_path / "out.jsonl").read_text() == existing


def test_the_output_of_a_longer_input_keeps_its_last_line(batch, tmp_path):
    batch("a.txt", "one\ntwo")
    kept = (tmp_path / "out.jsonl").read_bytes().rstrip()
    (tmp_path / "out.jsonl").write_bytes(kept)
    assert "Line 2 of" in batch("a.txt", "one")
    assert (tmp_path / "out.jsonl").read_bytes() == kept


def test_two_runs_cannot_share_an_output(batch, tmp_path):
    with FileLock(tmp_path / ".out.jsonl.lock"):
        assert "Another run" in batch("a.txt", "hi")


@posix
def test_a_link_shares_the_lock_and_the_settings(batch, tmp_path):
    (tmp_path / "link.jsonl").symlink_to("out.jsonl")
    with FileLock(tmp_path / ".out.jsonl.lock"):
        assert "Another run" in batch("a.txt", "one", output="link.jsonl")
    batch("a.txt", "one", "--seed", 1)
    assert "seed was 1" in batch("a.txt", "one\ntwo", output="link.jsonl")
    (tmp_path / "hard.jsonl").hardlink_to(tmp_path / "out.jsonl")
    assert "hard link" in batch("a.txt", "one\ntwo", output="hard.jsonl")


@posix
def test_a_retry_keeps_the_link_and_the_mode(batch, tmp_path):
    (tmp_path / "out.jsonl").touch(0o600)
    (tmp_path / "link.jsonl").symlink_to("out.jsonl")
    batch("a.csv", "prompt,seed\na,x", output="link.jsonl")
    assert "text" in batch("a.csv", "prompt,seed\na,1", output="link.jsonl")[0]
    assert (tmp_path / "link.jsonl").is_symlink()
    assert {stat.S_IMODE((tmp_path / name).stat().st_mode) for name in ("out.jsonl", ".out.jsonl.run")} == {0o600}


@pytest.mark.parametrize("kind", ["lock", "run", "retried"])
def test_a_file_with_a_hidden_files_name_is_kept(batch, tmp_path, kind):
    mine = tmp_path / f".out.jsonl.{kind}"
    mine.write_text("my notes\n")
    assert mine.name in batch("a.txt", "hi")
    assert mine.read_text() == "my notes\n"


@pytest.mark.parametrize("output", ["out.csv", "out.XLSX", "-", "."])
def test_the_output_is_a_jsonl_file(tmp_path, monkeypatch, capsys, output):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.txt").write_text("hi")
    assert main(["batch", "no model is loaded", "a.txt", output]) == 1
    assert "JSONL" in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["a.txt"]
