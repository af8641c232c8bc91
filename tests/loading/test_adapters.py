import functools
import shutil

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import genloop
from genloop.loading import adapters as reader
from tests.support import kinds
from tests.support.helpers import assert_close, assert_fresh, copy_of, edit_json, some_tokens
from tests.support.plain import PlainModel
from tests.support.tiny import write_checkpoint

EVERYTHING = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
WEIGHTS = "adapter_model.safetensors"


@functools.cache
def merged(adapter):
    return PlainModel(genloop.convert(adapter / "merged", adapter / "converted", precision="fp32"))


@pytest.fixture(scope="module")
def adapters(checkpoint, tmp_path_factory):
    """The first two share a graph."""
    root = tmp_path_factory.mktemp("adapters")
    return [
        kinds.write_adapter(root / "a", checkpoint, ["q_proj", "v_proj"]),
        kinds.write_adapter(root / "b", checkpoint, ["q_proj", "v_proj"], 1, rank=2, alpha_pattern={"v_proj": 3}),
        kinds.write_adapter(root / "c", checkpoint, EVERYTHING, 2, use_rslora=True, lora_alpha=2),
    ]


def test_one_prompt_under_two_adapters_with_prefix_reuse_saved_and_restored(folder, plain, adapters, tmp_path):
    model, prompt = genloop.load(folder, device="cpu", prefix_reuse=True), some_tokens(80)
    chosen = [adapters[0], adapters[1], None, adapters[0]]
    sequences = [model.sequence(prompt, adapter=adapter) for adapter in chosen]
    results = model.generate(sequences, max_tokens=4)
    assert [result.stats.prompt_tokens for result in results] == [80, 80, 80, 1]
    assert len({result.logprobs for result in results[:3]}) == 3
    for sequence, adapter in zip(sequences, chosen, strict=True):
        sequence.save(tmp_path / "saved")
        for each in (sequence, genloop.load(folder, device="cpu").restore(tmp_path / "saved")):
            assert_fresh(each, merged(adapter) if adapter else plain)


def test_a_saved_sequence_knows_its_adapter(model, adapters, tmp_path):
    copy = copy_of(adapters[0], tmp_path, "adapter")
    model.sequence(some_tokens(40), adapter=copy).save(saved := tmp_path / "saved")
    shutil.copy(adapters[1] / WEIGHTS, copy)
    with pytest.raises(genloop.ModelError, match="another adapter"):
        model.restore(saved)
    shutil.rmtree(copy)
    with pytest.raises(genloop.ModelError, match="adapter="):
        model.restore(saved)
    assert_fresh(model.restore(saved, adapter=adapters[0] / WEIGHTS), merged(adapters[0]))


def test_in_a_chat_and_on_a_concat_graph(model, folder, adapters, tmp_path):
    chat = genloop.Chat(model, adapter=adapters[2])
    for text in ("Hello", "there"):
        chat.send(text, max_tokens=4)
    assert_fresh(chat.sequence, merged(adapters[2]))
    merged(adapters[2])
    want = PlainModel(kinds.edited(adapters[2] / "converted", tmp_path, kinds.concatenating, name="want"))
    concat = genloop.load(kinds.edited(folder, tmp_path, kinds.concatenating), device="cpu")
    assert_fresh(concat.sequence(some_tokens(20), adapter=adapters[2]), want)


def test_on_quantized_weights(checkpoint, plain, adapters):
    tokens = some_tokens(30)
    got = genloop.load(checkpoint, device="cpu", precision="int8").sequence(tokens, adapter=adapters[2]).logits(last=30)
    want = merged(adapters[2]).logits(tokens)
    assert np.std(got - want) < 0.1 * np.std(plain.logits(tokens) - want)


def test_16_bit_tensors(model, adapters, tmp_path):
    tensors, results = load_file(adapters[0] / WEIGHTS), []
    for dtype in (ml_dtypes.bfloat16, np.float32):
        copy = copy_of(adapters[0], tmp_path, np.dtype(dtype).name)
        save_file({name: t.astype(ml_dtypes.bfloat16).astype(dtype) for name, t in tensors.items()}, copy / WEIGHTS)
        results.append(model.sequence([5, 6], adapter=copy).logits())
    assert_close(*results)


def _add(name):
    return lambda path: save_file(load_file(path / WEIGHTS) | {name: np.ones((4, 64), np.float32)}, path / WEIGHTS)


def _two_experts(path):
    shapes = {"A": (4, 64), "B": (64, 4)}
    names = {f"model.layers.0.mlp.experts.{n}.up_proj.lora_{side}.weight": side for n in (0, 1) for side in shapes}
    save_file({name: np.ones(shapes[side], np.float32) for name, side in names.items()}, path / WEIGHTS)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (_two_experts, "a second module"),
        (lambda path: edit_json(path / "adapter_config.json", lambda c: c.update(use_dora=True)), "use_dora"),
        (lambda path: edit_json(path / "adapter_config.json", lambda c: c.update(peft_type="IA3")), "IA3"),
        (lambda path: edit_json(path / "adapter_config.json", lambda c: c.update(lora_alpha="x")), "lora_alpha"),
        (lambda path: edit_json(path / "adapter_config.json", lambda c: c.update(lora_alpha=10**400)), "lora_alpha"),
        (lambda path: (path / "adapter_config.json").unlink(), "adapter_config.json is missing"),
        (lambda path: (path / WEIGHTS).rename(path / "adapter_model.bin"), "pickled"),
        (lambda path: (path / WEIGHTS).write_bytes((path / WEIGHTS).read_bytes()[:-9]), "truncated"),
        (_add("base_model.model.lm_head.weight"), "lm_head.weight"),
        (_add("base_model.model.model.layers.0.mlp.up_proj.lora_A.weight"), "do not fit"),
    ],
)
def test_an_adapter_that_cannot_be_applied(model, adapters, tmp_path, spoil, message):
    spoil(copy := copy_of(adapters[0], tmp_path))
    with pytest.raises(genloop.ModelError, match=message):
        model.sequence([5], adapter=copy)


@pytest.mark.parametrize(
    ("settings", "message"), [({"num_hidden_layers": 3}, "layer 2"), ({"hidden_size": 128}, "128")]
)
def test_an_adapter_for_another_model(model, tmp_path, settings, message):
    other = kinds.write_adapter(tmp_path / "adapter", write_checkpoint(tmp_path / "other", **settings), ["q_proj"])
    with pytest.raises(genloop.InputError, match=message):
        model.sequence([5], adapter=other)


def configured(adapter, parent, **settings):
    copy = copy_of(adapter, parent)
    edit_json(copy / "adapter_config.json", lambda config: config.update(settings))
    return copy


@pytest.mark.parametrize("init", [True, False, "gaussian", "orthogonal", "eva", "mica", "nora"])
def test_inits_and_options_that_leave_the_base_alone(model, adapters, tmp_path, init):
    off = {"use_dora": False, "kasa_config": None, "rank_pattern": {}, "bias": "none", "an_option_to_come": None}
    harmless = {"lora_dropout": 0.1, "task_type": "CAUSAL_LM", "target_modules": ["q_proj", "v_proj"]}
    copy = configured(adapters[0], tmp_path, init_lora_weights=init, **off, **harmless)
    assert_fresh(model.sequence([5, 6, 7], adapter=copy), merged(adapters[0]))


@pytest.mark.parametrize(
    ("option", "value"),
    [
        *(("init_lora_weights", init) for init in ("astra", "pissa_niter_4", "OLoRA", "loftq", "an init to come")),
        ("alora_invocation_tokens", [5]),
        ("layer_replication", [[0, 2], [1, 2]]),
        ("kasa_config", {"beta": 1}),
        ("an_option_to_come", True),
        ("target_modules", ["q_proj"]),
    ],
)
def test_any_other_init_or_option_is_refused(model, adapters, tmp_path, option, value):
    with pytest.raises(genloop.ModelError, match=option):
        model.sequence([5], adapter=configured(adapters[0], tmp_path, **{option: value}))


def test_a_config_with_another_rank(model, adapters, tmp_path):
    """PEFT divides alpha by the config's rank."""
    with pytest.raises(genloop.ModelError, match="the rank 8, and the weights have 4"):
        model.sequence([5], adapter=configured(adapters[0], tmp_path, r=8))


def test_an_adapter_that_is_saved_again_while_it_is_read(model, adapters, tmp_path, monkeypatch):
    copy = copy_of(adapters[0], tmp_path)
    require_file = reader.require_file

    def save_again(path):
        shutil.copytree(adapters[1], copy, dirs_exist_ok=True)
        require_file(path)

    with monkeypatch.context() as patch, pytest.raises(genloop.ModelError, match="changed while it was being read"):
        patch.setattr(reader, "require_file", save_again)
        model.sequence([5], adapter=copy)
    assert_fresh(model.sequence([5, 6], adapter=copy), merged(adapters[1]))
