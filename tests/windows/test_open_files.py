"""Windows refuses to replace or remove a file that is open, and to rename the folder that holds it."""

import os
import shutil
import subprocess
import sys
import threading

import pytest

import genloop
from genloop.storage import atomic
from tests.support.helpers import ROOT, assert_fresh, copy_of, without_wines_noise

TOKENS = [5, 6, 7]
WRITER = """
import sys, genloop
model = genloop.load(sys.argv[1], device="cpu")
sequence = model.sequence([5, 6, int(sys.argv[3])])
print("ready", flush=True)
sys.stdin.read()
for _ in range(25):
    sequence.save(sys.argv[2])
    assert len(model.restore(sys.argv[2])) == 3
"""


@pytest.mark.parametrize("kernels", ["native", "stock"])
@pytest.mark.parametrize("kind", ["checkpoint", "folder"])
def test_a_changed_model_loads_again_while_the_old_one_lives(request, kind, kernels, other_plain, plain, tmp_path):
    def load():
        return genloop.load(source, device="cpu", precision="fp32", kernels=kernels)

    source = copy_of(request.getfixturevalue(kind), tmp_path)
    old = load()
    held = set(old.stages["decoder"].weights_folder.iterdir())
    for path in source.iterdir():
        os.utime(path, (1e9, 1e9))
    touched = load()  # its files have the same content, so the entry still serves
    shutil.copytree(request.getfixturevalue(f"other_{kind}"), source, dirs_exist_ok=True)
    new = load()
    assert new.stages["decoder"].weights_folder != old.stages["decoder"].weights_folder
    assert all(path.exists() for path in held)
    shutil.rmtree(source)
    assert_fresh(old.sequence(TOKENS), plain)
    assert_fresh(touched.sequence(TOKENS), plain)
    assert_fresh(new.sequence(TOKENS), other_plain)


def test_saving_waits_for_a_reader(model, tmp_path):
    path = tmp_path / "saved"
    model.sequence([5]).save(path)
    with path.open("rb") as reader:
        threading.Timer(0.5, reader.close).start()
        model.sequence(TOKENS).save(path)
    assert list(model.restore(path).tokens) == TOKENS


def test_a_reader_that_stays_is_named_as_the_cause(model, tmp_path, monkeypatch):
    monkeypatch.setattr(atomic, "_PATIENCE", 0.1, raising=False)
    path = tmp_path / "saved"
    model.sequence([5]).save(path)
    with path.open("rb"), pytest.raises(genloop.ModelError, match="program has it open.*close"):
        model.sequence(TOKENS).save(path)
    assert list(model.restore(path).tokens) == [5]
    assert list(tmp_path.iterdir()) == [path]


def test_four_processes_save_and_restore_one_file(folder, model, plain, tmp_path):
    path = tmp_path / "saved"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    writers = [
        subprocess.Popen([sys.executable, "-c", WRITER, folder, path, str(token)], cwd=ROOT, **pipes)
        for token in range(7, 11)
    ]
    for writer in writers:
        next(line for line in writer.stdout if line.startswith(b"ready"))
    for writer in writers:
        writer.stdin.close()
    assert [(without_wines_noise(writer.stdout.read()), writer.wait()) for writer in writers] == [("", 0)] * 4
    assert_fresh(model.restore(path), plain)
    assert list(tmp_path.iterdir()) == [path]


def test_a_new_folder_gets_its_name_once_a_virus_scanner_lets_go(checkpoint, plain, tmp_path, monkeypatch):
    """Wine renames a folder with open files, so the refusal is simulated."""
    refused = []

    def refusing(real):
        def rename(source, target):
            if os.path.isdir(source) and source not in refused:  # noqa: PTH112
                refused.append(source)
                raise OSError(None, "Access is denied", str(source), 5)
            real(source, target)

        return rename

    for name in ("rename", "replace"):
        monkeypatch.setattr(os, name, refusing(getattr(os, name)))
    converted = genloop.convert(checkpoint, tmp_path / "converted", precision="fp32")
    assert len(refused) == 1
    assert_fresh(genloop.load(converted, device="cpu").sequence(TOKENS), plain)
    assert len(refused) > 1
