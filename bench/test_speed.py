"""pytest-benchmark cases, for comparing two commits: `python scripts/test.py bench --benchmark-autosave`."""

import os

import pytest

import genloop
from genloop.bench import workloads
from genloop.bench.command import DEFAULT_MODEL
from genloop.bench.runner import GenloopRunner
from genloop.bench.suite import TEXT, Plan


@pytest.fixture(scope="module", params=["auto", "stock"])
def runner(request):
    return GenloopRunner(os.environ.get("GENLOOP_BENCH_MODEL", DEFAULT_MODEL), kernels=request.param, threads=2)


@pytest.fixture
def tokens(runner):
    return Plan(runner.model.encode(TEXT), [], [], 1).tokens


@pytest.mark.parametrize("length", [32, 512])
def test_first_token(benchmark, runner, tokens, length):
    benchmark(workloads.first_token, runner, tokens(length))
    assert len(runner.sequence) == length


@pytest.mark.parametrize("width", [1, 5])
@pytest.mark.parametrize("length", [32, 2000])
def test_step(benchmark, runner, tokens, length, width):
    runner.start(tokens(length))
    benchmark(workloads.steps, runner, length, tokens(width), width)
    assert len(runner.sequence) == length


def test_fork(benchmark, runner, tokens):
    runner.start(tokens(512))
    assert benchmark(runner.sequence.fork).tokens == runner.sequence.tokens


def test_top_p_draw(benchmark, runner, tokens):
    logits = runner.start(tokens(32))
    assert 0 <= benchmark(genloop.Sampler(top_p=0.9, seed=0), tokens(32), logits) < len(logits)
