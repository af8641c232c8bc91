"""Turns the options of `model.sequence` into what a sequence is given: an adapter, an encoded source, and inputs."""

import functools
import os
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from genloop.core.content import token_ids
from genloop.errors import ContextLengthError, InputError, NumericsError
from genloop.executor.conditioning import NOTHING, Encoded, Given, array_digest
from genloop.executor.decoder_io import Ports
from genloop.loading.adapters import Adapter, adapter_stamps, find_adapter, read_adapter
from genloop.loading.decoder import Decoder
from genloop.loading.hub import fetch_adapter
from genloop.runtime.dtypes import is_float
from genloop.runtime.stage import Stage
from genloop.storage import store
from genloop.text.tokenizer import Tokenizer

MAX_SOURCE_TOKENS = 4096  # an encoder's memory grows with the square of this
_KEPT_ADAPTERS = 16


class Conditions:
    def __init__(self, decoder: Decoder, encoder: Stage | None, tokenizer: Tokenizer, ports: Ports) -> None:
        self._manifest, self._encoder, self._tokenizer, self._ports = decoder.manifest, encoder, tokenizer, ports
        self._device = decoder.stage.device
        self._encoded: weakref.WeakValueDictionary[str, Encoded] = weakref.WeakValueDictionary()
        self._fetch = functools.cache(fetch_adapter)  # so a hub id means one commit for as long as the model lives
        self._adapters = functools.lru_cache(_KEPT_ADAPTERS)(functools.partial(read_adapter, base=decoder))

    def given(self, adapter: Any = None, inputs: Any = None, source: Any = None, sample_rate: Any = None) -> Given:
        if self._encoder is None and (source is not None or sample_rate is not None):
            raise InputError("This model has no encoder, so it takes no source. Pass the prompt as the content.")
        if adapter is None and inputs is None and not self._ports.inputs:
            return NOTHING
        lora = None if adapter is None else self._adapter(find_adapter(adapter, self._fetch))
        encoded = self._encode(self._encoder, source, sample_rate) if self._encoder else None
        checked = self._ports.checked_inputs({} if inputs is None else inputs, encoded.outputs if encoded else {})
        arrays = {name: value for name, value in checked.items() if not callable(value)}
        # Nothing tells whether two callbacks compute the same, so such a sequence shares a prefix only with its forks.
        unique = os.urandom(16).hex() if len(arrays) < len(checked) else ""
        key = store.digest([lora and lora.digest, encoded and encoded.key, array_digest(arrays), unique])
        return Given(lora, encoded, checked, key)

    def _adapter(self, path: Path) -> Adapter:
        return self._adapters(path, adapter_stamps(path))

    def _encode(self, encoder: Stage, source: Any, sample_rate: Any) -> Encoded:
        arrays = self._source_inputs(encoder, source, sample_rate)
        if (encoded := self._encoded.get(key := array_digest(arrays))) is None:
            outputs = {name: held for name, held in encoder.run_held(arrays).items() if name in self._ports.inputs}
            first = next((held for held in outputs.values() if is_float(held.dtype)), None)
            if first is not None and not np.isfinite(encoder.device.download(first)).all():
                raise NumericsError(
                    "The encoder's output holds NaN or infinity. It overflows, or its weights are damaged: "
                    "export it again, or at a higher precision."
                )
            outputs = {name: self._device.holding(held) for name, held in outputs.items()}
            encoded = self._encoded[key] = Encoded(key, arrays, outputs)
        return encoded

    def _source_inputs(self, encoder: Stage, source: Any, sample_rate: Any) -> dict[str, NDArray[Any]]:
        reads_text = "input_ids" in encoder.inputs
        if source is None:
            kind = "text" if reads_text else "audio"
            raise InputError(f"This is an encoder-decoder model. Pass its {kind} as model.sequence(source=...).")
        if sample_rate is not None and (reads_text or isinstance(source, Mapping)):
            raise InputError("sample_rate is for a source that is an array of samples. Leave it out.")
        if reads_text:
            source = self._text_inputs(source if isinstance(source, Mapping) else {"input_ids": source})
        elif not isinstance(source, Mapping):
            from genloop.speech.whisper import source_inputs

            source = source_inputs(self._manifest, source, sample_rate)
        # A transformers extractor adds a mask that Whisper's encoder has no use for.
        used = (name for name in source if name != "attention_mask" or name in encoder.inputs)
        arrays = {name: encoder.conform(name, source[name]).copy() for name in used}
        for name, array in arrays.items():
            if array.shape[:1] != (1,) or not np.isfinite(array).all():
                raise InputError(f"The source's {name} must be one row of finite numbers. Use a sequence for each row.")
        return arrays

    def _text_inputs(self, source: Mapping[str, Any]) -> dict[str, Any]:
        ids = source.get("input_ids", ())
        if isinstance(ids, str):
            self._tokenizer.refuse_oversize(ids, MAX_SOURCE_TOKENS)
            ids = self._tokenizer.encode_source(ids)
        ids = token_ids(ids[0] if np.ndim(ids) == 2 and len(ids) == 1 else ids, self._manifest.vocab_size)
        if len(ids) > MAX_SOURCE_TOKENS:
            raise ContextLengthError(f"The source has {len(ids)} tokens, past the limit of {MAX_SOURCE_TOKENS}.")
        if not len(ids):
            raise InputError("The source has no tokens. Pass its text, or its input_ids.")
        if not np.all(np.asarray(source.get("attention_mask", 1)) == 1):
            raise InputError("The source's attention_mask has zeros. It needs no padding: leave those tokens out.")
        return {**source, "input_ids": ids[None], "attention_mask": np.ones_like(ids)[None]}
