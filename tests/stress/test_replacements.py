"""Files replaced at random moments, under a loading or a loaded model: that load's logits, or a ModelError."""

import collections
import contextlib
import random
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import genloop
from tests.stress.support import SEED, scaled
from tests.support import kinds
from tests.support.helpers import copy_of, some_tokens
from tests.support.plain import PlainModel
from tests.support.tiny import write_checkpoint

TOKENS = some_tokens(40)
Version = collections.namedtuple("Version", "checkpoint export logits adapted_logits")


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    """Two models of one shape, and an adapter that fits both."""
    root, found = tmp_path_factory.mktemp("versions"), []
    for seed in (0, 1):
        checkpoint = write_checkpoint(root / f"checkpoint {seed}", seed=seed)
        # The norms lie in the graph, and only one file is to differ.
        weights = load_file(checkpoint / "model.safetensors")
        norms = {name: np.ones_like(weight) for name, weight in weights.items() if weight.ndim == 1}
        save_file(weights | norms, checkpoint / "model.safetensors")
        adapter = kinds.write_adapter(root / f"adapter {seed}", checkpoint, ["q_proj", "v_proj"])
        export = genloop.convert(checkpoint, root / f"export {seed}", precision="fp32")
        merged = genloop.convert(adapter / "merged", root / f"merged {seed}", precision="fp32")
        logits = [PlainModel(folder).logits(TOKENS)[-1] for folder in (export, merged)]
        found.append(Version(checkpoint, export, *logits))
    return found, adapter


def replace(source, target, in_place):
    if in_place:  # as cp does, which first truncates it
        shutil.copyfile(source, target)
    else:
        shutil.copyfile(source, target.with_name(".new"))
        target.with_name(".new").replace(target)


@contextlib.contextmanager
def after(seconds, action, *arguments):
    """Runs `action` in another thread that far into the block, or else at its end."""
    over = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        done = pool.submit(lambda: (over.wait(seconds), action(*arguments)))
        try:
            yield
        finally:
            over.set()
            done.result()


def is_close(got, want):
    return np.allclose(got, want, rtol=0, atol=1e-3)


@pytest.mark.parametrize("kernels", ["stock", "native"])
@pytest.mark.parametrize("kind", ["checkpoint", "export"])
def test_replaced_weights(versions, tmp_path, kind, kernels):
    (versions, adapter), rng, counts = versions, random.Random(SEED), collections.Counter()
    source = copy_of(getattr(versions[0], kind), tmp_path)
    (source / "genloop.json").unlink(missing_ok=True)  # it names the checkpoint
    name = "model.safetensors" if kind == "checkpoint" else "model.onnx.data"
    owners = []
    for index, version in enumerate(versions):
        whole = copy_of(source, tmp_path, f"whole {index}")
        shutil.copyfile(getattr(version, kind) / name, whole / name)
        owners.append(genloop.load(whole, device="cpu", precision="fp32", kernels=kernels))

    def load():
        return genloop.load(source, device="cpu", precision="fp32", kernels=kernels)

    def use(model):
        logits = model.sequence(TOKENS).logits()
        (index,) = (index for index, version in enumerate(versions) if is_close(logits, version.logits))
        counts[f"loads of model {index}"] += 1
        with contextlib.suppress(genloop.ModelError):  # rebuilds what the first load uses
            load()
        assert is_close(model.sequence(TOKENS).logits(), versions[index].logits)
        with contextlib.suppress(genloop.ModelError):
            assert is_close(model.sequence(TOKENS, adapter=adapter).logits(), versions[index].adapted_logits)
            counts["adapters"] += 1
        model.sequence(TOKENS).save(tmp_path / "saved")
        return index

    seconds = 60  # how long the last whole turn took
    for turn in range(1, scaled(40) + 1):
        newer = getattr(versions[turn % 2], kind) / name
        start = time.monotonic()
        try:
            with after(rng.uniform(0, 1.5 * seconds), replace, newer, source / name, rng.random() < 0.5):
                index = use(load())
        except genloop.ModelError:
            counts["refusals"] += 1
            continue
        assert is_close(owners[index].restore(tmp_path / "saved").logits(), versions[index].logits)
        with pytest.raises(genloop.ModelError, match="another model"):
            owners[1 - index].restore(tmp_path / "saved")
        counts["saves"] += 1
        seconds = time.monotonic() - start
    assert counts["saves"] and counts["adapters"]
    for version in versions:  # nothing is poisoned
        replace(getattr(version, kind) / name, source / name, in_place=True)
        assert is_close(load().sequence(TOKENS).logits(), version.logits)
    print(dict(counts))
