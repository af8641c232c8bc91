"""An encoder on an accelerator is compared with the CPU's."""

import numpy as np
import pytest

import genloop
from genloop.model import backend_of
from genloop.runtime.device import Device
from genloop.runtime.stage import Binding, Stage
from tests.support.helpers import assert_close
from tests.support.parakeet import BLANK, melody, random_weights, tuned_weights, write_parakeet
from tests.support.vision import picture, write_pipeline

TUNE = [token % BLANK for token in range(12)]


@pytest.fixture
def ctc(tmp_path):
    return write_parakeet(tmp_path, "sherpa-onnx", tuned_weights("ctc"))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_sound_encoder_stays_on_the_device_and_is_checked_once(emulated, tmp_path, monkeypatch, precision):
    folder = write_parakeet(tmp_path, "sherpa-onnx", tuned_weights("ctc"), precision)
    assert genloop.load(folder, device="cuda").device.startswith("cuda")
    devices, run = [], Stage.run
    monkeypatch.setattr(Stage, "run", lambda self, feeds: devices.append(self.device.kind) or run(self, feeds))
    assert list(genloop.load(folder, device="cuda").transcribe(melody(TUNE), 16000).tokens) == TUNE
    assert set(devices) == {"cuda"}


@pytest.mark.parametrize("fault", [lambda frames: frames[..., ::-1], lambda frames: frames * np.nan])
def test_an_encoder_that_is_wrong_on_long_audio_moves_to_the_cpu(emulated, ctc, monkeypatch, fault):
    def faulty(self, feeds, run=Stage.run):
        ((name, frames),) = run(self, feeds).items()
        return {name: frames if self.device.is_cpu or frames.shape[1] < 32 else fault(frames)}

    monkeypatch.setattr(Stage, "run", faulty)
    for _ in ("checked", "remembered"):
        with pytest.warns(UserWarning, match="computes the encoder wrongly"):
            model = genloop.load(ctc, device="cuda")
        assert (model.device, list(model.transcribe(melody(TUNE), 16000).tokens)) == ("cpu", TUNE)


def test_an_encoder_that_the_cpu_cannot_run_is_said_to_be_unchecked(emulated, ctc, monkeypatch):
    def picky(self, open_session=Stage._open):
        if type(self.device) is Device:
            raise genloop.ModelError("No such operator.")
        return open_session(self)

    monkeypatch.setattr(Stage, "_open", picky)
    with pytest.warns(UserWarning, match="cannot be checked.*No such operator"):
        assert list(genloop.load(ctc, device="cuda").transcribe(melody(TUNE), 16000).tokens) == TUNE


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("family", ["idefics3", "idefics", "llava", "phi3v"])
def test_a_sound_vision_stage_stays_on_the_device(emulated, tmp_path, family):
    assert genloop.load(write_pipeline(tmp_path, family), device="cuda").stages["vision"].device.kind == "cuda"


@pytest.mark.parametrize(("kind", "role"), [("images", "vision"), ("encoder-decoder", "encoder")])
def test_a_fault_that_the_decoder_does_not_share(emulated, world, tmp_path, monkeypatch, kind, role):
    def faulty(self, feeds, names, memory, fetch=Binding.fetch):
        if self._stage.name == role and not self._stage.device.is_cpu:
            feeds = {name: np.flip(value, -1) for name, value in feeds.items()}
        return fetch(self, feeds, names, memory)

    def logits(model):
        if role == "vision":
            return model.sequence(model.prepare("Hi", images=[picture(0)])).logits()
        return model.sequence(**world(kind).ways[0].options).logits()

    monkeypatch.setenv("GENLOOP_CACHE", str(tmp_path))
    monkeypatch.setattr(Binding, "fetch", faulty)
    with pytest.warns(UserWarning, match=f"computes the {role}.* wrongly"):
        model = genloop.load(world(kind).path, device="cuda")
    assert (model.stages[role].device.kind, model.stages["decoder"].device.kind) == ("cpu", "cuda")
    assert_close(logits(model), logits(genloop.load(world(kind).path, device="cpu")))


@pytest.mark.webgpu
@pytest.mark.filterwarnings("ignore:.*computes the encoder wrongly")
@pytest.mark.parametrize("attends", [False, True])
def test_webgpu_hears_what_the_cpu_does(tmp_path, attends):
    """Mesa's lavapipe gets the attention wrong from 32 frames on."""
    folder = write_parakeet(tmp_path, "sherpa-onnx", random_weights("ctc"), attends=attends)
    cpu, webgpu = (genloop.load(folder, device=device) for device in ("cpu", "webgpu"))
    assert_close(*(backend_of(model)._encoder.encode(melody(TUNE)) for model in (webgpu, cpu)))
    assert attends or webgpu.device == "webgpu"
