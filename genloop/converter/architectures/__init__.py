"""One file for each architecture. Text models are listed in text.py, and the others here, by their `model_type`."""

from genloop.converter.architectures.base import Architecture
from genloop.converter.architectures.gemma3_large import Gemma3Large
from genloop.converter.architectures.idefics3 import Idefics3Model
from genloop.converter.architectures.llava import LlavaModel
from genloop.converter.architectures.text import TEXT_MODELS, choose
from genloop.converter.architectures.whisper import Whisper
from genloop.converter.config import Config

ARCHITECTURES: dict[str, type[Architecture]] = {
    **TEXT_MODELS,
    "gemma3": Gemma3Large,
    "idefics3": Idefics3Model,
    "smolvlm": Idefics3Model,
    "llava": LlavaModel,
    "whisper": Whisper,
}


def architecture_of(config: Config) -> Architecture:
    return choose(config, ARCHITECTURES, "architecture")(config)
