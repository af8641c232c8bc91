"""Every code block of the manual runs, a page at a time, in a folder that has the files which they mention."""

import inspect
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import genloop
from bench.chart import draw
from genloop.cli.main import main
from genloop.loading.hub import Repository
from tests.support import kinds
from tests.support.helpers import ROOT, SMOL

PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in (ROOT / "docs").glob("*.md"))]
# What a page must print, and the markers for what it needs beyond the hub.
EXPECTED = {
    "README.md": ("Paris", []),
    "docs/guide.md": ("Paris", []),
    "docs/samplers.md": ("Paris", []),
    "docs/speculation.md": (r"kept by depth: \[[1-9]", []),
    "docs/chat.md": ("Paris", []),
    "docs/constraints.md": (r"\d", []),
    "docs/switching.md": ("Paris", []),
    "docs/devices.md": ("cpu|cuda|webgpu|dml", []),
    "docs/vision.md": ("(?i)cat", []),
    "docs/speech.md": ("(?s)country.*WEBVTT.*Das Haus", [pytest.mark.reference]),
    "docs/batches.md": ("Paris", [pytest.mark.ray]),
}


def blocks(page, *languages):
    found = re.findall(r"^```(\w*)\n(.*?)^```", (ROOT / page).read_text("utf-8"), re.DOTALL | re.MULTILINE)
    return [code for language, code in found if language in languages or not (languages or language == "text")]


def provide(name, request):
    """Puts a file that a page mentions into the working folder."""
    shared = {"cat.png": "images/chelsea.png", "talk.flac": "speech/jfk.flac"}
    if name in shared:
        shutil.copy(request.getfixturevalue("shared_data") / shared[name], name)
    elif name == "prompts.jsonl":
        Path(name).write_text('{"prompt": "What is the capital of France?"}\n')
    elif name == "my-adapter":
        kinds.write_adapter(Path(name), Repository(SMOL).download_checkpoint(), ["0.self_attn.q_proj"], merge=False)
    elif name == "my-decoder":
        shutil.copytree(request.getfixturevalue("world")("further inputs").path, name)
    else:
        from scripts.exports import optimum_export

        Path(name).symlink_to(optimum_export("google/flan-t5-small", "text2text-generation"))


@pytest.mark.real
@pytest.mark.parametrize("page", [pytest.param(page, marks=marks) for page, (_, marks) in EXPECTED.items()])
def test_the_code_runs(page, request, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    for name in ("cat.png", "talk.flac", "prompts.jsonl", "my-adapter", "my-decoder", "flan-t5-small-onnx"):
        if name in "".join(blocks(page)):
            provide(name, request)
    # The README's set-up commands need a checkout of their own, and tests/stress/test_readme.py runs them there.
    script = "".join(code for code in blocks(page, "sh") if "scripts/" not in code)
    prelude = f'genloop() {{ "{sys.executable}" -m genloop "$@"; }}\n'
    if sys.platform != "win32":  # which has no bash
        subprocess.run(["bash", "-eo", "pipefail", "-c", prelude + script], check=True, env=os.environ)
    exec("\n".join(blocks(page, "python")), {"__name__": "__main__"})
    assert re.search(EXPECTED[page][0], capfd.readouterr().out)


@pytest.mark.real
@pytest.mark.reference  # only for its time: the picture has 13 tiles
def test_the_readmes_recipes(request, tmp_path, monkeypatch):
    """Each line of its table, as written, after its loop."""
    monkeypatch.chdir(tmp_path)
    provide("cat.png", request), provide("talk.flac", request)
    Path("prompts.txt").write_text("What is the capital of France?\n")
    schema = {"type": "object", "properties": {"animal": {"enum": ["dog", "cat"]}}, "required": ["animal"]}
    mine = SimpleNamespace(propose=lambda tokens, limit: tokens[-limit:])
    scope, values = {"schema": schema | {"additionalProperties": False}, "mine": mine}, []
    exec(blocks("README.md", "python")[0], scope)
    table = (ROOT / "README.md").read_text("utf-8").partition("| to | write |")[2].partition("\n\n")[0]
    for code in re.findall(r"`(.*?)`", re.sub(r", where .*", "", table)):
        if code.startswith("genloop "):
            assert main(code.split()[1:]) == 0
        elif " = " in code:
            exec(code, scope)
        else:
            values.append(eval(code, scope))
    assert values[-1] == {"animal": "cat"}
    assert re.search(r"(?s)00:00:00,\d+ --> .*your country", Path("talk.srt").read_text())
    assert "Paris" in Path("answers.jsonl").read_text()


def test_the_chart_is_drawn_from_the_results():
    assert draw() == (ROOT / "docs/speed.svg").read_text("utf-8")


def test_no_block_is_left_out():
    run = {*EXPECTED, "docs/shipping.md"}  # tests/stress/test_shipping.py follows that page
    assert [page for page in PAGES if blocks(page) != (blocks(page, "sh", "python") if page in run else [])] == []


def test_every_link_leads_somewhere():
    links = [
        (page, *link)
        for page in PAGES
        for link in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", (ROOT / page).read_text("utf-8"))
    ]
    assert links
    for page, link, anchor in links:
        target = (ROOT / page).parent / link if link else ROOT / page
        assert target.exists(), (page, link)
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [heading.lower().replace(",", "").replace(" ", "-") for heading in headings], (
                page,
                anchor,
            )


def test_every_public_name_is_in_the_reference():
    reference = (ROOT / "docs/api.md").read_text("utf-8")
    assert [name for name in genloop.__all__ if not (getattr(genloop, name) and f"`{name}" in reference)] == []
    for owner in (genloop.Model, genloop.Sequence, genloop.Chat, genloop.Engine):
        members = [name for name, _ in inspect.getmembers(owner) if not name.startswith("_")]
        assert [name for name in members if not re.search(rf"[`.]{name}\b", reference)] == []
