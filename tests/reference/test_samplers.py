"""The filters against transformers' on the same logits."""

import numpy as np
import pytest

import genloop
from tests.support.plain import log_softmax

pytestmark = pytest.mark.reference

CHAINS = [
    *([("Temperature", t)] for t in (0.3, 1.7)),
    *([("TopK", k)] for k in (1, 50, 3000, 10**6)),
    *([("TopP", p)] for p in (0.05, 0.6, 0.9)),
    *([("MinP", p)] for p in (0.001, 0.1, 1.0)),
    [("MinP", 0.1), ("Temperature", 1.5)],
    [("Temperature", 0.8), ("TopK", 400), ("TopP", 0.9), ("MinP", 0.02)],
]


def test_filters_and_probs(outside, tmp_path):
    rows = np.random.default_rng(0).normal(0, [[1], [3], [6]], (3, 9000)).astype(np.float32)
    rows[1, ::3] = -np.inf
    np.save(tmp_path / "logits.npy", rows)
    wanted = outside("warped", tmp_path / "logits.npy", CHAINS, "outside_samplers.py")
    for chain, wanted_rows in zip(CHAINS, wanted, strict=True):
        for row, wanted_row in zip(rows, wanted_rows, strict=True):
            logits = row.copy()
            for name, setting in chain:
                logits = getattr(genloop, name)(setting)(np.array([1]), logits)
            np.testing.assert_allclose(logits, wanted_row, rtol=1e-6, err_msg=str(chain))
    sampler = genloop.Sampler(0.8, top_k=400, top_p=0.9, min_p=0.02)
    np.testing.assert_allclose([sampler.probs([1], row) for row in rows], np.exp(log_softmax(wanted[-1])), rtol=1e-4)
