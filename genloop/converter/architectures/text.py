"""The text architectures, by their `model_type`."""

from collections.abc import Mapping
from typing import TypeVar

from genloop.converter.architectures.base import TextModel
from genloop.converter.architectures.gemma3 import Gemma3
from genloop.converter.architectures.gpt2 import GPT2
from genloop.converter.architectures.granite import Granite, Granite4
from genloop.converter.architectures.llama import Llama
from genloop.converter.architectures.mistral import Mistral
from genloop.converter.architectures.phi3 import Phi3
from genloop.converter.architectures.qwen2 import Qwen2
from genloop.converter.architectures.qwen3 import Qwen3
from genloop.converter.architectures.smollm3 import SmolLM3
from genloop.converter.config import Config

T = TypeVar("T")

TEXT_MODELS: dict[str, type[TextModel]] = {
    "llama": Llama,
    "phi3": Phi3,
    "mistral": Mistral,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "gemma3_text": Gemma3,
    "smollm3": SmolLM3,
    "granite": Granite,
    "granitemoehybrid": Granite4,
    "gpt2": GPT2,
}


def choose(config: Config, known: Mapping[str, T], noun: str) -> T:
    """The entry of `known` for the config's model_type. `noun` names it in the error."""
    kind = config.get("model_type")
    if str(kind) not in known:
        raise config.unsupported(f"the {noun} {kind!r} (known: {', '.join(known)})")
    return known[kind]
