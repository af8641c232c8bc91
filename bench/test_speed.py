"""pytest-benchmark cases, for comparing two commits: `python scripts/test.py bench --benchmark-autosave`."""

import os

import pytest

import genloop
from genloop.bench import workloads
from genloop.bench.backend import GenloopBackend
from genloop.bench.suite import TEXT, Plan
from genloop.cli.main import DEFAULT_MODEL


@pytest.fixture(scope="module", params=["auto", "stock"])
def backend(request):
    return GenloopBackend(os.environ.get("GENLOOP_BENCH_MODEL", DEFAULT_MODEL), kernels=request.param, threads=2)


@pytest.fixture
def tokens(backend):
    return Plan(backend.model.encode(TEXT), [], [], 1).tokens


@pytest.mark.parametrize("length", [32, 512])
def test_first_token(benchmark, backend, tokens, length):
    benchmark(workloads.first_token, backend, tokens(length))
    assert len(backend.sequence) == length


@pytest.mark.parametrize("width", [1, 5])
@pytest.mark.parametrize("length", [32, 2000])
def test_step(benchmark, backend, tokens, length, width):
    backend.start(tokens(length))
    benchmark(workloads.steps, backend, length, tokens(width), width)
    assert len(backend.sequence) == length


def test_fork(benchmark, backend, tokens):
    backend.start(tokens(512))
    assert benchmark(backend.sequence.fork).tokens == backend.sequence.tokens


def test_top_p_draw(benchmark, backend, tokens):
    logits = backend.start(tokens(32))
    assert 0 <= benchmark(genloop.Sampler(top_p=0.9, seed=0), tokens(32), logits) < len(logits)
