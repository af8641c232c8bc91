"""Makes a `Conditioning` from the options of `model.sequence`: it reads adapters, and runs the encoder on a source."""

import functools
import os
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from genloop.core.content import token_ids
from genloop.core.context import Context
from genloop.errors import ContextLengthError, InputError, NumericsError
from genloop.executor.conditioning import UNCONDITIONED, Conditioning, EncoderOutput, array_digest
from genloop.loading.adapters import Adapter, adapter_stamps, find_adapter, read_adapter
from genloop.loading.hub import fetch_adapter
from genloop.runtime.dtypes import is_float
from genloop.runtime.stage import Stage
from genloop.storage import roots, store

MAX_SOURCE_TOKENS = 4096  # an encoder's memory grows with the square of this
_KEPT_ADAPTERS = 16

AudioReader = Callable[[Any, Any], Mapping[str, Any]]  # from audio and its sample rate to the encoder's inputs


class ConditioningBuilder:
    def __init__(self, context: Context, encoder: Stage | None, read_audio: AudioReader) -> None:
        self.context = context
        self._encoder = encoder
        self._read_audio = read_audio
        self._encoder_outputs: weakref.WeakValueDictionary[str, EncoderOutput] = weakref.WeakValueDictionary()
        # A hub id means one commit for as long as the model lives.
        self._fetch = functools.cache(roots.with_this_cache(fetch_adapter))
        self._read_adapter = functools.lru_cache(_KEPT_ADAPTERS)(functools.partial(read_adapter, base=context.decoder))

    def make(
        self, adapter: Any = None, inputs: Any = None, source: Any = None, sample_rate: Any = None
    ) -> Conditioning:
        io = self.context.io
        if self._encoder is None and (source is not None or sample_rate is not None):
            raise InputError("This model has no encoder, so it takes no source. Pass the prompt as the content.")
        if adapter is None and inputs is None and not io.inputs:
            return UNCONDITIONED
        lora = None if adapter is None else self._adapter(adapter)
        encoded = self._encode(self._encoder, source, sample_rate) if self._encoder else None
        checked = io.checked_inputs({} if inputs is None else inputs, encoded.tensors if encoded else {})
        arrays = {name: value for name, value in checked.items() if not callable(value)}
        # Nothing tells whether two callbacks compute the same, so such a sequence shares a prefix only with its forks.
        has_callbacks = len(arrays) < len(checked)
        digests = [
            lora.digest if lora else None,
            encoded.key if encoded else None,
            array_digest(arrays),
            os.urandom(16).hex() if has_callbacks else "",
        ]
        return Conditioning(lora, encoded, checked, store.digest(digests))

    def forget_adapters(self) -> None:
        self._read_adapter.cache_clear()

    def _adapter(self, name: Any) -> Adapter:
        path = find_adapter(name, self._fetch)
        return self._read_adapter(path, adapter_stamps(path))

    def _encode(self, encoder: Stage, source: Any, sample_rate: Any) -> EncoderOutput:
        """The encoder runs once for a source, for as long as some sequence holds its output."""
        arrays = self._encoder_inputs(encoder, source, sample_rate)
        key = array_digest(arrays)
        encoded = self._encoder_outputs.get(key)
        if encoded is None:
            encoded = EncoderOutput(key, arrays, self._run_encoder(encoder, arrays))
            self._encoder_outputs[key] = encoded
        return encoded

    def _run_encoder(self, encoder: Stage, arrays: dict[str, NDArray[Any]]) -> dict[str, Any]:
        """The outputs that the decoder reads, on the decoder's device."""
        outputs = {name: held for name, held in encoder.run_held(arrays).items() if name in self.context.io.inputs}
        first_float = next((held for held in outputs.values() if is_float(held.dtype)), None)
        if first_float is not None and not np.isfinite(encoder.device.download(first_float)).all():
            raise NumericsError(
                "The encoder's output holds NaN or infinity. It overflows, or its weights are damaged: "
                "export it again, or at a higher precision."
            )
        device = self.context.decoder.stage.device
        return {name: device.holding(held) for name, held in outputs.items()}

    def _encoder_inputs(self, encoder: Stage, source: Any, sample_rate: Any) -> dict[str, NDArray[Any]]:
        reads_text = "input_ids" in encoder.inputs
        if source is None:
            kind = "text" if reads_text else "audio"
            raise InputError(f"This is an encoder-decoder model. Pass its {kind} as model.sequence(source=...).")
        if sample_rate is not None and (reads_text or isinstance(source, Mapping)):
            raise InputError("sample_rate is for a source that is an array of samples. Leave it out.")
        if reads_text:
            source = self._text_inputs(source if isinstance(source, Mapping) else {"input_ids": source})
        elif not isinstance(source, Mapping):
            source = self._read_audio(source, sample_rate)
        # A transformers extractor adds a mask that an audio encoder has no use for.
        used = [name for name in source if name != "attention_mask" or name in encoder.inputs]
        arrays = {name: encoder.conform(name, source[name]).copy() for name in used}
        for name, array in arrays.items():
            if array.shape[:1] != (1,) or not np.isfinite(array).all():
                raise InputError(f"The source's {name} must be one row of finite numbers. Use a sequence for each row.")
        return arrays

    def _text_inputs(self, source: Mapping[str, Any]) -> dict[str, Any]:
        """With `input_ids` and `attention_mask` as [1, tokens]."""
        tokenizer = self.context.tokenizer
        ids = source.get("input_ids", ())
        if isinstance(ids, str):
            tokenizer.refuse_oversize(ids, MAX_SOURCE_TOKENS)
            ids = tokenizer.encode_source(ids)
        is_batch_of_one = np.ndim(ids) == 2 and len(ids) == 1
        ids = token_ids(ids[0] if is_batch_of_one else ids, self.context.vocab_size)
        if len(ids) > MAX_SOURCE_TOKENS:
            raise ContextLengthError(f"The source has {len(ids)} tokens, past the limit of {MAX_SOURCE_TOKENS}.")
        if not len(ids):
            raise InputError("The source has no tokens. Pass its text, or its input_ids.")
        if not np.all(np.asarray(source.get("attention_mask", 1)) == 1):
            raise InputError("The source's attention_mask has zeros. It needs no padding: leave those tokens out.")
        return {**source, "input_ids": ids[None], "attention_mask": np.ones_like(ids)[None]}
