"""What quantizing costs on real text."""

import pytest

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


def test_native_kernels_lose_no_more_than_stock_operators(smol, shared_data, record_property):
    export = genai_export(SMOL, "int4")
    native, stock = (
        mean_kl(smol, genloop.load(export, device="cpu", kernels=k), shared_data / TEXT) for k in ("native", "stock")
    )
    record_property("kl", (native, stock))
    assert native <= 1.05 * stock
