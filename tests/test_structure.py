"""Properties of the code's shape that keep it easy to follow."""

import ast
import collections
import re
import sys
from pathlib import Path

import pytest

import genloop

PACKAGE = Path(genloop.__file__).parent
SOURCES = {path.relative_to(PACKAGE).as_posix(): path.read_text("utf-8") for path in PACKAGE.rglob("*.py")}


def files_entered(action):
    entered = set()
    sys.setprofile(lambda frame, event, argument: entered.add(Path(frame.f_code.co_filename)))
    try:
        action()
    finally:
        sys.setprofile(None)
    return sorted(path.relative_to(PACKAGE).as_posix() for path in entered if path.is_relative_to(PACKAGE))


@pytest.mark.parametrize("kernels", ["auto", "stock"])
def test_a_streamed_step_enters_at_most_12_files(folder, kernels):
    model = genloop.load(folder, device="cpu", kernels=kernels)
    sampler = genloop.Sampler(top_k=20, top_p=0.9, seed=0, processors=[genloop.LogitBias({2: -100})])
    stream = model.sequence("the").stream(sampler=sampler, stop="never")
    for _ in range(3):
        next(stream)
    entered = files_entered(stream.__next__)
    assert "executor/executor.py" in entered
    assert len(entered) <= 12, entered


def test_few_places_reach_into_another_object():
    assert 0 < sum(source.count("SLF001") for source in SOURCES.values()) <= 10


def test_only_the_runtime_asks_whether_a_device_is_the_cpu():
    assert {name.partition("/")[0] for name, source in SOURCES.items() if re.search(r"\bis_cpu\b", source)} == {
        "runtime"
    }


def test_the_code_that_runs_every_model_names_none():
    """Comments may give one as an example."""
    models = re.compile("llama|gemma|qwen|phi3|mistral|granite|smol|lfm|gpt|whisper|parakeet|llava|idefics", re.I)
    for name, source in SOURCES.items():
        if name.startswith(("kv/", "executor/", "core/", "decoding/")):
            tree = ast.parse(source)
            for node in ast.walk(tree):
                if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):  # a docstring
                    node.value.value = ""
            assert not models.findall(ast.unparse(tree)), name


def test_a_class_name_means_one_thing():
    homes = collections.defaultdict(list)
    for name, source in SOURCES.items():
        for node in ast.parse(source).body:
            if isinstance(node, ast.ClassDef):
                homes[node.name.lstrip("_")].append(name)
    assert {name: files for name, files in homes.items() if len(files) > 1} == {}
