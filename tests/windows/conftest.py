"""What differs on Windows. `python3 scripts/wine.py` runs these tests on Linux."""

import sys

import pytest

import genloop
from tests.support.tiny import write_checkpoint

collect_ignore_glob = [] if sys.platform == "win32" else ["test_*"]


@pytest.fixture(scope="session")
def newer(tmp_path_factory):
    """Other weights, in files of the same names and sizes as those of `checkpoint` and `folder`."""
    checkpoint = write_checkpoint(tmp_path_factory.mktemp("newer"), seed=1)
    folder = genloop.convert(checkpoint, tmp_path_factory.mktemp("newer fp32"), precision="fp32")
    return {"checkpoint": checkpoint, "folder": folder}
