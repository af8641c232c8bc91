"""Where a pass's time goes, by operator, from onnxruntime's profiler."""

import json
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import onnxruntime as ort

import genloop

_STEPS = 16


def profile(source: str, prompt: list[int], options: dict[str, Any]) -> dict[str, dict[str, float]]:
    """Milliseconds by operator, for the prompt's prefill and for one decode step after it.

    Profiling keeps the native steps apart as nodes, which adds a few microseconds to each.
    """
    with tempfile.TemporaryDirectory() as folder:
        settings = ort.SessionOptions()
        settings.enable_profiling = True
        settings.profile_file_prefix = str(Path(folder) / "profile")
        model = genloop.load(source, session_options=settings, **options)
        model.sequence(prompt[:1]).logits()  # pages the weights in
        sequence = model.sequence(prompt)
        sequence.logits()
        for _ in range(_STEPS):
            sequence.append(prompt[0])
            sequence.logits()
        events = json.loads(Path(model.stages["decoder"].session.end_profiling()).read_bytes())

    run_starts = sorted(event["ts"] for event in events if event["name"] == "model_run")
    prefill_start = run_starts[1]  # the first run only paged the weights in
    steps_start = run_starts[-_STEPS]
    prefill = Counter[str]()  # microseconds by operator
    step = Counter[str]()
    for event in events:
        if event["name"].endswith("_kernel_time") and event["ts"] >= prefill_start:
            operator = event["args"]["op_name"]
            name = f"native {event['name'].split('#')[0]}" if operator == "Chain" else operator
            totals = step if event["ts"] >= steps_start else prefill
            totals[name] += event["dur"]
    return {
        f"prefill of {len(prompt)}": {name: total / 1e3 for name, total in prefill.most_common()},
        f"step at {len(prompt)}": {name: total / 1e3 / _STEPS for name, total in step.most_common()},
    }
