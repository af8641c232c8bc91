import copy
import gc
import threading

import numpy as np
import psutil
import pytest
from safetensors.numpy import load_file, save_file

import genloop
from genloop.executor import cache_pools
from genloop.kv import cache
from genloop.model import parts_of
from genloop.runtime.device import Device
from tests.support.helpers import assert_fresh, copy_of, some_tokens
from tests.support.machine import run_machine
from tests.support.tiny import write_checkpoint

PROMPTS = [some_tokens(length, length) for length in (5, 20, 1, 300, 33, 8, 130)]


@pytest.fixture(params=["native", "stock"])
def model(folder, request):
    return genloop.load(folder, device="cpu", kernels=request.param, prefix_reuse=True)


@pytest.fixture
def alone(model, folder):
    """The reference, which shares no cache with `model` or among its own sequences."""
    return genloop.load(folder, device="cpu", kernels=model.kernels, prefix_reuse=False)


def finish(engine):
    return list(engine.run())


@pytest.mark.parametrize("max_batch", [1, 3, 8])
def test_generate_gives_each_prompt_its_run_alone(model, alone, max_batch):
    sampler = genloop.Sampler(seed=5, top_p=0.9)
    options = {"max_tokens": 12, "stop": "e", "drafter": genloop.PromptLookup()}
    got = model.generate([*PROMPTS, "text", PROMPTS[0]], max_batch=max_batch, sampler=sampler, **options)
    for index, prompt in enumerate([*PROMPTS, "text", PROMPTS[0]]):
        want = alone.sequence(prompt).generate(sampler=sampler.spawn(index), **options)
        assert (got[index].tokens, got[index].text, got[index].finish_reason) == (
            want.tokens,
            want.text,
            want.finish_reason,
        )
        assert got[index].logprobs == pytest.approx(want.logprobs, abs=1e-3)
    assert got[0].tokens != got[-1].tokens
    assert model.generate([]) == []


def test_each_request_has_its_own_options_and_may_continue_a_sequence(model, alone, plain):
    def options():
        return [
            {"max_tokens": 0},
            {"max_tokens": 9, "min_tokens": 9, "sampler": genloop.Sampler(seed=1)},
            {"constraint": genloop.Choice(["yes indeed", "no"])},
            {"max_tokens": 7, "drafter": genloop.DraftModel(model), "draft_tokens": 3},
        ]

    engine, sequences = genloop.Engine(model), [model.sequence(prompt) for prompt in PROMPTS[:4]]
    requests = [engine.submit(sequence, **own) for sequence, own in zip(sequences, options(), strict=True)]
    progress = finish(engine)
    for prompt, sequence, request, own in zip(PROMPTS, sequences, requests, options(), strict=False):
        want = alone.sequence(prompt).generate(**own)
        assert (request.result.tokens, request.result.parsed, request.text) == (want.tokens, want.parsed, want.text)
        assert tuple(each.step.token for each in progress if each.request is request) == want.tokens
        assert sequence.tokens == (*prompt, *want.tokens)
        sequence.rewind(1)
        sequence.append([4, 5])
        assert_fresh(sequence, plain)


def test_a_long_prompt_is_read_between_the_steps_of_others(model):
    engine = genloop.Engine(model)
    short = engine.submit(PROMPTS[0], min_tokens=30, max_tokens=30)
    engine.step()
    long = engine.submit(some_tokens(600), max_tokens=1)
    while not long.done:
        before = parts_of(model).context.computed_tokens, parts_of(model).context.passes
        assert short in [each.request for each in engine.step()]
        assert parts_of(model).context.computed_tokens - before[0] <= 97
        assert parts_of(model).context.passes - before[1] == 1
    assert len(short.steps) == 8


@pytest.mark.parametrize("cause", ["sampler", "drafter", "changed", "closed"])
def test_a_request_fails_alone(model, alone, cause):
    def fail(*arguments):
        raise StopIteration("mine")

    engine, sequence = genloop.Engine(model), model.sequence(PROMPTS[0])
    options = {"sampler": {"sampler": fail}, "drafter": {"drafter": type("D", (), {"propose": fail})()}}.get(cause, {})
    bad, good = engine.submit(sequence, **options), engine.submit(PROMPTS[1], max_tokens=6)
    engine.step()
    {"changed": lambda: sequence.append(5), "closed": sequence.close}.get(cause, dict)()
    finish(engine)
    assert (bad.done, bad.result) == (True, None)
    assert isinstance(bad.error, StopIteration if options else genloop.InputError)
    assert good.result.tokens == alone.sequence(PROMPTS[1]).generate(6).tokens


def test_nan_in_one_prompt_spares_the_others(checkpoint, tmp_path):
    source = copy_of(checkpoint, tmp_path)
    weights = load_file(source / "model.safetensors")
    weights["model.embed_tokens.weight"][290] = 0
    save_file(weights, source / "model.safetensors")
    folder = genloop.convert(source, tmp_path / "out", precision="fp32")
    data = np.memmap(folder / "model.onnx.data", np.float32)
    at = data.tobytes().find(weights["model.embed_tokens.weight"][291].tobytes()) // 4
    data[at - 1] = np.nan
    data.flush()
    model = genloop.load(folder, device="cpu")
    with pytest.raises(genloop.NumericsError) as caught:
        model.generate([PROMPTS[0], [5, 290, 6], PROMPTS[3]], max_tokens=3)
    want = [model.sequence(prompt).generate(3).tokens for prompt in (PROMPTS[0], PROMPTS[3])]
    assert [result and result.tokens for result in caught.value.results] == [want[0], None, want[1]]


def test_cancelling_and_ctrl_c_keep_what_was_chosen(model, alone):
    calls = []

    def interrupted_once(tokens, logits):
        calls.append(None)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return logits.argmax()

    engine = genloop.Engine(model, max_batch=2)
    first, second, third = (engine.submit(prompt, max_tokens=8, sampler=interrupted_once) for prompt in PROMPTS[:3])
    engine.cancel(third)
    with pytest.raises(KeyboardInterrupt):
        finish(engine)
    engine.cancel(first)
    engine.cancel(first)
    finish(engine)
    assert [(each.cancelled, len(each.steps)) for each in (first, second, third)] == [(True, 1), (False, 8), (True, 0)]
    assert second.result.tokens == alone.sequence(PROMPTS[1]).generate(8).tokens


def test_a_tight_budget_sets_requests_aside(model, alone):
    prompts, options = [some_tokens(30, seed) for seed in range(4)], {"min_tokens": 60, "max_tokens": 60}
    engine = genloop.Engine(model, cache_bytes=220 * parts_of(model).context.cache.bytes_per_token)
    requests = [engine.submit(prompt, **options) for prompt in prompts]
    while engine.pending:
        engine.step()
        assert sum(slot.cached for slot in parts_of(model).context.cache.slots) <= 220
    assert parts_of(model).context.computed_tokens > 4 * 89
    assert [r.result.tokens for r in requests] == [
        alone.sequence(prompt).generate(**options).tokens for prompt in prompts
    ]


def test_a_request_larger_than_the_budget_runs_by_itself(model, alone):
    engine = genloop.Engine(model, cache_bytes=1)
    requests = [engine.submit(prompt, max_tokens=3) for prompt in PROMPTS]
    finish(engine)
    assert [r.result.tokens for r in requests] == [alone.sequence(prompt).generate(3).tokens for prompt in PROMPTS]


def test_memory_follows_the_tokens_not_the_longest_row(tmp_path):
    model = genloop.load(
        write_checkpoint(tmp_path, head_dim=256, num_key_value_heads=4, num_hidden_layers=4),
        precision="fp32",
        device="cpu",
        prefix_reuse=False,
    )
    per_token, process = parts_of(model).context.cache.bytes_per_token, psutil.Process()
    model.sequence(some_tokens(690)).logits()
    before, members = process.memory_info().rss, [model.sequence(some_tokens(9, seed)) for seed in range(16)]
    long = model.sequence(some_tokens(690))
    model.logits([long, *members])
    assert process.memory_info().rss - before < 1500 * per_token
    long.close()
    held = process.memory_info().rss
    parts_of(model).context.trim()
    assert held - process.memory_info().rss > 600 * per_token
    for member in members:
        member.append(5)
    np.testing.assert_array_equal(model.logits(members), [model.sequence(each.tokens).logits() for each in members])


@pytest.fixture
def tiered(folder, monkeypatch):
    """Loads a model whose cache is kept as a GPU's is."""
    monkeypatch.setattr(Device, "pages_are_lazy", False)
    monkeypatch.setattr(cache_pools, "FIRST_TIER", 32)
    monkeypatch.setattr(Device, "reads_inputs_in_place", False)
    return lambda: genloop.load(folder, device="cpu", kernels="stock")


def test_where_capacity_costs_memory_rows_are_grouped_by_length(tiered, plain):
    model = tiered()
    members = [model.sequence(some_tokens(length)) for length in (600, 5, 6, 7)]
    model.logits(members)
    caches = [runner.cache for runner in parts_of(model).context._executor._placement.runners]
    assert sorted((each.rows, each.capacity) for each in caches) == [(1, 704), (4, 256)]
    run_machine(tiered, plain.logits, 1e-3, examples=12)


@pytest.mark.parametrize("max_tokens", [1, 2])
def test_a_shared_prefix_is_computed_once(model, folder, plain, monkeypatch, max_tokens):
    monkeypatch.setattr(cache, "_RESERVE_BYTES", 0)  # as for a model whose prompt is larger than the reserve
    monkeypatch.setattr(cache, "_RESERVE_TOKENS", 0)
    model = genloop.load(folder, device="cpu", kernels=model.kernels, prefix_reuse=True)
    system = some_tokens(500)
    prompts = [system + some_tokens(10, seed + 1) for seed in range(32)]
    results = model.generate(prompts, max_tokens=max_tokens)
    assert sum(result.stats.prompt_tokens for result in results) <= 500 + 32 * 10
    assert parts_of(model).context.computed_tokens <= 500 + 32 * 11
    assert [result.tokens[0] for result in results] == [plain.logits(prompt)[-1].argmax() for prompt in prompts]
    assert model.generate(prompts[:1], max_tokens=1)[0].stats.prompt_tokens == 510  # it has been given back


def test_the_prefix_may_be_an_open_or_a_closed_sequence(model):
    held = model.sequence(PROMPTS[3])
    held.logits()
    held.rewind(100)
    held.append([9] * 100)  # not computed, so not to be reused
    assert model.generate([held.tokens], max_tokens=1)[0].stats.prompt_tokens == 100
    held.close()
    assert model.generate([held.tokens], max_tokens=1)[0].stats.prompt_tokens == 1


def test_requests_may_come_from_other_threads(model, alone):
    engine, requests = genloop.Engine(model, 3), {}

    def submit():
        for index, prompt in enumerate(PROMPTS):
            requests[index] = engine.submit(prompt, max_tokens=5)

    (thread := threading.Thread(target=submit)).start()
    while thread.is_alive() or engine.pending:
        engine.step()
    assert [requests[i].result.tokens for i in requests] == [alone.sequence(p).generate(5).tokens for p in PROMPTS]


def test_bad_arguments(model, folder):
    engine, sequence = genloop.Engine(model), model.sequence([5])
    request = engine.submit(sequence)
    for mistake in (
        lambda: engine.submit(sequence),
        lambda: engine.submit([]),
        lambda: engine.submit([5], temperature=1),
        lambda: engine.submit(genloop.load(folder).sequence([5])),
        lambda: genloop.Engine(model).cancel(request),
        lambda: genloop.Engine(model, max_batch=0),
        lambda: genloop.Engine(folder),
        lambda: model.generate("one prompt"),
        lambda: model.generate(model.prepare("one prompt")),
    ):
        with pytest.raises(genloop.InputError):
            mistake()
    with pytest.raises(genloop.ContextLengthError, match="Prompt 1"):
        model.generate([[5], some_tokens(701)])
    assert engine.pending == 1


def test_token_ids_are_not_taken_for_prompts(model):
    for ids in ([5, 6, 7], np.array([5, 6, 7])):
        with pytest.raises(genloop.InputError, match=r"pass \[\[5, 6, 7\]\];.* \[\[5\], \[6\], \[7\]\]"):
            model.generate(ids)


@pytest.mark.parametrize("look", ["result", "text", "pending", "sequence", "logits"])
def test_run_without_a_loop_still_runs(model, look):
    alone = model.sequence(PROMPTS[0])
    wanted = alone.generate(5)
    engine, sequence = genloop.Engine(model), model.sequence(PROMPTS[0])
    request = engine.submit(sequence, max_tokens=5)
    engine.run()
    assert {
        "result": lambda: request.result.tokens == wanted.tokens,
        "text": lambda: request.text == wanted.text,
        "pending": lambda: engine.pending == 0,
        "sequence": lambda: sequence.text == alone.text,
        "logits": lambda: np.allclose(sequence.logits(), alone.logits(), rtol=0, atol=1e-3),
    }[look]()


@pytest.mark.parametrize("look", ["result", "text"])
def test_run_that_is_kept_without_a_loop_still_runs(model, alone, look):
    wanted = alone.sequence(PROMPTS[0]).generate(5)
    engine = genloop.Engine(model)
    request = engine.submit(PROMPTS[0], max_tokens=5)
    kept = engine.run()
    assert (request.result.text if look == "result" else request.text) == wanted.text
    assert tuple(progress.step.token for progress in kept) == wanted.tokens


def test_an_engine_cannot_be_copied(model):
    with pytest.raises(genloop.InputError, match="Make another"):
        copy.copy(genloop.Engine(model))


def test_a_loop_over_run_gets_each_token_as_it_comes_and_may_leave(model):
    engine = genloop.Engine(model)
    first, second = (engine.submit(prompt, max_tokens=5, min_tokens=5) for prompt in PROMPTS[:2])
    running = engine.run()
    assert (engine.pending, first.steps) == (2, [])
    assert next(running).request is first
    del running
    assert (len(first.steps), first.done) == (1, False)
    assert [each.request for each in engine.run()] == [second, *[first, second] * 4]


def test_the_limits_may_change_between_steps(model, alone):
    engine = genloop.Engine(model)
    requests = [engine.submit(prompt, max_tokens=4, min_tokens=4) for prompt in PROMPTS[:3]]
    assert len(engine.step()) == 3
    engine.max_batch = 1
    assert len(engine.step()) == 1
    with pytest.raises(genloop.InputError, match="max_batch must be at least 1"):
        engine.max_batch = 0
    finish(engine)
    assert [r.result.tokens for r in requests] == [
        alone.sequence(p).generate(4, min_tokens=4).tokens for p in PROMPTS[:3]
    ]


def test_stats_count_every_pass(model, alone):
    prompts = [some_tokens(600, seed) for seed in range(3)]
    options = {"max_tokens": 3, "min_tokens": 3}
    assert alone.sequence(prompts[0]).generate(**options).stats.passes == 3 + 2
    assert model.generate([prompts[1]], **options)[0].stats.passes == 3 + 2
    assert genloop.beam_search(model.sequence(prompts[2]), 2, 3)[0].stats.passes == 3 + 2


@pytest.mark.parametrize(
    ("change", "left"), [(lambda seq: seq.append([20, 21]), (5, 6, 7, 20, 21)), (lambda seq: seq.rewind(2), (5,))]
)
def test_a_request_that_fails_leaves_another_callbacks_change_alone(model, change, left):
    engine, changed = genloop.Engine(model), model.sequence([5, 6, 7])
    engine.submit([9], max_tokens=1, stop=lambda tokens: change(changed))
    request = engine.submit(changed, constraint=genloop.Regex("[a-z]+"))
    finish(engine)
    assert "was changed" in str(request.error)
    assert changed.tokens == left


def test_a_dropped_engine_frees_its_rows_without_a_collection(folder):
    model = genloop.load(folder, device="cpu")
    gc.disable()
    try:
        engine = genloop.Engine(model)
        engine.submit([5, 6], max_tokens=9, min_tokens=9)
        engine.step()
        assert model.stats.cache_bytes
        del engine
        assert not model.stats.cache_bytes
    finally:
        gc.enable()
