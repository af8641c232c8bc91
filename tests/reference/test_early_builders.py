"""Phi-3 as onnxruntime-genai's builders of 2024 and 2025 export it, against transformers."""

import shutil

import numpy as np
import pytest

import genloop
from genloop.executor.cache_placement import Route
from genloop.model import parts_of
from tests.support import early_builders
from tests.support.directml import Machine
from tests.support.early_graphs import assert_fast, walk_across
from tests.support.helpers import copy_of

EXPORTS = [
    (version, provider, precision)
    for version, providers in early_builders.PROVIDERS.items()
    for provider in providers
    for precision in ("int4", "fp32" if provider == "cpu" else "fp16")
]
# Each model's context, and the lengths at which a window begins or the tables change.
MODELS = {"4k": (4096, [2047]), "128k": (131072, [4096]), "narrow": (131072, [24, 64])}
# A row's root-mean-square error, as a share of the logits' spread: the most for the mean of many rows, and for any one
# of up to 131,072. The weights are exact, so this is the rounding of fp16's tables, and of int4's activations to int8.
MEAN = {"fp32": 1e-5, "fp16": 1e-3, "int4": 0.03}
WORST = {"fp32": 1e-4, "fp16": 1e-2, "int4": 0.15}
STOCK_MEAN = MEAN | {"fp16": 2e-3}  # onnxruntime also rounds activations to fp16: a plain run of the file has 1.3e-3

pytestmark = [pytest.mark.early_builders, pytest.mark.parametrize(("version", "provider", "precision"), EXPORTS)]


def export(version, provider, name, precision):
    return early_builders.exports(version) / f"{provider}-{name}-{precision}"


def compare(model, name, precision, record_property, mean=MEAN):
    """Every row of the context that transformers has run, and a walk across each edge within it."""
    tokens, rows = (np.load(early_builders.checkpoints() / f"{name}-{kind}.npy") for kind in ("tokens", "logits"))
    tokens, rows = tokens[: model.context_length].tolist(), rows[: model.context_length]
    spread = rows.std()

    def check(got, want):
        errors = np.sqrt(np.mean((got - want) ** 2, axis=-1)) / spread
        assert errors.max() <= WORST[precision]
        return errors

    errors = check(model.sequence(tokens).logits(last=len(tokens)), rows)
    record_property("errors", [errors.mean(), errors.max()])
    assert errors.mean() <= mean[precision]
    for edge in MODELS[name][1]:
        walk_across(model, min(edge, len(tokens) - 10), tokens, rows, check)


# onnxruntime computes the scores outside a window too, which takes minutes over all of "narrow".
@pytest.mark.parametrize(
    ("name", "kernels"), [*((name, "auto") for name in MODELS), ("4k", "stock"), ("128k", "stock")]
)
def test_with_config_json(version, provider, precision, name, kernels, tmp_path, record_property):
    folder = copy_of(export(version, provider, name, precision), tmp_path)
    shutil.copy(early_builders.checkpoints() / name / "config.json", folder)
    if (version, name) == ("0.2.0rc4", "narrow"):  # for grouped heads it drops nodes, and onnxruntime refuses it too
        with pytest.raises(genloop.ModelError, match="no node that computes"):
            genloop.load(folder, device="cpu")
        return
    model = genloop.load(folder, device="cpu", kernels=kernels)
    assert model.context_length == MODELS[name][0]
    assert_fast(model, kernels)
    compare(model, name, precision, record_property, STOCK_MEAN if kernels == "stock" else MEAN)


@pytest.mark.parametrize("name", ["4k", "128k"])
def test_as_the_builder_leaves_it(version, provider, precision, name, record_property):
    folder = export(version, provider, name, precision)
    if (version, provider, name) == ("0.4.0", "dml", "128k"):
        with pytest.raises(genloop.ModelError, match=r"only the rotary tables for long.*Copy the config\.json"):
            genloop.load(folder, device="cpu")
        return
    model = genloop.load(folder, device="cpu")
    assert model.context_length == (2047 if name == "4k" and version != "0.7.1" else MODELS[name][0])
    assert_fast(model, "auto")
    compare(model, name, precision, record_property)


@pytest.mark.parametrize("name", ["4k", "128k"])
def test_on_the_directml_stand_in(version, provider, precision, name, tmp_path, monkeypatch, record_property):
    Machine().install(monkeypatch)
    folder = copy_of(export(version, provider, name, precision), tmp_path)
    shutil.copy(early_builders.checkpoints() / name / "config.json", folder)
    model = genloop.load(folder, device="dml")
    assert model.context_length == (2047 if name == "4k" else MODELS[name][0])
    assert parts_of(model).context.route is Route.CAPTURED
    compare(model, name, precision, record_property, STOCK_MEAN)
