"""The chat template's options reach it from rows, from datasets and from flags."""

import contextlib
import json

import numpy as np
import pytest

import genloop
from genloop.batch.ray import Generate
from genloop.cli.main import main
from genloop.engine import Engine
from tests.support.batches import jsonl
from tests.support.templates import CONVERSATIONS, OPTIONS, TEMPLATES, read_template, write_templated
from tests.support.tiny import write_checkpoint

TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{{ mood }}{% if enable_thinking is false %}!{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}:{{ m.content }}{% if 'tool_calls' in m %}(calls){% endif %}"
    "<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"
)
TOOLS = [{"name": "f"}]
USER = "<|im_start|>user:hi<|im_end|>"
REPLY = "<|im_start|>assistant:"
PREFILLED = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "Su"}]
CASES = [
    ({"prompt": "hi", "tools": TOOLS}, '[{"name": "f"}]' + USER + REPLY),
    ({"prompt": "hi", "chat_template_kwargs": {"enable_thinking": False}}, "!" + USER + REPLY),
    ({"prompt": "hi", "add_generation_prompt": False}, USER),
    ({"messages": PREFILLED, "continue_final_message": True}, USER + REPLY + "Su"),
]
COLUMNS = list(dict.fromkeys(name for row, _ in CASES for name in row))
WANTED = [text for _, text in CASES]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("templated"), template=TEMPLATE)


@pytest.fixture
def prompts(model, monkeypatch):
    """The text of each request that an engine gets."""
    texts = []
    submit = Engine.submit

    def noting(self, prompt, *rest, **options):
        texts.append(model.decode(prompt["input_ids"][0], special=True))
        return submit(self, prompt, *rest, **options)

    monkeypatch.setattr(Engine, "submit", noting)
    return texts


def test_in_jsonl(batch, source, prompts):
    batch("a.jsonl", jsonl(*(row for row, _ in CASES)), model=source)
    assert prompts == WANTED


def test_in_a_table(batch, source, prompts):
    def cell(value):
        return str(value).upper() if isinstance(value, bool) else value if isinstance(value, str) else json.dumps(value)

    rows = [COLUMNS, *([cell(row.get(name, "")) for name in COLUMNS] for row, _ in CASES)]
    batch("a.tsv", "".join("\t".join(row) + "\n" for row in rows), model=source)
    assert prompts == WANTED


def test_a_rows_options_join_the_flags(batch, source, prompts, tmp_path):
    (tmp_path / "tools.json").write_text(json.dumps(TOOLS), "utf-16")
    rows = jsonl({"prompt": "hi"}, {"prompt": "hi", "tools": [], "chat_template_kwargs": {"enable_thinking": False}})
    flags = ["--tools", tmp_path / "tools.json", "--chat-template-kwargs", '{"mood": "glad"}']
    batch("a.jsonl", rows, *flags, "--no-add-generation-prompt", model=source)
    assert prompts == ['[{"name": "f"}]glad' + USER, "glad!" + USER]


def test_they_are_not_ignored_without_a_template(batch):
    (record,) = batch("a.jsonl", jsonl(CASES[0][0]), "--raw")
    assert "tools needs a chat template" in record["error"]


def test_in_a_dataset(source, prompts):
    generate = Generate(str(source), load_options={"device": "cpu"}, max_tokens=1)
    assert not any(generate({name: [row.get(name) for row, _ in CASES] for name in COLUMNS})["error"])
    assert prompts == WANTED


def test_the_nulls_that_a_table_pads_its_structs_with_are_dropped(source, prompts):
    deep = "hi"
    for _ in range(2000):
        deep = [deep]
    columns = {
        "messages": [np.array([{"role": "user", "content": "hi", "tool_calls": None}]), deep],
        "tools": [np.array([{"name": "f", "description": None}]), None],
    }
    errors = Generate(str(source), load_options={"device": "cpu"}, max_tokens=1)(columns)["error"]
    assert prompts == WANTED[:1]
    assert errors.tolist() == ["", "It is nested too deeply. Flatten it."]


@pytest.mark.parametrize(
    ("flags", "text"),
    [
        (["--tools", json.dumps(TOOLS)], WANTED[0]),
        (["--chat-template-kwargs", '{"enable_thinking": false}'], WANTED[1]),
        (["--no-add-generation-prompt"], WANTED[2]),
        (["--prefill", "Su"], WANTED[3]),
        (["--continue-final-message"], "<|im_start|>user:hi"),
    ],
)
def test_as_flags_of_run(source, monkeypatch, flags, text):
    texts = []
    sequence = genloop.Model.sequence

    def noting(self, inputs):
        texts.append(self.decode(inputs["input_ids"][0], special=True))
        return sequence(self, inputs)

    monkeypatch.setattr(genloop.Model, "sequence", noting)
    assert main(["run", str(source), "hi", "--device=cpu", "--max-tokens=1", *flags]) == 0
    assert texts == [text]


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_row_gets_the_ids_of_prepare_on_real_templates(batch, shared_data, tmp_path, monkeypatch, name):
    source = write_templated(tmp_path / "model", read_template(shared_data, name))
    cases = [("a result", "no thinking"), ("a dict as a result", "tools"), ("prefill", "continued")]
    cases += [("turns", "thinking"), ("null calls", "no generation prompt")]
    rows = [{"messages": CONVERSATIONS[messages], **OPTIONS[options]} for messages, options in cases]
    model = genloop.load(source, device="cpu")
    wanted = []
    for row in rows:
        with contextlib.suppress(genloop.GenloopError):  # as some templates do in transformers too
            wanted.append(model.prepare(**row)["input_ids"].tolist())
    submitted = []
    submit = Engine.submit

    def noting(self, prompt, **options):
        submitted.append(prompt["input_ids"].tolist())
        return submit(self, prompt, **options)

    monkeypatch.setattr(Engine, "submit", noting)
    batch("a.jsonl", jsonl(*rows), model=source)
    assert submitted == wanted
    assert len(wanted) >= 4
