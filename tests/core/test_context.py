"""What a model's sequences share: the cache, its bindings, passes and the lock."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from safetensors.numpy import load_file, save_file

import genloop
from genloop.model import parts_of
from genloop.runtime.stage import Binding
from tests.support.helpers import assert_close, assert_fresh, copy_of, some_tokens


@pytest.fixture
def model(folder):
    """A model whose cache has not grown yet."""
    return genloop.load(folder, device="cpu")


def test_the_cache_grows_geometrically_and_is_rebound_only_then(folder, plain, monkeypatch):
    model = genloop.load(folder, device="cpu", kernels="stock")
    cache, bound, attach = parts_of(model).context.cache, [], Binding.attach_input

    def spy(binding, name, value):
        bound.append(name)
        attach(binding, name, value)

    monkeypatch.setattr(Binding, "attach_input", spy)
    tokens, seq, rows, capacities = some_tokens(model.context_length), model.sequence(), [], []
    for token in tokens:
        buffers, capacity = cache.buffers, cache.capacity
        bound.clear()
        seq.append(token)
        rows.append(seq.logits())
        if cache.capacity == capacity:
            assert cache.buffers is buffers
            assert not bound
        else:
            assert bound
            capacities.append(cache.capacity)
    assert capacities == [256, 512, 704]
    assert_close(np.stack(rows), plain.logits(tokens))


def test_growth_keeps_the_other_sequences(model, plain):
    short = model.sequence(some_tokens(20))
    short.logits()
    others = [model.sequence(some_tokens(length, length)) for length in (3, 600, 9, 9, 9)]
    for other in others:
        other.logits()
    before = parts_of(model).context.computed_tokens
    short.append(4)
    assert_fresh(short, plain)
    assert parts_of(model).context.computed_tokens == before + 1


def test_ragged_sequences_share_one_pass(model, plain):
    context, members = parts_of(model).context, [model.sequence(some_tokens(n, n)) for n in (5, 20, 1)]
    for growth in ([0, 0, 0], [1, 1, 1], [7, 1, 3]):
        for member, count in zip(members, growth, strict=True):
            member.append(some_tokens(count, len(member)))
        passes, computed = context.passes, context.computed_tokens
        assert_close(model.logits(members), [plain.logits(member.tokens)[-1] for member in members])
        assert (context.passes - passes, context.computed_tokens - computed) == (1, sum(growth) or 26)
    for member in members:
        member.rewind(2)
        member.append(9)
        assert_fresh(member, plain)


def test_a_batch_may_repeat_skip_or_be_empty(model, plain):
    a, b, c = (model.sequence(some_tokens(n, n)) for n in (4, 300, 9))
    model.logits([a, b, c])
    for member in (a, b, c):
        member.append(7)
    assert_close(model.logits([c, a, c]), [plain.logits(member.tokens)[-1] for member in (c, a, c)])
    assert_fresh(b, plain)
    assert model.logits([]).shape == (0, model.vocab_size)


@pytest.mark.parametrize("failing", [1, 2, 3])
@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
def test_an_interrupted_prefill_stops_at_once_and_goes_on(model, plain, monkeypatch, failing, error):
    seq, run, calls = model.sequence(some_tokens(650)), Binding.run, []

    def interrupted(*args):
        run(*args)  # a signal is handled when the pass returns
        calls.append(None)
        if len(calls) == failing:
            raise error

    monkeypatch.setattr(Binding, "run", interrupted)
    with pytest.raises(error):
        seq.generate()
    assert (len(calls), len(seq)) == (failing, 650)
    assert_fresh(seq, plain)
    assert parts_of(model).context.computed_tokens == 650


def test_an_interrupted_score_leaves_the_sequence(model, plain, monkeypatch):
    seq = model.sequence([5, 6])
    seq.logits()

    def interrupted(*args):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Binding, "run", interrupted)
        seq.score([7, 8, 9])
    seq.append(4)
    assert_close(seq.logits(), plain.logits([5, 6, 4])[-1])


def test_threads_do_not_disturb_each_other(model, plain):
    def work(seed):
        tokens = some_tokens(40 + 90 * seed, seed)
        seq, rows = model.sequence(tokens[:-30]), []
        for index, token in enumerate(tokens[-30:]):
            seq = seq.fork() if index % 7 == 0 else seq
            seq.append(token)
            rows.append(seq.logits())
        return tokens, rows

    with ThreadPoolExecutor(6) as pool:
        for tokens, rows in pool.map(work, range(6)):
            assert_close(rows, plain.logits(tokens)[-30:])


@pytest.mark.parametrize("use", [lambda seq: seq.generate(max_tokens=2), lambda seq: next(seq.stream())])
def test_dropped_sequences_give_their_memory_back(model, use):
    for _ in range(5):
        use(model.sequence(some_tokens(200)))
    before = psutil.Process().memory_info().rss
    for _ in range(300):
        use(model.sequence(some_tokens(200)))
    assert model.stats.cache_bytes == 0
    assert psutil.Process().memory_info().rss - before < 10 << 20  # 300 rows that were kept would be 30 MB


def test_a_model_that_overflows_names_the_position(checkpoint, tmp_path):
    path = copy_of(checkpoint, tmp_path) / "model.safetensors"
    weights = load_file(path)
    weights["model.norm.weight"][:] = 3e38
    save_file(weights, path)
    seq = genloop.load(path.parent, precision="fp32").sequence([5, 6, 7])
    with pytest.raises(genloop.NumericsError, match="position 2"):
        seq.generate()
    assert seq.tokens == (5, 6, 7)
