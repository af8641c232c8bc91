"""Fast, exact generation loops on plain onnxruntime."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from genloop.errors import ContextLengthError, DeviceError, GenloopError, InputError, ModelError, NumericsError

__version__ = "0.2.0"

# onnxruntime reads this once, when it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

if TYPE_CHECKING:
    from genloop.chat import Chat
    from genloop.core.content import Inputs
    from genloop.core.context import ModelStats
    from genloop.decoding.drafts import Draft, Verdict
    from genloop.decoding.results import Generation, Stats, Step
    from genloop.decoding.run import Stream
    from genloop.decoding.scoring import Score
    from genloop.drafters import DraftModel, PromptLookup, SuffixDrafter
    from genloop.engine import Engine, Progress, Request
    from genloop.loader import load
    from genloop.loading.sources import convert
    from genloop.model import Model
    from genloop.runtime.stage import Stage
    from genloop.sampling.constraints import Choice, Grammar, JsonSchema, Regex
    from genloop.sampling.filters import MinP, Temperature, TopK, TopP
    from genloop.sampling.mirostat import Mirostat
    from genloop.sampling.processors import (
        BanSequences,
        Dry,
        FrequencyPenalty,
        LogitBias,
        NoRepeatNgram,
        PresencePenalty,
        RepetitionPenalty,
    )
    from genloop.sampling.sampler import Sampler, log_softmax
    from genloop.sampling.stateful import StatefulSampler
    from genloop.sequence import Sequence, beam_search
    from genloop.speech.transcript import Segment, Transcript

# Imported on first use, so that `import genloop` loads neither NumPy nor onnxruntime.
_LAZY = {
    "chat": ["Chat"],
    "core.content": ["Inputs"],
    "core.context": ["ModelStats"],
    "decoding.drafts": ["Draft", "Verdict"],
    "decoding.results": ["Generation", "Stats", "Step"],
    "decoding.run": ["Stream"],
    "decoding.scoring": ["Score"],
    "drafters": ["DraftModel", "PromptLookup", "SuffixDrafter"],
    "engine": ["Engine", "Progress", "Request"],
    "loading.sources": ["convert"],
    "model": ["Model"],
    "loader": ["load"],
    "runtime.stage": ["Stage"],
    "sampling.constraints": ["Choice", "Grammar", "JsonSchema", "Regex"],
    "sampling.filters": ["MinP", "Temperature", "TopK", "TopP"],
    "sampling.mirostat": ["Mirostat"],
    "sampling.processors": [
        "BanSequences",
        "Dry",
        "FrequencyPenalty",
        "LogitBias",
        "NoRepeatNgram",
        "PresencePenalty",
        "RepetitionPenalty",
    ],
    "sampling.sampler": ["Sampler", "log_softmax"],
    "sampling.stateful": ["StatefulSampler"],
    "sequence": ["Sequence", "beam_search"],
    "speech.transcript": ["Segment", "Transcript"],
}

__all__ = [
    "BanSequences",
    "Chat",
    "Choice",
    "ContextLengthError",
    "DeviceError",
    "Draft",
    "DraftModel",
    "Dry",
    "Engine",
    "FrequencyPenalty",
    "Generation",
    "GenloopError",
    "Grammar",
    "InputError",
    "Inputs",
    "JsonSchema",
    "LogitBias",
    "MinP",
    "Mirostat",
    "Model",
    "ModelError",
    "ModelStats",
    "NoRepeatNgram",
    "NumericsError",
    "PresencePenalty",
    "Progress",
    "PromptLookup",
    "Regex",
    "RepetitionPenalty",
    "Request",
    "Sampler",
    "Score",
    "Segment",
    "Sequence",
    "Stage",
    "StatefulSampler",
    "Stats",
    "Step",
    "Stream",
    "SuffixDrafter",
    "Temperature",
    "TopK",
    "TopP",
    "Transcript",
    "Verdict",
    "beam_search",
    "convert",
    "load",
    "log_softmax",
]


if not TYPE_CHECKING:  # with it, a type checker would accept any misspelt name

    def __getattr__(name: str) -> Any:
        for module, names in _LAZY.items():
            if name in names:
                globals()[name] = getattr(importlib.import_module(f"genloop.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module 'genloop' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
