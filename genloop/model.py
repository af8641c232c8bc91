"""Loading a model, and what belongs to the model as a whole."""

import dataclasses
import logging
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import onnxruntime as ort
import tokenizers
from numpy.typing import NDArray

from genloop import arguments
from genloop.core.content import Content, Inputs, token_ids
from genloop.core.context import Context
from genloop.core.sequence import read_logits
from genloop.errors import InputError, ModelError
from genloop.loading.genai import read_manifest
from genloop.loading.manifest import Manifest, Recipe
from genloop.loading.native.library import Library, choose_library
from genloop.loading.prepare import Prepared, prepare
from genloop.loading.session import checked_threads, open_decoder
from genloop.loading.sources import Source, resolve
from genloop.loading.variants import PRECISIONS
from genloop.runtime.device import Device, open_device
from genloop.runtime.stage import Stage
from genloop.sequence import Sequence
from genloop.text.template import ChatTemplate, Messages
from genloop.text.tokenizer import Tokenizer

_log = logging.getLogger("genloop")


class Model:
    """Made by `genloop.load`. Threads may share it."""

    def __init__(
        self,
        manifest: Manifest,
        prepared: Prepared,
        tokenizer: Tokenizer,
        decoder: Stage,
        device: Device,
        library: Library | None,
    ) -> None:
        self.vocab_size = manifest.vocab_size
        self.context_length = manifest.context_length
        self.eos_ids = manifest.eos_ids
        self.device = device.name
        self.kernels = "native" if library else "stock"
        self.instruction_set = library.instruction_set if library else None
        self.precision = prepared.precision
        self.stages = {"decoder": decoder}
        self._manifest, self._prepared, self._tokenizer = manifest, prepared, tokenizer
        self._template = ChatTemplate(manifest.folder, tokenizer, manifest.context_length)
        self._context = Context(decoder, manifest, device)

    def __repr__(self) -> str:
        return f"<Model {self._manifest.folder.name}: {self.precision} on {self.device}>"

    @property
    def tokenizer(self) -> tokenizers.Tokenizer:
        return self._tokenizer.backend

    @property
    def has_chat_template(self) -> bool:
        return self._template.exists

    @arguments.explains_options
    def encode(self, text: str, special: bool = True) -> list[int]:
        """Adds no BOS. With `special=False`, a control token's spelling is plain text."""
        return self._tokenizer.encode(text, special=special)

    @arguments.explains_options
    def decode(self, tokens: Iterable[int] | int, special: bool = False) -> str:
        """With `special=True`, control tokens are shown."""
        return self._tokenizer.decode(token_ids(tokens, self.vocab_size).tolist(), special=special)

    @arguments.explains_options
    def prepare(self, messages: Messages) -> Inputs:
        """The chat template applied, ready for the reply. A str is one user message."""
        ids = self._template.encode(self._template.render(messages))
        return Inputs(input_ids=np.array([ids], np.int64))

    @arguments.explains_options
    def sequence(self, content: Content | None = None) -> Sequence:
        """A new sequence. No template is applied."""
        sequence = Sequence(self._context, self._tokenizer)
        if content is not None:
            sequence.append(content)
        return sequence

    def logits(self, sequences: Iterable[Sequence]) -> NDArray[np.float32]:
        """`[len(sequences), vocab]`: the next token's logits for sequences of any lengths, computed together."""
        members = arguments.items("sequences", sequences, "Sequence objects")
        for index, member in enumerate(members):
            if not isinstance(member, Sequence):
                raise InputError(
                    f"Item {index} is a {type(member).__name__}. Make it a Sequence with model.sequence()."
                )
            if member._context is not self._context:
                raise InputError(f"Sequence {index} belongs to another model. Use model.sequence(seq.tokens).")
            member._require_tokens()
        distinct = list(dict.fromkeys(members))
        rows = dict(zip(distinct, read_logits(distinct, [1] * len(distinct)), strict=True))
        return np.concatenate([np.empty((0, self.vocab_size), np.float32), *(rows[member] for member in members)])


@arguments.explains_options
def load(
    source: Source,
    *,
    device: str = "auto",
    precision: str | None = None,
    threads: int | None = None,
    kernels: str = "auto",
    session_options: ort.SessionOptions | None = None,
    provider_options: Mapping[str, Any] | None = None,
) -> Model:
    """Loads a folder, an .onnx file or a hub id. A safetensors checkpoint is converted on first use, and cached."""
    if precision is not None:
        arguments.choice("precision", precision, PRECISIONS)
    if provider_options is not None and not isinstance(provider_options, Mapping):
        raise InputError(f"provider_options must be a dict, not {type(provider_options).__name__}.")
    arguments.choice("kernels", kernels, ("auto", "native", "stock"))
    threads = checked_threads(threads, session_options)
    target = open_device(device, provider_options)

    manifest = read_manifest(resolve(source, target.name, precision))
    tokenizer = Tokenizer(manifest.folder)
    library = choose_library(kernels)
    recipe = Recipe(
        lanes=library.lanes if library else 0,
        steps_apart=session_options is not None and session_options.enable_profiling,
        # A user's options may go on to serve other sessions, so they must not be told where this model's weights are.
        own_weights=session_options is not None,
    )
    prepared = prepare(manifest, recipe)
    if kernels == "native" and not prepared.native:
        raise ModelError(f"The native kernels cover no operator of {manifest.decoder}. Use kernels='stock'.")
    library = library if prepared.native else None
    if precision not in (None, prepared.precision):
        raise ModelError(
            f"{manifest.folder} holds an {prepared.precision} export, not {precision}. "
            "Leave out precision, or load the safetensors checkpoint to have it converted."
        )
    if prepared.context_length < manifest.context_length:
        _log.warning("The graph's rotary tables limit the context to %d tokens.", prepared.context_length)
    manifest = dataclasses.replace(
        manifest, context_length=prepared.context_length, eos_ids=manifest.eos_ids or tokenizer.eos_ids
    )
    decoder = open_decoder(prepared, target, library, threads, session_options)
    return Model(manifest, prepared, tokenizer, decoder, target, library)
