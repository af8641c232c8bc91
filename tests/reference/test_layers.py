"""Each layer's hidden states against transformers' `output_hidden_states`."""

import numpy as np
import pytest

import genloop
from genloop.model import parts_of
from scripts import environments
from tests.reference.test_kinds import CASES, made  # noqa: F401
from tests.reference.test_layouts import ENCODER_DECODERS, T5, TINY, WHISPER
from tests.support.architectures import write_architecture
from tests.support.exports import made_outside
from tests.support.helpers import assert_close, some_tokens

pytestmark = pytest.mark.reference

TOKENS = some_tokens(14)  # short of the long ropes' thresholds


def every_layer(path, tokens, kernels="auto", **options):
    model = genloop.load(path, device="cpu", precision="fp32", kernels=kernels)
    sequence = model.sequence(tokens, **options)
    layers = range(len(parts_of(model).manifest.names.layers))
    return np.stack([sequence.output("hidden_states", layer, len(tokens)) for layer in layers])


def check(outside, folder, checkpoints, python):
    """`checkpoints` names the checkpoint of each model in `folder`."""
    job = {"names": list(checkpoints.values()), "tokens": TOKENS}
    want = outside("hidden_states", folder, job, "outside_layers.py", python)
    for kernels in ("native", "stock"):
        assert_close(
            np.concatenate([every_layer(folder / name, TOKENS, kernels).ravel() for name in checkpoints]), want
        )


def test_conversions_and_each_exporter(made, outside):  # noqa: F811
    check(outside, made[0], {case: case.split("-")[0] for case in [*CASES, "lfm2-genai"]}, environments.reference)


def test_granite_whose_states_and_logits_are_scaled(outside, tmp_path):
    write_architecture(tmp_path / "granite", "granitemoehybrid")
    check(outside, tmp_path, {"granite": "granite"}, environments.reference)


def test_optimum_architectures(outside):
    """Against the transformers that they were traced from, whose Gemma 2 has no soft cap on attention."""
    check(outside, made_outside("tiny"), {name: f"{name}-checkpoint" for name in TINY}, environments.optimum)


@pytest.mark.real
@pytest.mark.parametrize(("kind", "name", "key"), [("whisper", WHISPER, "input_features"), ("t5", T5, "input_ids")])
def test_encoder_decoders(kind, name, key, outside):
    known = np.load(made_outside("encoder_decoders") / f"{kind}.npz")
    tokens = known["tokens"].tolist()
    job = {"tokens": tokens, "source": {key: known["source"].tolist()}}
    want = outside("decoder_hidden_states", name, job, "outside_layers.py")
    for family, folder in ENCODER_DECODERS.values():
        if family == kind:
            for got, layer in zip(every_layer(folder(), tokens, source={key: known["source"]}), want, strict=True):
                assert_close(got / layer.std(), layer / layer.std())
