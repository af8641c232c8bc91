"""`genloop batch`, on files as people save them."""

import json
import subprocess
import sys
import time

import pytest
from filelock import FileLock

import genloop
from genloop.batch import reading, rows
from genloop.batch.ray import Generate
from genloop.cli.main import main
from tests.support.helpers import ROOT, copy_of
from tests.support.tiny import write_checkpoint

PROMPTS = ['Hello, "there"', "café; thé\nsecond line", "007"]


@pytest.fixture
def batch(folder, tmp_path, capsys):
    """Writes the input, runs the command, and returns the records, or else the one line of its failure."""

    def run(name, content, *options, model=folder):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        files = map(str, (model, tmp_path / name, tmp_path / "out.jsonl"))
        status = main(["batch", *files, "--device", "cpu", "--max-tokens", "5", *map(str, options)])
        out, error = capsys.readouterr()
        assert (out, len(error.splitlines())) == ("", 1)
        return error if status else list(map(json.loads, (tmp_path / "out.jsonl").read_text("utf-8").splitlines()))

    return run


def jsonl(*records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def reply(model, messages, max_tokens=5, **options):
    return model.sequence(model.prepare(messages)).generate(max_tokens, **options).text


def csv_text(delimiter, header=("id", "prompt")):
    cells = [header, *((str(i), '"' + prompt.replace('"', '""') + '"') for i, prompt in enumerate(PROMPTS))]
    return "".join(delimiter.join(row) + "\n" for row in cells)


CLEAN = jsonl(*({"id": str(index), "prompt": prompt} for index, prompt in enumerate(PROMPTS)))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", CLEAN),
        ("a.JSONL", "\ufeff" + CLEAN.replace("\n", "\r\n\r\n").rstrip()),
        ("a.ndjson", CLEAN.encode("utf-16")),
        ("a.csv", csv_text(",")),
        ("a.csv", csv_text(", ")),
        ("a.csv", "\ufeffsep=;\r\n" + csv_text(";").replace("\n", "\r\n") + ";\r\n"),
        ("a.csv", "My prompts,\n\n" + csv_text(",", ("id ", " prompt", ""))),
        ("a.tsv", csv_text("\t").encode("utf-16")),
    ],
)
def test_any_way_of_saving_gives_the_same_answers(batch, model, name, content):
    got = [(record["id"], record["prompt"], record["text"]) for record in batch(name, content)]
    assert got == [(str(index), prompt, reply(model, prompt)) for index, prompt in enumerate(PROMPTS)]


def test_plain_lines_stay_text(batch, model):
    lines = ['{"prompt": 1}', " a,b ", "<|im_end|>"]
    records = batch("a.txt", "\n\n".join(lines))
    assert [(r["line"], r["prompt"], r["text"]) for r in records] == [
        (2 * i + 1, p, reply(model, p)) for i, p in enumerate(lines)
    ]


def test_options_for_each_row_and_fields_carried_through(batch, model):
    messages = [{"role": "user", "content": "hi"}]
    records = batch(
        "a.jsonl",
        jsonl(
            {"messages": messages, "system": "be brief", "max_tokens": 9, "meta": {"a": [1, None]}, "text": "mine"},
            {"prompt": "hi", "seed": 4, "temperature": 2},
            {"prompt": "hi", "json_schema": {"enum": [[1], [2]]}, "stop": None},
            {"prompt": "hi"},
        ),
        "--seed", 1,
    )  # fmt: skip
    seeded = genloop.Sampler(seed=1)
    assert records[0]["text"] == reply(
        model, [{"role": "system", "content": "be brief"}, *messages], 9, sampler=seeded.spawn(0)
    )
    assert (records[0]["meta"], records[0]["input_text"]) == ({"a": [1, None]}, "mine")
    assert records[1]["text"] == reply(model, "hi", sampler=genloop.Sampler(2, seed=4))
    assert records[2]["parsed"] in ([1], [2])
    assert records[3]["text"] == reply(model, "hi", sampler=seeded.spawn(3))


def test_options_in_a_spreadsheet(batch, model):
    records = batch("a.csv", "Prompt;Max Tokens;temperature;seed\nhi;3,0;1,5;7\nhi;;;\nhi;1.000;;\n", "--raw")
    sampled = model.sequence("hi").generate(3, sampler=genloop.Sampler(1.5, seed=7))
    assert [record.get("text") for record in records] == [sampled.text, model.sequence("hi").generate(5).text, None]
    assert "max_tokens cannot be read from '1.000'" in records[2]["error"]


def test_an_empty_column_does_not_hide_its_namesake(batch, model):
    (record,) = batch("a.csv", "prompt,max_tokens,Max Tokens,note,Note\nhi,2,,a,b\n")
    assert record["text"] == reply(model, "hi", 2)


def test_a_datasets_streams_do_not_depend_on_how_columns_are_spelt(folder):
    generate = Generate(str(folder), load_options={"device": "cpu"}, max_tokens=5, seed=1)
    plain, spelt = (
        dict(zip(names, ([1, 2], ["hi", "hi"]), strict=True)) for names in (("id", "prompt"), ("ID", "Prompt"))
    )
    one, two = generate(spelt)["text"]
    assert one != two
    assert [one, two] == generate(plain)["text"].tolist()


def test_a_bad_row_gets_an_error_and_the_rest_go_on(batch, model, monkeypatch):
    monkeypatch.setattr(reading, "MAX_LINE", 2000)
    bad = {
        b"{oops": "not valid JSON",
        b"17": "not a JSON object",
        b'{"prompt": "caf\xe9"}': "not UTF-8",
        b'{"prompt": 5}': "must be a string",
        b'{"other": 5}': "either a prompt or messages",
        b'{"prompt": "a", "top_p": 7}': "top_p",
        b'{"prompt": "a", "Prompt": "b"}': "'prompt' and 'Prompt' are both",
        b'{"prompt": "a", "x": NaN}': "NaN",
        b'{"prompt": "a", "regex": "("}': "regular expression",
        b'{"messages": [{"content": "a"}]}': "role",
        b'{"prompt": "%s"}' % (b"x" * 900): "context length",
        b'{"prompt": "%s"}' % (b"x" * 9000): "longer than the limit",
    }
    records = batch("a.jsonl", b"".join(line + b'\n{"prompt": "hi"}\n' for line in bad))
    assert [record["line"] for record in records] == list(range(1, 2 * len(bad) + 1))
    for record, message in zip(records[::2], bad.values(), strict=True):
        assert message in record["error"]
    assert {record["text"] for record in records[1::2]} == {reply(model, "hi")}


def test_bad_csv_rows(batch):
    records = batch("a.csv", 'prompt\none, two\n"fine"\n"never closed\nmore\n')
    assert [(record["line"], "error" in record) for record in records] == [(2, True), (3, False), (4, True)]
    assert "Lines 4 to 5" in records[2]["error"]


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.csv", "question\nhi\n", [], "no column named prompt"),
        ("a.csv", "prompt,a,a\n", [], "two columns"),
        ("a.json", '[{"prompt": "hi"}]', [], "JSON array"),
        ("a.xlsx", b"PK\x03\x04rest", [], "spreadsheet"),
        ("out.jsonl", CLEAN, [], "is the input"),
        ("a.txt", "hi", ["--top-p", 7], "top_p"),
    ],
)
def test_a_file_that_cannot_be_used(batch, name, content, options, message):
    assert message in batch(name, content, *options)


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


@pytest.mark.parametrize("existing", ["my notes", '{"line": 1, "prompt": "other", "text": ""}\n', "[]\n"])
def test_another_file_is_never_overwritten(batch, tmp_path, existing):
    (tmp_path / "out.jsonl").write_text(existing)
    assert "not the answer to this input" in batch("a.txt", "hi")
    assert (tmp_path / "out.jsonl").read_text() == existing


def test_two_runs_cannot_share_an_output(batch, tmp_path):
    with FileLock(tmp_path / ".out.jsonl.lock"):
        assert "Another run" in batch("a.txt", "hi")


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


def test_rows_are_read_only_a_window_ahead(model):
    taken = []

    def endless():
        while True:
            taken.append(None)
            yield reading.Row(
                len(taken), 1, {"prompt": "hi", "max_tokens": 600 if len(taken) == 1 else 1, "min_tokens": 1}
            )

    next(rows.RowRunner(model, max_batch=2).answers(endless()))
    assert len(taken) <= 2 * rows._WINDOW
