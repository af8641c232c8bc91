"""transformers decides what a chat template makes of a conversation."""

import itertools
import json

import pytest

import genloop
from tests.support.helpers import edit_json
from tests.support.templates import (
    CONVERSATIONS,
    OPTIONS,
    TEMPLATES,
    read_template,
    said,
    write_phi3,
    write_templated,
)
from tests.support.tiny import write_checkpoint
from tests.support.vision import write_pipeline

pytestmark = pytest.mark.reference

NAMES = list(itertools.product(CONVERSATIONS, OPTIONS))
CASES = [(CONVERSATIONS[conversation], OPTIONS[options]) for conversation, options in NAMES]
ADDED = [([said("user", "a<lookup>b <lookup>"), said("assistant", "c")], {})]
# As a processor's template does, it reads lists of parts.
VISION = (
    "{{ bos_token }}{{ tools | tojson if tools }}{% for m in messages %}{{ m.role }}: {{ m.tool_calls | tojson if "
    "m.tool_calls }}{% for p in m.content or [] %}{{ '<image>' if p.type == 'image' else p.text }}{% endfor %}"
    "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}assistant:{{ '!' if enable_thinking }}{% endif %}"
)
SEEN = [index for index, (conversation, _) in enumerate(NAMES) if not conversation.endswith("as a result")]


def in_parts(messages):
    return [
        each | {"content": [{"type": "text", "text": each["content"]}]} if each.get("content") is not None else each
        for each in messages
    ]


@pytest.fixture(scope="module")
def folders(shared_data, tmp_path_factory):
    root = tmp_path_factory.mktemp("templates")
    for name in TEMPLATES:
        write_templated(root / name, read_template(shared_data, name))
    write_phi3(root / "phi3", shared_data)
    write_checkpoint(root / "added", template="{% for m in messages %}{{ m.content }}<|sep|>{% endfor %}")
    listed = {"267": {"content": "<|sep|>", "special": True}, "268": {"content": "<lookup>", "special": False}}
    edit_json(root / "added/tokenizer_config.json", lambda config: config.update(added_tokens_decoder=listed))
    write_pipeline(root / "vision")
    (root / "vision/chat_template.jinja").write_text(VISION)
    return root


@pytest.fixture(scope="module")
def theirs(outside, folders):
    jobs = dict.fromkeys([*TEMPLATES, "phi3"], CASES)
    jobs["added"] = ADDED
    jobs["vision"] = [(in_parts(CASES[index][0]), CASES[index][1]) for index in SEEN]
    return json.loads(outside("rendered", folders, jobs, "outside_templates.py").item())


def ours(model, messages, options):
    try:
        return model.prepare(messages, **options)["input_ids"][0].tolist()
    except genloop.GenloopError as error:
        return str(error)


def test_every_template_is_listed(shared_data):
    assert sorted(path.stem for path in (shared_data / "templates").glob("*.jinja")) == sorted(TEMPLATES)


@pytest.mark.parametrize("name", [*TEMPLATES, "phi3"])
def test_a_template_gives_the_text_and_ids_of_transformers(folders, theirs, name):
    model = genloop.load(folders / name, precision="fp32")
    rendered = [(label, case, want) for label, case, want in zip(NAMES, CASES, theirs[name], strict=True) if want]
    assert len(rendered) > len(CASES) / 2
    wrong = {}
    for label, case, (text, ids) in rendered:
        got = ours(model, *case)
        if got != ids:
            wrong[label] = (got if isinstance(got, str) else model.decode(got, special=True), text)
    assert wrong == {}


def test_tokens_that_only_the_config_lists(folders, theirs):
    [(_, ids)] = theirs["added"]
    assert (ids.count(267), ids.count(268)) == (2, 2)
    assert ours(genloop.load(folders / "added", precision="fp32"), *ADDED[0]) == ids


def test_a_vision_model(folders, theirs):
    model = genloop.load(folders / "vision")
    rendered = [(index, want) for index, want in zip(SEEN, theirs["vision"], strict=True) if want]
    assert len(rendered) > 0.9 * len(SEEN)
    for index, (_, ids) in rendered:
        assert ours(model, *CASES[index]) == ids, NAMES[index]
