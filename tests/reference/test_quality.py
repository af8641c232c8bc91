"""What quantizing costs on real text."""

import itertools
import json
import shutil
from pathlib import Path

import ml_dtypes  # noqa: F401 (it lets NumPy read bfloat16)
import numpy as np
import pytest
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file, save_file

import genloop
from scripts.exports import genai_export
from tests.support.helpers import SMOL
from tests.support.quality import mean_kl, perplexity

pytestmark = [pytest.mark.reference, pytest.mark.real]

TEXT = "text/wikitext-2-test-head.txt"


def test_fp32_perplexity(smol, shared_data):
    assert perplexity(smol, shared_data / TEXT) == pytest.approx(19.35, abs=0.01)


def test_kl(smol, smol_quantized, shared_data, record_property):
    model = genloop.load(smol_quantized)
    kl = mean_kl(smol, model, shared_data / TEXT)
    record_property("kl", kl)
    record_property("perplexity", perplexity(model, shared_data / TEXT))
    assert 0 < kl <= {"int8": 0.01, "int4": 0.22}[model.precision]


def with_biased_keys(folder):
    """The 135M as a Qwen2 whose keys have outliers, in the features that rotate slowest, as Qwen2's own do."""
    source = Path(snapshot_download(SMOL, allow_patterns=["*.json", "model.safetensors"]))
    for path in source.glob("*.json"):
        shutil.copy(path, folder)
    weights = load_file(source / "model.safetensors")
    biases = {name: np.zeros((heads, 64), np.float32) for name, heads in (("q", 9), ("k", 3), ("v", 3))}
    biases["k"][:, [30, 31, 63]] = [40, 150, -60]
    biases["q"][:, [31, 63]] = [4, -4]
    for layer, name in itertools.product(range(30), biases):
        weights[f"model.layers.{layer}.self_attn.{name}_proj.bias"] = biases[name].ravel()
    save_file(weights, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"]})
    )
    return folder


@pytest.mark.parametrize(("has_outliers", "kl_with_float_attention"), [(False, 0.00382), (True, 0.00686)])
@pytest.mark.slow
def test_attention_in_integers(has_outliers, kl_with_float_attention, smol, shared_data, tmp_path, record_property):
    """The figures are those of int8 weights with a float16 cache and attention in float32, on AVX2."""
    source = with_biased_keys(tmp_path) if has_outliers else SMOL
    exact = genloop.load(source, device="cpu", precision="fp32") if has_outliers else smol
    default, small = (
        mean_kl(exact, genloop.load(source, precision="int8", kernels="native", kv_cache=kind), shared_data / TEXT)
        for kind in ("auto", "int8")
    )
    record_property("kl", (default, small))
    assert default <= kl_with_float_attention + 0.0005
    assert small <= kl_with_float_attention + 0.005


@pytest.mark.slow
def test_native_kernels_lose_no_more_than_stock_operators(smol, shared_data, record_property):
    export = genai_export(SMOL, "int4")
    native, stock = (
        mean_kl(smol, genloop.load(export, device="cpu", kernels=k), shared_data / TEXT) for k in ("native", "stock")
    )
    record_property("kl", (native, stock))
    assert native <= 1.05 * stock
