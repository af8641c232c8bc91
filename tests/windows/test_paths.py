"""Models, caches and outputs under names that cp1252 lacks, and under more than 260 characters."""

import ctypes
import shutil
from pathlib import Path

import numpy as np
import pytest

import genloop
from genloop.runtime import library
from genloop.storage.store import cache_root
from tests.support.helpers import assert_fresh, copy_of
from tests.support.recordings import encoded, heard, tone

TOKENS = [5, 6, 7]
LONG = "\\".join(["a long name for a folder " * 2 + "é"] * 6)
PLACES = {
    "accented": "{}\\Zoë's modèles",
    "outside the code page": "{}\\Łódź 日本 🎲",
    "long": "{}\\" + LONG,
    "long, with the prefix": "\\\\?\\{}\\" + LONG,  # needed unless Windows is set to allow long paths
}


@pytest.fixture(params=PLACES)
def place(request, tmp_path, monkeypatch):
    folder = Path(PLACES[request.param].format(tmp_path))
    folder.mkdir(parents=True)
    # onnxruntime resolves the cache's path, which Wine 8 cannot do beyond 260 characters.
    is_too_long = LONG in str(folder) and hasattr(ctypes.windll.ntdll, "wine_get_version")
    monkeypatch.setenv("GENLOOP_CACHE", str((tmp_path if is_too_long else folder) / "cache"))
    return folder


@pytest.mark.parametrize("kernels", ["native", "stock"])
def test_convert_load_save_and_restore(place, kernels, checkpoint, plain):
    source = copy_of(checkpoint, place)
    for path in (source, genloop.convert(source, place / "converted", precision="fp32")):
        for _ in ("cold", "warm"):
            model = genloop.load(path, device="cpu", precision="fp32", kernels=kernels)
            assert_fresh(model.sequence(TOKENS), plain)
        model.sequence(TOKENS).save(place / "saved")
        assert_fresh(model.restore(place / "saved"), plain)
    assert len(list(cache_root().glob("converted/*/contents.json"))) == 1


def test_the_kernels_load_from_there(place, folder, plain, monkeypatch):
    installed = library.choose_library("native")
    moved = library.Library(Path(shutil.copy(installed.path, place)), installed.instruction_set, installed.lanes)
    monkeypatch.setattr(library, "_open", lambda instruction_set: moved)
    model = genloop.load(folder, device="cpu", kernels="native")
    assert model.stages["decoder"].is_native
    assert_fresh(model.sequence(TOKENS), plain)


def test_audio(place):
    data = encoded(tone(), kind="FLAC")
    (place / "talk.flac").write_bytes(data)
    np.testing.assert_array_equal(heard(place / "talk.flac"), heard(data))
