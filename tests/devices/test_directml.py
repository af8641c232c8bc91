"""On the stand-in of tests/support/directml.py, which gives the provider's wrong results too."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import pytest

import genloop
from genloop.core.logits_request import LogitsRequest
from genloop.executor.cache_placement import Route
from genloop.model import parts_of
from genloop.sequence import state_of
from tests.support import kinds
from tests.support.architectures import long_rope, write_architecture
from tests.support.devices import assert_near, walk
from tests.support.directml import Session
from tests.support.helpers import assert_close, assert_fresh, greedy_tokens, some_tokens
from tests.support.machine import run_machine
from tests.support.matrix import run_matrix
from tests.support.plain import PlainModel
from tests.support.worlds import WORLDS

pytestmark = [pytest.mark.usefixtures("directml"), pytest.mark.filterwarnings("error:.*(self-check|wrongly|checked)")]


@pytest.fixture
def small_tiers(monkeypatch):
    monkeypatch.setattr("genloop.executor.cache_pools.FIRST_TIER", 64)


def load(source, device="dml", **options):
    return genloop.load(source, device=device, **options)


def session_of(model):
    return model.stages["decoder"].session


def attention_nodes(graph):
    return [node for node in graph if node.op_type == "GroupQueryAttention"]


@pytest.mark.parametrize("capture", [True, False])
def test_state_machine(folder, plain, small_tiers, capture):
    model = load(folder, provider_options={"enable_graph_capture": capture}, prefix_reuse=True)
    assert parts_of(model).context.route is (Route.CAPTURED if capture else Route.SHARED)
    run_machine(lambda: model, plain.logits, 1e-3, examples=15, steps=25)
    assert bool(session_of(model).replays) == capture


@pytest.mark.parametrize("kind", WORLDS)
def test_each_kind_of_model(world, kind, small_tiers):
    if kind in ("hidden long rope", "shared layers", "one stock layer"):
        with pytest.raises(genloop.DeviceError, match="would compute wrongly"):
            load(world(kind).path)
        return
    model = load(world(kind).path)
    world(kind).check(lambda path: model, examples=4, steps=12)


def test_growth_fork_and_ragged_batches(folder, plain, small_tiers):
    walk(load(folder), plain.logits, assert_close)


def test_strategies(folder):
    run_matrix(load(folder))


def test_the_stand_in_gets_an_append_wrong(folder, plain, monkeypatch):
    """As the provider does. A planner that did not know of it would be caught."""
    model = load(folder)
    monkeypatch.setattr(parts_of(model).context._planner, "_appends_chunks", True)
    monkeypatch.setattr(
        "genloop.executor.static.StaticRunner._rectangle",
        lambda self, pass_: (pass_.chunks[0].count, self.cache.capacity),
    )
    sequence = model.sequence(some_tokens(20))
    assert_fresh(sequence, plain)
    sequence.append(some_tokens(5, seed=1))
    assert np.abs(sequence.logits() - plain.logits(sequence.tokens)[-1]).max() > 0.1


@pytest.mark.parametrize(("appended", "passes"), [(3, [1, 1, 1]), (40, [256])])
def test_an_append_is_steps_or_one_pass_whichever_is_cheaper(folder, plain, appended, passes):
    model = load(folder)
    sequence = model.sequence(some_tokens(100))
    sequence.logits()
    sequence.append(some_tokens(appended, seed=1))
    assert_fresh(sequence, plain)
    assert session_of(model).passes == [256, *passes]


def test_a_prompt_past_the_longest_pass_ends_in_steps(folder, plain, monkeypatch):
    monkeypatch.setattr("genloop.core.planner.FIRST_PASS_TOKENS", 256)
    model = load(folder)
    assert_fresh(model.sequence(some_tokens(260)), plain)
    assert session_of(model).passes == [256, 1, 1, 1, 1]


def test_earlier_logits_do_not_spoil_the_cache_behind_them(folder, plain):
    model = load(folder)
    sequence = model.sequence(some_tokens(100))
    sequence.logits()
    state = state_of(sequence)
    rows = np.empty((30, model.vocab_size), np.float32)
    parts_of(model).context.evaluate([LogitsRequest(state, state.ids[:30], rows)])
    sequence.append(7)
    assert_fresh(sequence, plain)


def test_an_engine_reads_a_prompt_in_one_pass(folder, plain):
    model = load(folder)
    prompts = [some_tokens(300), some_tokens(400, seed=1)]
    results = model.generate(prompts, max_tokens=3, min_tokens=3)
    assert [list(result.tokens) for result in results] == [greedy_tokens(plain, prompt, 3) for prompt in prompts]
    assert [count for count in session_of(model).passes if count > 1] == [512, 512]
    assert len(session_of(model).passes) <= 8


def test_drafts_are_checked_only_if_their_length_is_given(folder, plain):
    model, prompt = load(folder), [5, 6, 7] * 6
    for length in (None, 4):
        drafter = genloop.PromptLookup()
        result = model.sequence(prompt).generate(max_tokens=20, drafter=drafter, draft_tokens=length)
        assert list(result.tokens) == greedy_tokens(plain, prompt, len(result.tokens))
        assert bool(result.stats.drafted) == bool(length)


@pytest.mark.parametrize("politely", [True, False])
def test_further_sequences_compile_capture_and_allocate_nothing(directml, folder, plain, politely):
    model = load(folder)
    session = session_of(model)
    assert not session.graphs  # those of the self-check have gone

    def converse(length):
        sequence = model.sequence(some_tokens(length, seed=length))
        for _ in range(2):
            sequence.generate(max_tokens=4, min_tokens=4)
            sequence.append(some_tokens(12))
        assert_fresh(sequence, plain)
        if politely:
            sequence.close()

    def held():
        gc.collect()
        return session.compilations, len(session.graphs), len(directml.values)

    for length in (10, 100):
        converse(length)
        before = held()
    assert before[:2] == (3, 3)  # a step, and first passes of 64 and 256
    for length in (5, 33, 150, 70):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(converse, length).result()
        assert held() == before


def test_a_cache_is_cleared_for_its_next_sequence(folder):
    model = load(folder)
    first = model.sequence([5, 6, 7])
    first.logits()
    array = state_of(first).slot.cache.buffers[0].value.array
    first.close()
    array[...] = np.nan
    model.sequence([5]).logits()
    assert array[:, :, 0].any()
    assert not array[:, :, 1:].any()


def test_a_rewound_sequence_forks_from_its_larger_cache(folder, plain, small_tiers):
    sequence = load(folder).sequence(some_tokens(200))
    sequence.logits()
    sequence.rewind(190)
    fork = sequence.fork()
    fork.append(7)
    assert_fresh(fork, plain)


@pytest.mark.parametrize("device", ["dml", "dml:0"])
def test_saving(folder, plain, tmp_path, device):
    model = load(folder, device)
    sequence = model.sequence(some_tokens(98))
    sequence.logits()
    sequence.save(tmp_path / "saved")
    restored = model.restore(tmp_path / "saved")
    restored.append(7)
    assert_fresh(restored, plain)
    assert session_of(model).passes == [256, 1, 1, 1]


@pytest.mark.parametrize(("precision", "share"), [("int4", 0.5), ("int8", 0.05), ("fp16", 0.03)])
def test_float16_conversions(checkpoint, plain, precision, share, tmp_path):
    path = genloop.convert(checkpoint, tmp_path / "out", precision=precision, device="dml")
    model, tokens = load(path), some_tokens(30)
    assert parts_of(model).context.route is Route.CAPTURED
    walk(model, PlainModel(path).logits, lambda got, want: assert_near(got, want, 0.03))
    assert_near(model.sequence(tokens).logits(last=30), plain.logits(tokens), share)


@pytest.mark.parametrize("name", ["llama", "phi3", "gpt2", "whisper"])
def test_converted_graphs_need_no_rewriting(tmp_path, name):
    path = genloop.convert(write_architecture(tmp_path / "source", name), tmp_path / "out", device="dml")
    for file in path.glob("*.onnx"):
        graph = ir.load(file).graph
        assert ("", "Gelu") not in {(node.domain, node.op_type) for node in graph}
        for node in attention_nodes(graph):
            assert len(node.inputs) == 7
            assert all(node.inputs)
            assert not node.attributes.get_int("do_rotary")
    assert "plain operators" not in parts_of(load(path)).decoder.prepared.rewrites


def test_a_partial_rotation(tmp_path):
    changes = {"hidden_size": 256, "partial_rotary_factor": 0.75, "rope_scaling": long_rope(24)}
    source = write_architecture(tmp_path / "source", "phi3", **changes)
    path = genloop.convert(source, tmp_path / "out", precision="fp32")
    for model in (load(path), load(source, precision="fp32")):  # rewritten at the load, and converted for the device
        assert_fresh(model.sequence(some_tokens(12)), PlainModel(path))
        assert_fresh(model.sequence(some_tokens(20)), PlainModel(path))


def test_a_bias_leaves_its_quantized_product(checkpoint, tmp_path):
    def biased(graph):
        node = next(node for node in graph if node.op_type == "MatMulNBits")
        bias = ir.tensor(np.linspace(-1, 1, node.attributes.get_int("N"), dtype=np.float32), name="bias")
        graph.register_initializer(ir.val("bias", const_value=bias))
        node.resize_inputs(6)
        node.replace_input_with(5, graph.initializers["bias"])

    converted = genloop.convert(checkpoint, tmp_path / "int4", precision="int4", device="webgpu")
    path = kinds.edited(converted, tmp_path / "biased", biased)
    tokens = some_tokens(12)
    assert_near(load(path).sequence(tokens).logits(last=12), PlainModel(path).logits(tokens), 0.01)


@pytest.mark.parametrize(("name", "value", "cause"), [("softcap", 30.0, "a soft cap"), ("smooth_softmax", 1, "sinks")])
def test_attention_that_it_would_compute_wrongly_is_refused(folder, tmp_path, caplog, name, value, cause):
    def edit(graph):
        for node in attention_nodes(graph):
            node.attributes.add(ir.convenience.convert_attribute(name, value))

    path = kinds.edited(folder, tmp_path, edit)
    with pytest.raises(genloop.DeviceError, match=f"{cause}.*would compute wrongly"):
        load(path)
    assert genloop.load(path).device == "cpu"
    assert cause in caplog.text


@pytest.mark.parametrize(
    ("device", "name", "adapter"), [("auto", "dml", 1), ("dml:0", "dml:0", 0), ("dml:1", "dml:1", 1)]
)
def test_the_choice_of_adapter(directml, folder, plain, device, name, adapter):
    model = load(folder, device)
    assert model.device == name
    assert_fresh(model.sequence(some_tokens(9)), plain)
    assert {each.adapter for each in [*directml.sessions, *directml.values]} == {adapter}


def test_a_missing_adapter_is_named(directml, folder):
    with pytest.raises(genloop.DeviceError, match="dml:2.*no such adapter"):
        load(folder, "dml:2")
    directml.adapters = 0
    with pytest.raises(genloop.DeviceError, match="no GPU with DirectX 12"):
        load(folder)
    assert genloop.load(folder).device == "cpu"


def test_out_of_memory_leaves_the_sequence_usable(directml, folder, plain, small_tiers):
    sequence = load(folder).sequence(some_tokens(60))
    sequence.logits()
    sequence.append(some_tokens(20, seed=1))
    directml.largest_allocation = state_of(sequence).slot.cache.buffers[0].value.array.nbytes
    with pytest.raises(genloop.DeviceError, match="Out of memory on dml"):
        sequence.logits()
    directml.largest_allocation = 1 << 30
    assert_fresh(sequence, plain)


@pytest.mark.parametrize(("code", "meaning"), [("887A0006", "has reset the GPU"), ("8007000E", "Out of memory")])
def test_an_error_in_translated_words_is_explained(folder, monkeypatch, code, meaning):
    model = load(folder)
    run = Session.run_with_iobinding

    def fail(self, *arguments):
        if self is session_of(model):
            f"Exception(1) {code} Für diesen Vorgang".encode("cp1252").decode()
        run(self, *arguments)

    monkeypatch.setattr(Session, "run_with_iobinding", fail)
    with pytest.raises(genloop.DeviceError, match=meaning):
        model.sequence([5, 6]).logits()


def test_session_options_serve_several_models(folder, plain):
    options = ort.SessionOptions()
    for capture in (True, False, True):
        model = load(folder, session_options=options, provider_options={"enable_graph_capture": capture})
        assert session_of(model).captures == capture
        assert_fresh(model.sequence([5, 6]), plain)


def test_an_adapter_on_a_conversion_for_it(checkpoint, tmp_path):
    adapter = kinds.write_adapter(tmp_path / "adapter", checkpoint, ["_proj"], 0)
    merged = genloop.convert(adapter / "merged", tmp_path / "merged", precision="fp32")
    sequence = load(checkpoint, precision="fp32").sequence(some_tokens(12), adapter=adapter)
    assert_fresh(sequence, PlainModel(merged))


def test_closing_the_model_frees_its_caches_and_graphs(directml, folder):
    with load(folder) as model:
        closed, kept = model.sequence([5, 6, 7]), model.sequence([8, 9])
        model.logits([closed, kept])
        closed.close()
        assert directml.values
    assert not directml.values
    assert not any(session.captures for session in directml.sessions)
