import functools
from types import SimpleNamespace

import pytest

import genloop
from tests.support.vision import PlainVision, write_pipeline

KINDS = {
    "idefics3": {},
    "llava": {"family": "llava"},
    "idefics": {"family": "idefics"},
    "phi3v": {"family": "phi3v"},
    "phi3v of 2024": {"family": "phi3v", "of_2024": True},
    "transformers.js": {"layout": "transformers.js"},
    "mobius": {"family": "llava", "layout": "mobius"},
}


@pytest.fixture(scope="session")
def pipelines(tmp_path_factory):
    """A kind's `.folder`, `.model` and `.plain`. Copy the folder before changing it."""

    @functools.cache
    def made(kind="idefics3"):
        folder = write_pipeline(tmp_path_factory.mktemp("pipeline"), **KINDS[kind])
        plain = PlainVision(folder, KINDS[kind].get("layout", "genai"))
        return SimpleNamespace(kind=kind, folder=folder, model=genloop.load(folder, device="cpu"), plain=plain)

    return made


@pytest.fixture(params=KINDS)
def any_kind(request, pipelines):
    return pipelines(request.param)


@pytest.fixture(params=["idefics3", "idefics"])
def either(request, pipelines):
    """Features in the tokens' place, and features beside them."""
    return pipelines(request.param)


@pytest.fixture
def tiled(pipelines):
    return pipelines()


@pytest.fixture
def encoded(monkeypatch):
    """Watches a model's vision stage. The list gains the pixels of each run."""

    def watch(model):
        stage, runs = model.stages["vision"], []
        for name in ("run", "run_held"):
            run = getattr(stage, name)
            monkeypatch.setattr(stage, name, lambda feeds, run=run: runs.append(feeds["pixel_values"]) or run(feeds))
        return runs

    return watch
