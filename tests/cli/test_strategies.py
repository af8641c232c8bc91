import json
import re

import pytest

import genloop
from genloop.cli.main import main
from genloop.decoding.speculation.speculator import Speculator

SCHEMA = {"type": "object", "properties": {"é": {"type": "boolean"}}, "required": ["é"], "additionalProperties": False}


@pytest.fixture
def run(folder, capsys):
    def call(*options):
        status = main(
            ["run", str(folder), "the other", "--raw", "--device", "cpu", "--max-tokens", "20", *map(str, options)]
        )
        return status, *capsys.readouterr()

    return call


def test_a_draft_changes_only_the_figures(run, folder):
    plain, lookup, drafted = run(), run("--draft", "lookup"), run("--draft", folder)
    assert plain[:2] == lookup[:2] == drafted[:2]
    assert re.search(r"(\d+) of \1 drafted tokens kept", drafted[2])


def test_beams(run, model):
    best = genloop.beam_search(model.sequence("the other"), 3, 20, constraint=genloop.Regex("[a-z]+"))[0]
    assert run("--beams", 3, "--regex", "[a-z]+")[:2] == (0, best.text + "\n")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_schema_inline_or_in_a_file(run, tmp_path, encoding):
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA, ensure_ascii=False, indent=2), encoding, newline="\r\n")
    status, out, _ = run("--json-schema", tmp_path / "schema.json")
    assert (status, set(json.loads(out))) == (0, {"é"})
    assert run("--json-schema", json.dumps(SCHEMA))[1] == out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--json-schema", "{oops"], "not valid JSON"),
        (["--json-schema", "absent.json"], "absent.json"),
        (["--regex", "("], "regular expression"),
        (["--beams", 2, "--seed", 1], "does not go with"),
        (["--beams", 0], "at least 1"),
    ],
)
def test_a_failure_is_one_line(run, options, message):
    status, out, error = run(*options)
    assert (status, out, len(error.splitlines())) == (1, "", 1)
    assert message in error


@pytest.fixture
def drafters(monkeypatch):
    """The drafter of each generation that a command has started."""
    seen = []
    start = Speculator.__init__

    def watch(self, context, state, options, output):
        seen.append(options.drafter)
        start(self, context, state, options, output)

    monkeypatch.setattr(Speculator, "__init__", watch)
    return seen


@pytest.mark.parametrize("words", [["run", "the cat the cat the"], ["chat"]], ids=["run", "chat"])
@pytest.mark.parametrize("sampling", [[], ["--seed", 3]], ids=["greedy", "seeded"])
def test_the_default_drafts_only_where_no_bit_changes(cli, folder, drafters, words, sampling):
    def answer(*flags):
        drafters.clear()
        command = [words[0], folder, *words[1:], "--device", "cpu", "--max-tokens", 20, *sampling, *flags]
        return cli(*command, stdin=b"the cat the cat\nthe cat\n/retry\n" if sampling else b"the cat\nthe cat\n").out

    plain = answer("--draft", "none")
    assert not drafters
    assert answer() == plain
    assert {type(each) for each in drafters} == {genloop.SuffixDrafter}
    assert len(set(drafters)) == 1  # a chat's turns share one, which remembers the replies
    answer("--kernels", "stock")
    assert not drafters
    assert answer("--kernels", "stock", "--draft", "suffix") == plain
    assert drafters


@pytest.mark.parametrize("flags", [["--alternatives", 2], ["--beams", 2], ["--beams", 2, "--draft", "none"]])
def test_no_default_draft_where_it_would_save_no_pass(run, drafters, flags):
    assert (run(*flags)[0], drafters) == (0, [])
