"""Each architecture converts, however its checkpoint was saved. tests/reference compares them with transformers."""

import json
import logging
import tracemalloc

import ml_dtypes
import numpy as np
import onnx_ir as ir
import pytest
from safetensors.numpy import load_file, save_file

import genloop
from genloop.converter import graph
from genloop.converter.architectures import ARCHITECTURES
from genloop.converter.architectures.llama import Llama
from genloop.converter.folder import check_convertible
from genloop.converter.forms import ConversionTarget
from genloop.graph import quantize
from genloop.graph.weights import WeightFile
from genloop.loading.sources import find_manifest
from tests.support.architectures import PIPELINES, TEXT, long_rope, write_architecture, yarn
from tests.support.conversion_cases import FULL, NEW_LLAVA_NAMES, SLIDING, renamed
from tests.support.helpers import assert_close, some_tokens
from tests.support.kinds import write_adapter
from tests.support.llama import llama_logits
from tests.support.tiny import CONFIG, random_weights, write_checkpoint
from tests.support.unbound import random_inputs, unbound_logits

TOKENS = some_tokens(30)
SHORT = {"max_source_positions": 50}


def write(folder, name, **settings):
    return write_architecture(folder, name, **(SHORT if name == "whisper" else {}), **settings)


def converted(folder, name, precision="fp32", **settings):
    return genloop.convert(write(folder / "source", name, **settings), folder / "out", precision=precision)


def facts(folder):
    return json.loads((folder / "genloop.json").read_bytes())


@pytest.mark.parametrize("name", [*TEXT, *PIPELINES])
def test_quantized_stays_near_fp32(tmp_path, name):
    # The tiny long rope's own attention factor more than doubles the scores, and every rounding error in them.
    settings = {"rope_scaling": long_rope(8, attention_factor=1)} if name == "phi3" else {}
    source = write(tmp_path / "source", name, **settings)
    inputs = random_inputs(source)
    want, int8, int4 = (
        unbound_logits(genloop.convert(source, tmp_path / precision, precision=precision), **inputs)
        for precision in ("fp32", "int8", "int4")
    )
    assert 0 < np.linalg.norm(int8 - want) < 0.05 * np.linalg.norm(want)
    assert np.linalg.norm(int4 - want) < 0.45 * np.linalg.norm(want)


def test_phi3_is_llama_with_fused_projections(tmp_path):
    source, weights = write_checkpoint(tmp_path / "source", model_type="phi3"), random_weights(CONFIG)
    want = llama_logits(CONFIG, weights, TOKENS)
    for layer in ("model.layers.0", "model.layers.1"):
        for block, parts in (("self_attn", ("q", "k", "v")), ("mlp", ("gate", "up"))):
            fused = np.concatenate([weights.pop(f"{layer}.{block}.{part}_proj.weight") for part in parts])
            weights[f"{layer}.{block}.{'gate_up' if block == 'mlp' else 'qkv'}_proj.weight"] = fused
    save_file(weights, source / "model.safetensors")
    assert_close(unbound_logits(genloop.convert(source, tmp_path / "out", precision="fp32"), TOKENS), want)


def test_long_rope_switches_past_its_threshold(tmp_path):
    """Factors of 2 and 5 are two linear ropes."""
    rope = {"type": "longrope", "short_factor": [2] * 8, "long_factor": [5] * 8, "attention_factor": 1}
    source = write_checkpoint(tmp_path / "source", rope_scaling=rope, original_max_position_embeddings=16)
    folder = genloop.convert(source, tmp_path / "out", precision="fp32")
    for count, factor in ((16, 2), (17, 5)):
        want = llama_logits(CONFIG | {"rope_scaling": {"factor": factor}}, random_weights(CONFIG), TOKENS[:count])
        assert_close(unbound_logits(folder, TOKENS[:count]), want)


@pytest.mark.parametrize(
    ("stated", "rope", "context"), [(175, yarn(), 700), (900, yarn(), 900), (175, {"type": "yarn", "factor": 4}, 175)]
)
def test_yarn_lengthens_the_context(tmp_path, stated, rope, context):
    model = genloop.load(converted(tmp_path, "qwen2", max_position_embeddings=stated, rope_scaling=rope), device="cpu")
    assert model.context_length == context
    assert np.isfinite(model.sequence(some_tokens(context)).logits()).all()


def test_a_large_gemma_3_is_its_text_model(tmp_path):
    large = converted(tmp_path / "large", "gemma3", eos_token_id=[5, 9])
    text = converted(tmp_path / "text", "gemma3_text", **TEXT["gemma3"]["text_config"] | {"eos_token_id": [5, 9]})
    assert {p.name: p.read_bytes() for p in large.iterdir()} == {p.name: p.read_bytes() for p in text.iterdir()}
    with pytest.raises(genloop.InputError, match="image"):
        genloop.load(large, device="cpu").prepare("What is this?", images=[np.zeros((8, 8, 3), np.uint8)])


@pytest.mark.parametrize("name", ["granite", "granitemoehybrid"])
def test_the_multipliers_of_granite_apply_to_an_adapter(tmp_path, name):
    source = write(tmp_path / "source", name)
    adapter = write_adapter(tmp_path / "adapter", source, ["_proj", "_linear"])
    want = unbound_logits(genloop.convert(adapter / "merged", tmp_path / "merged", precision="fp32"), TOKENS)[-1]
    model = genloop.load(source, precision="fp32", device="cpu")
    assert np.abs(model.sequence(TOKENS).logits() - want).max() > 0.1
    assert_close(model.sequence(TOKENS, adapter=adapter).logits(), want)


def test_a_window_of_8_holds_the_token_and_7_before_it(tmp_path):
    folder = converted(tmp_path, "mistral", num_hidden_layers=1)
    first, second = (unbound_logits(folder, [token, *TOKENS[:12]]) for token in (10, 11))
    assert (np.abs(first - second).max(1) > 1e-3).tolist() == [True] * 8 + [False] * 5


@pytest.mark.parametrize(
    ("name", "naming"),
    [("gpt2", renamed((r"transformer\.", ""))), ("llava", NEW_LLAVA_NAMES), ("whisper", renamed((r"model\.", "")))],
)
def test_tensor_prefixes_change_nothing(tmp_path, name, naming):
    usual, other = converted(tmp_path / "usual", name), converted(tmp_path / "other", name, **naming)
    assert {p.name: p.read_bytes() for p in usual.iterdir()} == {p.name: p.read_bytes() for p in other.iterdir()}


@pytest.mark.parametrize(
    ("name", "settings", "meaning"),
    [
        ("gpt2", {"num_attention_heads": 2}, {"n_head": 2}),
        ("whisper", {"num_attention_heads": 1}, {"encoder_attention_heads": 1}),
        ("llava", {"text_config": TEXT["mistral"] | {"layer_types": [FULL] * 2}}, {"text_config": TEXT["mistral"]}),
    ],
)
def test_settings_mean_what_they_do_to_transformers(tmp_path, name, settings, meaning):
    got, want = converted(tmp_path / "got", name, **settings), converted(tmp_path / "want", name, **meaning)
    for graph_file in want.glob("*.onnx"):
        assert (got / graph_file.name).read_bytes() == graph_file.read_bytes()


def test_a_long_rope_whose_threshold_is_left_to_its_default(tmp_path):
    """transformers saves only what differs from the defaults in a text_config."""
    text = TEXT["phi3"] | {"max_position_embeddings": 5000}
    del text["original_max_position_embeddings"]
    folder = converted(tmp_path, "llava", text_config=text)
    assert find_manifest(folder, "cpu", None).long_rope == 4096


def test_a_subclass_of_llama_can_offset_every_gain(tmp_path, monkeypatch):
    monkeypatch.setitem(ARCHITECTURES, "offset", type("Offset", (Llama,), {"GAIN_OFFSET": 1}))
    source = write_checkpoint(tmp_path / "source", model_type="offset")
    weights = {name: weight + ("norm" in name) for name, weight in random_weights(CONFIG).items()}
    model = genloop.load(source, precision="fp32", device="cpu")
    assert_close(model.sequence(TOKENS).logits(), llama_logits(CONFIG, weights, TOKENS)[-1])


def test_two_constants_cannot_share_a_name(tmp_path):
    with (tmp_path / "data").open("wb") as file:
        built = graph.Graph("decoder", WeightFile(file), ConversionTarget("fp32", "cpu"))
        built.floats("scale", 2)
        with pytest.raises(ValueError, match="'scale'"):
            built.floats("scale", 3)


def test_a_tensor_under_two_names_is_refused(tmp_path):
    path = write(tmp_path, "gpt2") / "model.safetensors"
    weights = load_file(path)
    save_file(weights | {"wte.weight": -weights["transformer.wte.weight"]}, path)
    with pytest.raises(genloop.ModelError, match="wte.weight name the same tensor"):
        genloop.convert(tmp_path, tmp_path / "out")


@pytest.mark.parametrize(
    ("name", "settings", "feature"),
    [
        ("llama", {"model_type": "gemma2"}, "architecture 'gemma2'"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"transformers_weights": "other.safetensors"}, "transformers_weights"),
        ("phi3", {"partial_rotary_factor": 0.75}, "partial_rotary_factor 0.75"),
        ("phi3", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "'dynamic'"),
        ("mistral", {"layer_types": ["full_attention", "linear_attention"]}, "'linear_attention'"),
        ("mistral", {"rope_parameters": {"full_attention": {"rope_theta": 5}}}, "rope of its own"),
        ("qwen2", {"rope_scaling": {"type": "proportional"}}, "'proportional'"),
        ("qwen3", {"head_dim": 24}, "heads of size 24"),
        ("gemma3_text", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_text", {"rope_parameters": {FULL: long_rope(16), SLIDING: long_rope(16, factor=2)}}, "two different"),
        ("gemma3", {"quantization_config": {"bits": 4}}, "quantized"),
        ("gemma3", {"text_config": TEXT["gemma3_text"] | {"final_logit_softcapping": 30}}, "text_config.final_logit"),
        ("granite", {"model_type": "granitemoe"}, "architecture 'granitemoe'"),
        ("granitemoehybrid", {"layer_types": ["mamba", "attention"]}, "'mamba'"),
        ("granitemoehybrid", {"layer_types": [SLIDING, FULL]}, "'sliding_attention'"),
        ("granitemoehybrid", {"layer_types": None}, "Mamba layers"),
        ("granitemoehybrid", {"num_local_experts": 4}, "mixture of experts"),
        ("granitemoehybrid", {"position_embedding_type": "alibi"}, "'alibi'"),
        ("granitemoehybrid", {"normalization_function": "layernorm"}, "'layernorm'"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("idefics3", {"vision_config": {"image_size": 50, "patch_size": 2}, "scale_factor": 5}, "25 patches"),
        ("llava", {"vision_config": {"model_type": "pixtral"}}, "vision tower 'pixtral'"),
        ("llava", {"text_config": CONFIG | {"model_type": "gemma"}}, "text model 'gemma'"),
        ("llava", {"projector_hidden_act": "mish"}, "projector_hidden_act"),
        ("llava", {"is_causal": True}, "is_causal"),
        ("llava", {"vision_config": {"is_causal": True}}, "vision_config.is_causal"),
        ("whisper", {"scale_embedding": True}, "scale_embedding"),
        ("whisper", {"is_causal": False}, "is_causal"),
        ("whisper", {"is_causal": True}, "is_causal"),
    ],
)
def test_the_config_alone_refuses_and_names_an_exporter(tmp_path, name, settings, feature):
    config = json.loads((write(tmp_path, name, **settings) / "config.json").read_bytes())
    with pytest.raises(genloop.ModelError, match=f"owner/name uses .*{feature}.*onnxruntime_genai.*optimum-cli"):
        check_convertible(config, "owner/name")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (TEXT["phi3"] | {"rope_scaling": long_rope(7)}, "short_factor must be a list of 8"),
        (TEXT["phi3"] | {"rope_scaling": "long"}, "rope_scaling must be a JSON object"),
        (TEXT["mistral"] | {"sliding_window": -1}, "sliding_window"),
        (TEXT["mistral"] | {"num_key_value_heads": 3}, "num_key_value_heads"),
        (TEXT["mistral"] | {"max_position_embeddings": 10**12}, "limit"),
        (TEXT["qwen2"] | {"layer_types": ["sliding_attention"] * 2}, "use_sliding_window"),
        (TEXT["gemma3_text"] | {"layer_types": ["full_attention"]}, "list of 3"),
        (TEXT["gemma3_text"] | {"num_hidden_layers": 10**9}, "limit"),
        (TEXT["smollm3"] | {"no_rope_layers": [1]}, "each of the 2 layers"),
        (TEXT["smollm3"] | {"no_rope_layers": ["1", "0"]}, "each of the 2 layers"),
        (TEXT["smollm3"] | {"layer_types": [SLIDING] * 2, "sliding_window": 8}, "use_sliding_window"),
        (TEXT["granite"] | {"logits_scaling": 0}, "logits_scaling"),
        (CONFIG | {"rope_scaling": {"type": "yarn"}}, "factor"),
        (CONFIG | {"rope_scaling": yarn(factor=1e6)}, "limit"),
        (CONFIG | {"rope_scaling": yarn(factor=1e308)}, "limit"),
        (CONFIG | {"rope_scaling": yarn(beta_fast="many")}, "beta_fast"),
        (CONFIG | {"rope_scaling": yarn(), "rope_theta": 1}, "above 1"),
        (TEXT["gpt2"] | {"n_head": 5}, "n_head"),
        ({"model_type": "llava", "vision_feature_layer": 30}, "vision_feature_layer"),
        ({"model_type": "llava", "text_config": []}, "text_config"),
        ({"model_type": "idefics3", "scale_factor": 3}, "scale_factor"),
    ],
)
def test_damaged_configs(config, message):
    with pytest.raises(genloop.ModelError, match=f"config.json is damaged: .*{message}"):
        check_convertible(config, "folder")


def test_each_stage_gets_its_precision(tmp_path, caplog):
    with caplog.at_level(logging.INFO, "genloop"):
        folder = converted(tmp_path, "idefics3", {"vision": "fp32", "decoder": "int4"})
    assert facts(folder)["stages"] == {
        "vision": {"precision": "fp32", "kept": {}},
        "embedding": {"precision": "int4", "kept": {"embed": "int8"}},
        "decoder": {"precision": "int4", "kept": {"lm_head": "int8"}},
    }
    assert "The int4 decoder stage keeps lm_head in int8" in caplog.text
    for name, bits in (("vision.onnx", set()), ("model.onnx", {4, 8})):
        nodes = [node for node in ir.load(folder / name).graph if node.op_type == "MatMulNBits"]
        assert {node.attributes["bits"].value for node in nodes} == bits
    for name in ("config.json", "preprocessor_config.json", "processor_config.json", "chat_template.jinja"):
        assert (folder / name).read_text("utf-8") == (tmp_path / "source" / name).read_text("utf-8")


def test_what_is_kept_is_logged_by_every_load(checkpoint, caplog):
    with caplog.at_level(logging.INFO, "genloop"):
        for _ in range(2):
            genloop.load(checkpoint, precision={"decoder": "int4"})
    assert caplog.text.count("The int4 decoder stage keeps embed in int8, lm_head in int8") == 2


def test_the_encoder_gives_the_type_that_the_decoder_takes(tmp_path):
    precision = {"encoder": "fp16", "decoder": "bf16"}
    folder = genloop.convert(
        write(tmp_path / "source", "whisper"), tmp_path / "out", precision=precision, device="cuda"
    )
    encoder = ir.load(folder / "encoder.onnx").graph
    inputs = {value.name: (value.dtype, value.shape) for value in ir.load(folder / "model.onnx").graph.inputs}
    assert encoder.inputs[0].dtype == ir.DataType.FLOAT16
    assert [inputs[value.name] for value in encoder.outputs] == [
        (value.dtype, value.shape) for value in encoder.outputs
    ]
    assert json.loads((folder / "genai_config.json").read_bytes())["model"]["decoder_start_token_id"] == 257


@pytest.mark.parametrize(
    ("precision", "message"),
    [({"vison": "fp32"}, "'vison'"), ({"decoder": "int3"}, "'int3'"), ({"vision": "fp32"}, "only: decoder")],
)
def test_precisions_that_are_refused(checkpoint, tmp_path, precision, message):
    with pytest.raises(genloop.InputError, match=message):
        genloop.convert(checkpoint, tmp_path / "out", precision=precision)


def test_a_vision_model_ends_where_its_generation_config_says(tmp_path):
    def ends(name):
        folder = genloop.convert(source, tmp_path / name)
        return json.loads((folder / "genai_config.json").read_bytes())["model"]["eos_token_id"]

    source = write(tmp_path / "source", "llava")
    assert ends("without") == CONFIG["eos_token_id"]
    (source / "generation_config.json").write_text('{"eos_token_id": 7}')
    assert ends("with") == 7


def test_the_digest_of_a_checkpoint_never_changes(tmp_path):
    source = write_checkpoint(tmp_path / "source")
    weights = {name: np.arange(w.size, dtype=np.float32).reshape(w.shape) for name, w in random_weights(CONFIG).items()}
    save_file(weights, source / "model.safetensors")
    digest = facts(genloop.convert(source, tmp_path / "out"))["checkpoint"]
    assert digest == "f5b447c77ebeb95b4a40b952bea6d148b1d27c0ce2238649e7e2aade38735102"


@pytest.mark.parametrize("precision", ["fp32", "int4"])
def test_a_large_tied_embedding_is_never_held_as_float32(tmp_path, monkeypatch, precision):
    path = (
        write(tmp_path / "source", "gemma3_text", vocab_size=100_000, max_position_embeddings=64) / "model.safetensors"
    )
    save_file({name: weight.astype(ml_dtypes.bfloat16) for name, weight in load_file(path).items()}, path)
    whole = genloop.convert(path.parent, tmp_path / "whole", precision=precision)
    monkeypatch.setattr(graph, "_SLAB", 1 << 16)
    monkeypatch.setattr(quantize, "_MAX_THREADS", 1)
    tracemalloc.start()
    try:
        sliced = genloop.convert(path.parent, tmp_path / "sliced", precision=precision)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 100_000 * 64 * 4
    assert (sliced / "model.onnx.data").read_bytes() == (whole / "model.onnx.data").read_bytes()


@pytest.mark.parametrize("name", ["qwen3", "gpt2", "whisper", "idefics3"])
def test_a_tied_checkpoint_that_stores_only_its_head(tmp_path, name):
    source = write(tmp_path / "source", name, tie_word_embeddings=True)
    weights = load_file(source / "model.safetensors")
    (embedding,) = (key for key in weights if key.endswith(("embed_tokens.weight", "wte.weight")))
    head = "proj_out.weight" if name == "whisper" else "lm_head.weight"
    weights.pop(head, None)
    save_file(weights, source / "model.safetensors")
    first = genloop.convert(source, tmp_path / "first")
    weights[head] = weights.pop(embedding)
    save_file(weights, source / "model.safetensors")
    second = genloop.convert(source, tmp_path / "second")
    assert facts(second) == facts(first)
    assert (second / "model.onnx.data").read_bytes() == (first / "model.onnx.data").read_bytes()
