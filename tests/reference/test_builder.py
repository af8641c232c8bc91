"""onnxruntime-genai's exports of SmolLM3, Granite, Gemma and yarn rope, and mobius's of layers that share a cache."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest

import genloop
from genloop.model import parts_of
from scripts import environments, exports
from tests.support.helpers import assert_close, copy_of, edit_json, some_tokens
from tests.support.machine import run_machine
from tests.support.plain import PlainModel, divergence
from tests.support.tiny import byte_level_tokenizer

pytestmark = pytest.mark.reference

TOKENS, SCRIPT = some_tokens(150), Path(__file__).with_name("outside_builder.py")
YARNS = ["yarn", "smooth_yarn", "smollm3_yarn", "ministral_yarn"]
MODELS = ["smollm3", "granite", "granite4", *YARNS, "gemma3", "gemma4", "gemma4_shared"]


@pytest.fixture(scope="module")
def made():
    def make(folder):
        np.save(folder / "tokens.npy", TOKENS)
        byte_level_tokenizer().save(str(folder / "tokenizer.json"))
        done = subprocess.run([environments.reference(), SCRIPT, folder], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-4000:]

    return exports.made_once("builder", SCRIPT, make)


def plain_model(folder, parent):
    """Without the ring buffers of Gemma's local layers, which cannot begin empty."""
    copy = copy_of(folder, parent, "plain")
    model = ir.load(copy / "model.onnx")
    for node in model.graph:
        node.attributes.pop("sliding_window_cache", None)
    ir.save(model, copy / "model.onnx")
    return PlainModel(copy)


def with_config(made, name, parent):
    folder = copy_of(made / f"{name}-fp32", parent)
    shutil.copy(made / name / "config.json", folder)
    return folder


@pytest.mark.parametrize("kernels", ["native", "stock"])
@pytest.mark.parametrize("name", MODELS)
def test_logits(made, name, kernels, tmp_path):
    """Steps, a rewind, a fork, a batch of unequal lengths, and a saved sequence."""
    folder = with_config(made, name, tmp_path) if name in YARNS else made / f"{name}-fp32"
    model = genloop.load(folder, device="cpu", kernels=kernels)
    want = np.load(made / f"{name}.npz")["logits"]
    assert parts_of(model).decoder.has_blocks == (kernels == "native")
    assert parts_of(model).decoder.prepared.obstacle is None
    sequence = model.sequence(TOKENS[:60])
    for token in TOKENS[60:70]:
        sequence.append(token)
        assert_close(sequence.logits(), want[len(sequence) - 1])
    fork = sequence.fork()
    fork.append(TOKENS[70:])
    sequence.rewind(to=14)
    sequence.append(TOKENS[14:17])
    assert_close(model.logits([sequence, fork]), want[[16, -1]])
    fork.save(tmp_path / "saved")
    assert_close(model.restore(tmp_path / "saved").logits(last=4), want[-4:])
    assert_close(model.sequence(TOKENS).logits(last=len(TOKENS)), want)


@pytest.mark.parametrize("name", ["smollm3", "granite", "granite4", "gemma3"])
def test_int4_is_one_chain(made, name):
    decoder = parts_of(genloop.load(made / f"{name}-int4", device="cpu", kernels="native")).decoder
    *lookup, last = (node.op_type for node in ir.load(decoder.prepared.graph).graph)
    assert last == "Chain"
    assert set(lookup) <= {"Gather", "GatherBlockQuantized", "Constant", "Mul"}
    assert decoder.prepared.invariant


@pytest.mark.parametrize("name", ["smollm3", "granite", "granite4", "gemma3", "gemma4"])
def test_int4_is_close_to_a_plain_run(made, name, tmp_path):
    model = genloop.load(made / f"{name}-int4", device="cpu", kernels="native")
    want = plain_model(made / f"{name}-int4", tmp_path).logits(TOKENS)
    assert divergence(want, model.sequence(TOKENS).logits(last=len(TOKENS))) < 0.01


@pytest.mark.parametrize("kernels", ["native", "stock"])
@pytest.mark.parametrize("name", ["gemma4", "gemma4_shared"])
def test_the_state_machine(made, name, kernels, tmp_path):
    folder = made / f"{name}-fp32"
    options = {"device": "cpu", "kernels": kernels, "prefix_reuse": True}
    run_machine(lambda: genloop.load(folder, **options), plain_model(folder, tmp_path).logits, 1e-3, examples=2)


@pytest.mark.parametrize("name", [*YARNS, "gemma3"])
def test_only_wrong_tables_are_replaced(made, name, tmp_path, caplog):
    folder = with_config(made, name, tmp_path)
    want = np.load(made / f"{name}.npz")["logits"]
    is_wrong = np.abs(plain_model(folder, tmp_path).logits(TOKENS) - want).max() > 0.1
    assert is_wrong == (name not in ("smooth_yarn", "gemma3"))
    rewrites = parts_of(genloop.load(folder, device="cpu")).decoder.prepared.rewrites
    assert ("stretched rope tables" in rewrites) == is_wrong
    assert caplog.messages == (["The graph limits the context to 256 tokens."] if name == "ministral_yarn" else [])


@pytest.mark.parametrize("name", ["yarn", "ministral_yarn"])
def test_yarn_without_its_config_is_refused(made, name):
    with pytest.raises(genloop.ModelError, match="yarn rope.*Copy the config.json"):
        genloop.load(made / f"{name}-fp32", device="cpu")


def test_the_config_of_another_rope_is_refused(made, tmp_path):
    folder = with_config(made, "yarn", tmp_path)
    edit_json(folder / "config.json", lambda config: config["rope_parameters"].update(rope_theta=5e5))
    with pytest.raises(genloop.ModelError, match="not those of the rope in its config.json"):
        genloop.load(folder, device="cpu")
