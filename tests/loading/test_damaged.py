"""A damaged or unsupported model is a ModelError that names the file and the cause."""

import pytest

import genloop
from tests.support.architectures import write_architecture
from tests.support.helpers import copy_of, edit_json

DAMAGE = {
    "missing": (lambda path: path.unlink(), None),
    "empty": (lambda path: path.write_bytes(b""), "damaged"),
    "truncated": (lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 2]), "damaged"),
    "pointer": (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\nsize 5\n"), "git lfs pull"),
}
FILES = {
    "folder": ["model.onnx", "model.onnx.data", "genai_config.json", "tokenizer.json"],
    "checkpoint": ["model.safetensors", "config.json", "tokenizer.json"],
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize(("kind", "name"), [(kind, name) for kind in FILES for name in FILES[kind]])
def test_a_damaged_file(request, tmp_path, kind, name, damage):
    copy, (spoil, cause) = copy_of(request.getfixturevalue(kind), tmp_path), DAMAGE[damage]
    spoil(copy / name)
    with pytest.raises(genloop.ModelError, match=cause) as caught:
        genloop.load(copy)
    assert name in str(caught.value)
    assert str(copy) in str(caught.value)


def test_damage_after_a_good_load(folder, tmp_path):
    copy = copy_of(folder, tmp_path)
    genloop.load(copy)
    data = copy / "model.onnx.data"
    start = data.read_bytes()[:5000]
    data.unlink()
    data.write_bytes(start)
    with pytest.raises(genloop.ModelError, match="truncated"):
        genloop.load(copy)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: model.pop("decoder"), "decoder"),
        (lambda model: model.update(vocab_size=301), "300 in the graph and 301"),
        (lambda model: model.update(context_length="700"), "context_length"),
        (lambda model: model.update(eos_token_id="2"), "eos_token_id"),
        (lambda model: model["decoder"].update(filename="\0"), "not a possible file name"),
        (lambda model: model["decoder"].update(head_size=32), "16 in the graph and 32"),
        (lambda model: model["decoder"].update(num_hidden_layers=3), "past_key_values.2.key"),
        (lambda model: model["decoder"].update(num_hidden_layers=1), "past_key_values.1.key"),
    ],
)
def test_a_config_that_does_not_fit_its_graph(folder, tmp_path, change, message):
    copy = copy_of(folder, tmp_path)
    edit_json(copy / "genai_config.json", lambda config: change(config["model"]))
    with pytest.raises(genloop.ModelError, match=message):
        genloop.load(copy)


def test_things_that_are_no_model(checkpoint, tmp_path):
    (tmp_path / "pytorch_model.bin").touch()
    for source, message in [
        (tmp_path / "absent", "does not exist"),
        ("absent", "does not exist"),
        (checkpoint / "config.json", "not an .onnx file"),
        (tmp_path, "pickled"),
    ]:
        with pytest.raises(genloop.ModelError, match=message):
            genloop.load(source)
    for source in ("", None, 5):
        with pytest.raises(genloop.InputError, match="source"):
            genloop.load(source)


def test_a_token_that_is_not_text_is_unknown_like_any_other(checkpoint, tmp_path):
    def loaded(name, spelling):
        copy = copy_of(checkpoint, tmp_path / name)
        edit_json(copy / "tokenizer_config.json", lambda config: config.update(eos_token=spelling, bos_token=spelling))
        model = genloop.load(copy, device="cpu")
        return model.eos_ids, model.bos_id

    assert loaded("surrogate", "\ud800") == loaded("unknown", "<unknown>")


def test_a_huge_size_is_held_against_the_weights_before_anything_is_allocated(tmp_path):
    path = write_architecture(tmp_path / "whisper", "whisper")
    edit_json(path / "config.json", lambda config: config.update(num_mel_bins=10**30))
    with pytest.raises(genloop.ModelError, match="conv1.weight"):
        genloop.load(path, device="cpu")
