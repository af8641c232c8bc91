"""Whole models on the native kernels."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import pytest

import genloop
from genloop.graph.nodes import nodes_of
from genloop.model import parts_of
from genloop.runtime import compiler, stage
from genloop.runtime import library as libraries
from tests.support.native import constant, edit_graph
from tests.support.plain import PlainModel, divergence
from tests.support.tiny import write_checkpoint

TOKENS = np.random.default_rng(0).integers(0, 300, 290).tolist()


def all_logits(model, tokens=TOKENS):
    return model.sequence(tokens).logits(last=len(tokens))


@pytest.fixture(scope="module")
def int8(checkpoint, tmp_path_factory):
    return genloop.convert(checkpoint, tmp_path_factory.mktemp("int8"))


def test_fp32_stays_exact(folder, plain, library):
    model = genloop.load(folder, device="cpu")
    assert (model.kernels, model.instruction_set) == ("native", library.instruction_set)
    np.testing.assert_allclose(all_logits(model), plain.logits(TOKENS), rtol=0, atol=1e-4)


@pytest.mark.parametrize("precision", ["int4", "int8"])
@pytest.mark.parametrize(
    "settings",
    [{}, {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True, "hidden_size": 72, "head_dim": 32}],
)
def test_a_quantized_model_is_one_chain_and_as_close_to_fp32_as_on_stock(precision, settings, tmp_path, library):
    source = write_checkpoint(tmp_path, **settings)
    exact = all_logits(genloop.load(source, precision="fp32", kernels="stock"))
    native, stock = (genloop.load(source, precision=precision, kernels=kernels) for kernels in ("native", "stock"))
    operators = [node.op_type for node in ir.load(parts_of(native).decoder.prepared.graph).graph]
    assert operators.index("Chain") == len(operators) - 1  # after the embedding's lookup
    in_floats = parts_of(stock).context.cache.bytes_per_token
    scales = in_floats // settings.get("head_dim", 16)  # a float for each key and each value
    assert parts_of(native).context.cache.bytes_per_token == in_floats // 2 + scales
    assert divergence(exact, all_logits(native)) <= 1.05 * divergence(exact, all_logits(stock))


def test_threads_and_profiling_do_not_change_a_bit(int8, tmp_path, library, monkeypatch):
    monkeypatch.setattr(stage, "most_threads", lambda: 5)
    profiled = ort.SessionOptions()
    profiled.enable_profiling, profiled.profile_file_prefix = True, str(tmp_path / "profile")
    want = all_logits(genloop.load(int8, threads=1))
    for options in ({"threads": 2}, {"threads": 5}, {"session_options": profiled}):
        np.testing.assert_array_equal(all_logits(genloop.load(int8, **options)), want)


def test_models_that_run_at_once_keep_their_memory_apart(int8):
    models = [genloop.load(int8, threads=2) for _ in range(3)]
    want = all_logits(models[0])
    with ThreadPoolExecutor(3) as pool:
        for got in pool.map(all_logits, models * 8):
            np.testing.assert_array_equal(got, want)


def test_one_options_object_serves_several_models(folder, int8):
    options = ort.SessionOptions()
    assert [genloop.load(source, session_options=options).kernels for source in (folder, int8)] == ["native"] * 2


def set_attention(name, value):
    def edit(graph):
        for node in nodes_of(graph, "GroupQueryAttention"):
            node.attributes[name] = ir.convenience.convert_attribute(name, value)

    return edit


@pytest.mark.parametrize(
    ("name", "value", "kernels"),
    [
        ("local_window_size", 9, "native"),
        ("rotary_interleaved", 1, "native"),
        ("scale", 0.0, "native"),
        ("softcap", 2.0, "stock"),
    ],
)
def test_attention_settings_mean_what_they_mean_to_onnxruntime(name, value, kernels, folder, tmp_path):
    edited = shutil.copytree(folder, tmp_path / "edited")
    edit_graph(edited, set_attention(name, value))
    model = genloop.load(edited, device="cpu")
    assert ("native attention" in parts_of(model).decoder.prepared.rewrites) == (kernels == "native")
    np.testing.assert_allclose(all_logits(model), PlainModel(edited).logits(TOKENS), rtol=0, atol=1e-4)


def test_native_is_refused_for_a_graph_that_it_does_not_cover(int8, tmp_path):
    def list_groups(graph):
        for node in nodes_of(graph, "MatMulNBits"):
            node.resize_inputs(5)
            node.replace_input_with(4, constant(graph, np.arange(node.attributes["K"].value, dtype=np.int32) // 32))

    edited = shutil.copytree(int8, tmp_path / "edited")
    edit_graph(edited, list_groups)
    edit_graph(edited, set_attention("softcap", 2.0))
    assert genloop.load(edited, device="cpu").kernels == "stock"
    with pytest.raises(genloop.ModelError, match="cover no operator"):
        genloop.load(edited, kernels="native")


def test_native_matmuls_around_stock_attention(int8, tmp_path):
    edited = shutil.copytree(int8, tmp_path / "edited")
    edit_graph(edited, set_attention("softcap", 2.0))
    model, plain = genloop.load(edited, device="cpu"), PlainModel(edited)
    assert {"native matmuls", "native attention"} & set(parts_of(model).decoder.prepared.rewrites) == {"native matmuls"}
    prompts = [TOKENS[:5], TOKENS[5:45], TOKENS[:1]]
    got = model.logits([model.sequence(prompt) for prompt in prompts])
    assert divergence(np.stack([plain.logits(prompt)[-1] for prompt in prompts]), got) < 1e-3


@pytest.fixture
def no_library(monkeypatch, tmp_path):
    def refuse():
        raise compiler.CompileError("there is no C compiler")

    monkeypatch.setenv("GENLOOP_CACHE", str(tmp_path))
    monkeypatch.setenv("GENLOOP_ISA", "portable")
    monkeypatch.setattr(libraries, "_BUILT", tmp_path)
    monkeypatch.setattr(compiler, "find_compiler", refuse)
    monkeypatch.setattr(libraries, "_open", libraries._open.__wrapped__)


def test_without_the_library_auto_warns_once_and_native_raises(folder, no_library):
    with pytest.warns(UserWarning, match="stock operators.*no C compiler") as caught:
        assert [genloop.load(folder).kernels for _ in range(2)] == ["stock"] * 2
    assert len(caught) == 1
    with pytest.raises(genloop.DeviceError, match="no C compiler"):
        genloop.load(folder, kernels="native")


def test_a_processor_without_the_instructions_uses_stock_operators(folder, monkeypatch):
    monkeypatch.delenv("GENLOOP_ISA", raising=False)
    monkeypatch.setattr(libraries, "processor_features", set)
    assert genloop.load(folder).kernels == "stock"
    with pytest.raises(genloop.DeviceError, match="need x86-64 with AVX2, or 64-bit Arm with sdot"):
        genloop.load(folder, kernels="native")
    monkeypatch.setenv("GENLOOP_ISA", "avx2")
    with pytest.raises(genloop.DeviceError, match="GENLOOP_ISA is 'avx2'"):
        genloop.load(folder)
