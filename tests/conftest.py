import functools
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import genloop
from tests.support.helpers import SMOL
from tests.support.plain import PlainModel
from tests.support.tiny import sentencepiece_tokenizer, write_checkpoint

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["GENLOOP_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["GENLOOP_CACHE_GB"] = "1"


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """A tiny transformers folder. Copy it before changing it."""
    return write_checkpoint(tmp_path_factory.mktemp("checkpoint"))


@pytest.fixture(scope="session")
def folder(checkpoint, tmp_path_factory):
    """The tiny checkpoint, converted to fp32. Copy it before changing it."""
    return genloop.convert(checkpoint, tmp_path_factory.mktemp("fp32"), precision="fp32")


@pytest.fixture(scope="session")
def other_checkpoint(tmp_path_factory):
    """Other weights, in files of the same names and sizes as those of `checkpoint`."""
    return write_checkpoint(tmp_path_factory.mktemp("other"), seed=1)


@pytest.fixture(scope="session")
def other_folder(other_checkpoint, tmp_path_factory):
    return genloop.convert(other_checkpoint, tmp_path_factory.mktemp("other fp32"), precision="fp32")


@pytest.fixture(scope="session")
def other_plain(other_folder):
    return PlainModel(other_folder)


@pytest.fixture(scope="session")
def model(folder):
    """Like the other models here, it reuses no prefix, so one of its sequences may be another's reference."""
    return genloop.load(folder, device="cpu", prefix_reuse=False)


@pytest.fixture(scope="session")
def plain(folder):
    return PlainModel(folder)


@pytest.fixture(scope="session")
def world(checkpoint, folder, tmp_path_factory):
    """Makes each of `WORLDS` once."""
    from tests.support.worlds import WORLDS

    return functools.cache(lambda kind: WORLDS[kind](checkpoint, folder, tmp_path_factory.mktemp("world")))


@pytest.fixture(scope="session", params=["metaspace", "legacy"])
def spaced_model(request, tmp_path_factory):
    """The tiny model with each kind of SentencePiece-style tokenizer."""
    tokenizer = sentencepiece_tokenizer(legacy=request.param == "legacy")
    template = "{{ bos_token }}{% for m in messages %}{{ m.role }}:{{ m.content }}{{ eos_token }}{% endfor %}assistant:"
    source = write_checkpoint(tmp_path_factory.mktemp("spaced"), tokenizer=tokenizer, template=template)
    return genloop.load(source, device="cpu", precision="fp32", prefix_reuse=False)


@pytest.fixture(scope="session")
def smol_folder(tmp_path_factory):
    """SmolLM2-135M-Instruct in fp32, for tests marked `real`."""
    return genloop.convert(SMOL, tmp_path_factory.mktemp("smol"), precision="fp32")


@pytest.fixture(scope="session")
def smol(smol_folder):
    return genloop.load(smol_folder, device="cpu", prefix_reuse=False)


@pytest.fixture(scope="session")
def shared_data():
    path = Path(__file__).parents[2] / "shared" / "data"
    if not path.is_dir():
        pytest.skip("needs the data in ../shared")
    return path
