"""The sampler that a model's publisher recommends in its configs."""

from pathlib import Path
from typing import Any

from genloop.errors import InputError, ModelError
from genloop.loading.configs import GENAI_CONFIG, GENERATION_CONFIG, ModelConfigs
from genloop.sampling.processors import NoRepeatNgram, RepetitionPenalty
from genloop.sampling.sampler import Processor, Sampler

_SETTINGS = ("do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "no_repeat_ngram_size")


class Recommendation:
    """Read at the load, since the folder may change afterwards. A fault in it is an error only once it is asked for."""

    def __init__(self, folder: Path) -> None:
        self._damage: str | None = None
        self._file = GENERATION_CONFIG
        self._settings: dict[str, Any] = {}
        configs = ModelConfigs(folder)
        try:
            self._settings = _stated(configs.generation)
            if not self._settings:
                self._file = GENAI_CONFIG
                self._settings = _stated(configs.genai.get("search"))
        except ModelError as error:
            self._damage = str(error)

    def sampler(self, seed: int | None) -> Sampler:
        if self._damage:
            raise ModelError(self._damage)
        try:
            sampler = _sampler_of(self._settings)
        except InputError as error:
            raise ModelError(
                f"The model's {self._file} has a wrong setting among {self._settings}: {error} "
                "Correct it, or make a Sampler yourself."
            ) from error
        sampler.seed = seed
        return sampler


def _stated(config: Any) -> dict[str, Any]:
    if not isinstance(config, dict):
        return {}
    return {name: config[name] for name in _SETTINGS if config.get(name) is not None}


def _sampler_of(settings: dict[str, Any]) -> Sampler:
    """As in transformers, only the penalties count without `do_sample`. 0 turns a filter off."""
    processors: list[Processor] = []
    if settings.get("repetition_penalty", 1) != 1:
        processors.append(RepetitionPenalty(settings["repetition_penalty"]))
    if settings.get("no_repeat_ngram_size"):
        processors.append(NoRepeatNgram(settings["no_repeat_ngram_size"]))
    do_sample = settings.get("do_sample", False)
    if do_sample not in (True, False):
        raise InputError(f"do_sample must be true or false, not {do_sample!r}.")
    if not do_sample:
        return Sampler(0, processors=processors)
    filters = {name: settings[name] for name in ("top_k", "top_p", "min_p") if settings.get(name, 0) != 0}
    return Sampler(settings.get("temperature", 1.0), processors=processors, **filters)
