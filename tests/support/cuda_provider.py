"""Opens and runs converted models on onnxruntime's CUDA provider, and prints what it did with them as JSON.

It runs as a program, with `cuda_libraries` on LD_LIBRARY_PATH. Its input lists each job's name, source and options.
"""

import json
import sys

import numpy as np
import onnxruntime as ort
from PIL import Image

import genloop
from genloop.core import self_check
from genloop.model import parts_of
from genloop.runtime.cuda import CudaDevice
from genloop.vision.encoder import ImageEncoder
from tests.support.cupy_emulation import Cupy
from tests.support.devices import count_replays


def recording(open_session):
    def open_recorded(device, graph, options):
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        return open_session(device, graph, options)

    return open_recorded


def on_the_cpu(session):
    parts = [part for part in session.get_provider_graph_assignment_info() if part.ep_name != CudaDevice.provider]
    return [node.op_type for part in parts for node in part.get_nodes()]


def exercise(model):
    """A prompt, an append of unequal lengths and steps. Each operator checks its inputs, though no kernel runs."""
    if "encoder" in model.stages:
        sequences = [model.sequence(source=np.zeros(16000, np.float32), sample_rate=16000)]
    elif "vision" in model.stages:
        sequences = [model.sequence(model.prepare("Hi", images=[Image.new("RGB", (40, 40))]))]
    else:
        sequences = [model.sequence([5, 6, 7]), model.sequence([8])]
    for counts in [(1, 1), (3, 2), *[(1, 1)] * 4]:
        for sequence, count in zip(sequences, counts, strict=False):
            sequence.append([9] * count)
        model.logits(sequences)


def report(source, options):
    model = genloop.load(source, device="cuda", **options)
    decoder, replays = model.stages["decoder"], count_replays(model)
    exercise(model)
    return {
        "on the CPU": [kind for stage in model.stages.values() for kind in on_the_cpu(stage.session)],
        "route": parts_of(model).context.route.name,
        "replays": sum(replays.values()),
        "inputs": list(decoder.inputs),
        "options": decoder.session.get_provider_options()[CudaDevice.provider],
    }


if __name__ == "__main__":
    sys.modules["cupy"] = Cupy()
    CudaDevice.open_session = recording(CudaDevice.open_session)
    # No value is computed, so the self-check has nothing to compare. It takes the route that it would try first.
    self_check._DecoderCheck.judge = lambda self, routes: self_check._Finding(passed=routes[0].name)
    self_check._judge_stage = lambda stage, *_: self_check._Finding(passed=stage.device.name)
    ImageEncoder._check = lambda *_: None  # it refuses features that are all zero
    reports = {name: report(source, options) for name, source, options in json.load(sys.stdin)}
    print(json.dumps({"onnxruntime": ort.__version__, "reports": reports}))
