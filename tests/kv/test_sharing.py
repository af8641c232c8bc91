"""Forks and prompts share what is cached. The reference is a plain session, or a model that reuses nothing."""

import gc
import subprocess
import sys

import numpy as np
import psutil
import pytest

import genloop
from genloop.kv import cache
from genloop.kv.blocks import BLOCK
from genloop.model import parts_of
from genloop.runtime import pages
from genloop.sequence import state_of
from tests.support.helpers import assert_fresh, some_tokens
from tests.support.interrupts import traced
from tests.support.plain import PlainModel
from tests.support.tiny import write_checkpoint

PROMPT = some_tokens(311)


def load(folder, kernels="native", **options):
    return genloop.load(folder, device="cpu", kernels=kernels, **options)


def block_bytes(model):
    return BLOCK * parts_of(model).context.cache.bytes_per_token


def read(model, tokens):
    sequence = model.sequence(tokens)
    sequence.logits()
    return sequence


def test_a_fork_takes_no_memory_until_it_goes_on_and_then_one_block(folder, plain):
    model = load(folder)
    origin = read(model, PROMPT)
    assert model.stats.cache_bytes == 5 * block_bytes(model)
    forks = [origin.fork() for _ in range(10)]
    assert model.stats.cache_bytes == 5 * block_bytes(model)
    for token, fork in enumerate(forks):
        fork.append([token + 3, 7])
        assert_fresh(fork, plain)
    assert model.stats.cache_bytes == 15 * block_bytes(model)
    origin.append(9)
    assert_fresh(origin, plain)
    assert model.stats.tokens_computed == 311 + 10 * 2 + 1


def test_a_step_does_not_write_into_a_block_that_has_been_shared_since_the_last(folder, plain):
    model = load(folder)
    origin = read(model, PROMPT[:70])
    origin.generate(3, min_tokens=3)
    fork = origin.fork()
    origin.rewind(4)
    origin.append(5)
    origin.logits()
    fork.append(6)
    assert_fresh(fork, plain)


def test_a_step_does_not_read_a_block_that_its_sequence_has_replaced_since_the_last(folder, plain):
    model = load(folder)
    origin = read(model, PROMPT[:BLOCK])
    fork = origin.fork()
    origin.generate(3, min_tokens=3)
    origin.logits(last=10)  # writes to the first block, and so copies it
    fork.set_tokens(PROMPT[BLOCK : 2 * BLOCK])
    fork.logits()
    origin.append(5)
    assert_fresh(origin, plain)


@pytest.mark.parametrize("kernels", ["native", "stock"])
@pytest.mark.parametrize("fate", ["open", "closed", "dropped"])
def test_a_prompt_starts_from_anothers_prefix(folder, plain, kernels, fate):
    model = load(folder, kernels, prefix_reuse=True)
    first = read(model, [*PROMPT, 5, 5])
    if fate == "closed":
        first.close()
    if fate == "dropped":
        del first
    second = model.sequence([*PROMPT, 6, 7, 8])
    assert_fresh(second, plain)
    assert (model.stats.tokens_computed, model.stats.tokens_reused) == (313 + 3, 311)


def test_a_closed_prefix_serves_a_prompt_of_another_tier(tmp_path):
    source = write_checkpoint(tmp_path / "source", max_position_embeddings=2048)
    folder = genloop.convert(source, tmp_path / "model", precision="fp32")
    model = load(folder, "stock", prefix_reuse=True)
    tokens = some_tokens(1100)
    read(model, tokens).close()
    assert_fresh(model.sequence(tokens[:1000]), PlainModel(folder))
    assert model.stats.tokens_reused == 999


def test_chats_compute_their_system_prompt_once(folder):
    model = load(folder)
    chats = [genloop.Chat(model, system="Be brief and kind. " * 12) for _ in range(3)]
    counts = [chat.send(f"{number}?", max_tokens=1).stats.prompt_tokens for number, chat in enumerate(chats)]
    assert counts[0] > 100
    assert max(counts[1:]) < 25


@pytest.mark.parametrize(("kernels", "prefix_reuse"), [("native", "auto"), ("native", False), ("stock", "auto")])
def test_forks_of_an_unread_prompt_compute_it_once(folder, plain, kernels, prefix_reuse):
    model = load(folder, kernels, prefix_reuse=prefix_reuse)
    origin = model.sequence(PROMPT)
    for token, fork in enumerate([origin.fork() for _ in range(4)]):
        fork.append(token + 3)
        assert_fresh(fork, plain)
    assert model.stats.tokens_computed == 311 + 4


def test_sequences_in_one_batch_compute_their_common_prefixes_once(folder, plain):
    model = load(folder)
    middles = [some_tokens(50, 1), some_tokens(50, 2)]
    prompts = [[*PROMPT[:100], *middle, ending, 4] for middle in middles for ending in (5, 6, 7)]
    logits = model.logits([model.sequence(prompt) for prompt in prompts])
    np.testing.assert_allclose(logits, [plain.logits(prompt)[-1] for prompt in prompts], rtol=0, atol=1e-3)
    assert model.stats.tokens_computed == 100 + 2 * 50 + 6 * 2


def test_only_a_restored_sequence_and_its_forks_trust_its_file(folder, tmp_path):
    read(load(folder), PROMPT).save(tmp_path / "saved")
    model = load(folder)
    restored = model.restore(tmp_path / "saved")
    restored.fork().logits()
    restored.logits()
    assert model.stats.tokens_computed < 32
    for _ in ("open", "closed"):
        before = model.stats.tokens_computed
        with read(model, PROMPT):
            assert model.stats.tokens_computed - before == 311
        parts_of(model).context.trim()
        restored.close()


def test_a_hit_compares_tokens_even_if_digests_collide(folder):
    digests = state_of(load(folder).sequence([1])).conditioning.digests
    assert (digests.keys(np.array([4, 5]), group=1) != digests.keys(np.array([5, 4]))).all()


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """A model whose cache has 32 KiB a token."""
    shape = {"num_attention_heads": 16, "num_key_value_heads": 16, "head_dim": 128, "max_position_embeddings": 8192}
    source = write_checkpoint(tmp_path_factory.mktemp("wide"), **shape)
    return genloop.convert(source, tmp_path_factory.mktemp("converted"), precision="fp32")


@pytest.mark.parametrize("kernels", ["native", "stock"])
@pytest.mark.parametrize("politely", [True, False])
def test_memory_past_the_reserve_goes_back_to_the_system(wide, kernels, politely, monkeypatch):
    monkeypatch.setattr(cache, "_RESERVE_BYTES", 0)
    monkeypatch.setattr(cache, "_RESERVE_TOKENS", 320)
    model = load(wide, kernels)
    per_token = parts_of(model).context.cache.bytes_per_token
    origin = read(model, some_tokens(100))
    forks = [origin.fork() for _ in range(30)]
    for seed, fork in enumerate(forks):
        fork.append(some_tokens(92, seed + 1))
        fork.logits()
    full = psutil.Process().memory_info().rss
    while forks:
        fork = forks.pop()
        if politely:
            fork.close()
    del fork
    gc.collect()
    assert model.stats.cache_bytes <= 128 * per_token
    assert full - psutil.Process().memory_info().rss > 0.9 * (30 * 128 - 320) * per_token


def test_the_reserve_keeps_the_most_recently_used_prefixes(folder, monkeypatch):
    monkeypatch.setattr(cache, "_RESERVE_BYTES", 0)
    monkeypatch.setattr(cache, "_RESERVE_TOKENS", 5 * BLOCK)  # four blocks of prefixes
    model = load(folder)
    prompts = [[seed + 3, *some_tokens(127, seed)] for seed in range(3)]

    def computed(prompt):
        before = model.stats.tokens_computed
        read(model, prompt).close()
        return model.stats.tokens_computed - before

    assert [computed(prompts[index]) for index in (0, 1, 0, 2, 0, 1)] == [128, 128, 1, 128, 1, 128]


@pytest.mark.parametrize("limit", ["addresses", "commit"])
def test_when_memory_runs_out_the_error_names_the_size_and_all_stay_usable(folder, plain, limit, monkeypatch):
    model = load(folder)
    size = block_bytes(model)
    if limit == "addresses":
        monkeypatch.setattr(pages, "largest_reservation", lambda: 8 * size)
    else:
        commit = pages.ReservedBuffer.commit

        def refuse_past_eight(buffer, index):
            if index >= 8:
                raise MemoryError
            commit(buffer, index)

        monkeypatch.setattr(pages.ReservedBuffer, "commit", refuse_past_eight)
    read(model, some_tokens(120, 9)).close()  # its blocks are given up first
    first = read(model, PROMPT)
    second = model.sequence([3, *some_tokens(300, 1)])
    with pytest.raises(genloop.DeviceError, match=rf"Out of memory on cpu: {9 * size / 2**20:.1f} MiB"):
        second.logits()
    second.rewind(to=100)
    assert_fresh(second, plain)
    first.append(4)
    assert_fresh(first, plain)
    first.close()
    second.append(some_tokens(200, 2))
    assert_fresh(second, plain)


def test_no_block_is_lost_or_freed_twice_after_an_interrupt(folder, plain):
    model = load(folder, threads=1)
    origin = read(model, PROMPT[:150])

    def work():
        with origin.fork() as fork:
            fork.append(some_tokens(50, 1))
            fork.logits()
        read(model, [*PROMPT[:100], 3, 4])

    work()
    for stop in range(1, traced(work), 23):
        traced(work, stop)
    gc.collect()
    parts_of(model).context.trim()
    assert parts_of(model).context.cache._pool.committed_count == 3
    origin.append(5)
    assert_fresh(origin, plain)


@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space")
@pytest.mark.parametrize("kernels", ["native", "stock"])
def test_a_long_sequence_does_not_size_the_short_ones(tmp_path, kernels):
    """128 rows of 8,192 positions would be 4 GiB of addresses."""
    shape = {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 64, "max_position_embeddings": 8192}
    program = f"""
import resource, psutil, genloop
model = genloop.load({str(write_checkpoint(tmp_path, **shape))!r}, precision="fp32", kernels={kernels!r}, threads=1)
limit = psutil.Process().memory_info().vms + (1 << 30)
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
sequences = [model.sequence([5, 6] * 2050), *(model.sequence([7, index]) for index in range(128))]
print(model.logits(sequences).shape[0])
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "129\n"
