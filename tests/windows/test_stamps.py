"""`st_ctime` is the creation time on Windows, so `os.stat` cannot tell a file from one of the same size and date."""

import os

import pytest

import genloop
from genloop.storage.watching import stamp
from tests.support.helpers import assert_fresh, copy_of

TOKENS = [5, 6, 7]


@pytest.mark.parametrize("how", ["overwritten", "replaced"])
@pytest.mark.parametrize("kind", ["checkpoint", "folder"])
def test_new_weights_of_the_same_size_and_date(request, kind, how, other_plain, plain, tmp_path):
    source = copy_of(request.getfixturevalue(kind), tmp_path)
    assert_fresh(genloop.load(source, device="cpu", precision="fp32").sequence(TOKENS), plain)
    for path in list(source.iterdir()):
        before = path.stat()
        written = path if how == "overwritten" else tmp_path / "download"
        written.write_bytes((request.getfixturevalue(f"other_{kind}") / path.name).read_bytes())
        os.utime(written, ns=(before.st_atime_ns, before.st_mtime_ns))
        if how == "replaced":
            written.replace(path)
        assert (path.stat().st_size, path.stat().st_mtime_ns) == (before.st_size, before.st_mtime_ns)
    assert_fresh(genloop.load(source, device="cpu", precision="fp32").sequence(TOKENS), other_plain)


def test_reading_leaves_a_stamp_as_it_is(tmp_path):
    path = tmp_path / "poids 日本"
    assert stamp(path) is None
    path.write_bytes(b"weights")
    before = stamp(path)
    with path.open("rb+") as file:
        file.read()
        assert stamp(path) == before
    assert stamp(path) == before
    assert before[0] == 7


def test_a_stamp_does_not_depend_on_how_the_file_is_named(tmp_path):
    path = tmp_path / "weights"
    path.touch()
    assert stamp(path) == stamp(tmp_path / "WEIGHTS") == stamp(type(path)(f"\\\\?\\{path}"))
