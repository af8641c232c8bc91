"""Loading a model, and what belongs to the model as a whole."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import onnxruntime as ort
import tokenizers
from numpy.typing import NDArray

from genloop import arguments, store
from genloop.core.cache import Slot
from genloop.core.content import Content, Inputs, token_ids
from genloop.core.context import Context, Route
from genloop.core.selfcheck import choose_route
from genloop.core.sequence import read_logits
from genloop.decoding.options import Options
from genloop.decoding.results import Generation
from genloop.engine import Engine, generate_all
from genloop.errors import DeviceError, InputError, ModelError, NumericsError
from genloop.loading.session import Decoder, Settings, open_decoder
from genloop.loading.sources import Source, find_manifest
from genloop.runtime.device import Device
from genloop.runtime.devices import automatic_devices, open_device
from genloop.sequence import Sequence
from genloop.text.template import ChatTemplate, Messages
from genloop.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from genloop.core.saving import Identity

_log = logging.getLogger("genloop")


class Model:
    """Made by `genloop.load`. Threads may share it."""

    def __init__(self, decoder: Decoder, tokenizer: Tokenizer) -> None:
        manifest = dataclasses.replace(decoder.manifest, eos_ids=decoder.manifest.eos_ids or tokenizer.eos_ids)
        self.vocab_size = manifest.vocab_size
        self.context_length = manifest.context_length
        self.eos_ids = manifest.eos_ids
        self.device = decoder.stage.device.name
        self.kernels = "native" if decoder.library else "stock"
        self.instruction_set = decoder.library.instruction_set if decoder.library else None
        self.precision = decoder.prepared.precision
        self.stages = {"decoder": decoder.stage}
        self._manifest, self._prepared, self._tokenizer = manifest, decoder.prepared, tokenizer
        self._template = ChatTemplate(manifest.folder, tokenizer, manifest.context_length)
        self._context = Context(decoder.stage, manifest, choose_route(decoder.stage, manifest, decoder.prepared))
        self._identity = functools.cache(functools.partial(_identify, decoder, self._context.route))
        if "native matmuls" in decoder.prepared.rewrites:
            # One pass pages the mapped weights in, so that the first sequence is as quick and as small as later ones.
            with contextlib.suppress(NumericsError):
                Context(decoder.stage, manifest, Route.SHARED).next_logits(Slot(), np.zeros(1, np.int64), 1)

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
        sequence = Sequence(self._context, self._tokenizer, self._identity)
        if content is not None:
            sequence.append(content)
        return sequence

    def generate(
        self, prompts: Iterable[Content | Sequence], *, max_batch: int = 8, **options: Any
    ) -> list[Generation]:
        """Generates for each prompt, batched, with the options of `Sequence.generate`. The results are in order.

        No template is applied. With a `Sampler`, prompt i draws from `sampler.spawn(i)`.
        """
        return generate_all(Engine(self, max_batch), prompts, Options(**options))

    def restore(self, path: Source) -> Sequence:
        """The sequence that `seq.save` wrote. If its cache is from another device or kernels, it is computed anew."""
        from genloop.core.saving import restore

        sequence = self.sequence()
        restore(sequence, arguments.path("path", path), self._identity)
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
        if not members:
            return np.empty((0, self.vocab_size), np.float32)
        rows = {member: row for row, member in enumerate(dict.fromkeys(members))}
        logits = self._context.device.to_host(read_logits(list(rows), [1] * len(rows)), copy=False)
        return logits if len(rows) == len(members) else logits[[rows[member] for member in members]]


def _identify(decoder: Decoder, route: Route) -> "Identity":
    from genloop.core.saving import Identity
    from genloop.loading.identity import files_digest, model_digest

    # Everything that shapes the cache's layout or its last bits.
    maker = decoder.library and decoder.library.path.name, ort.__version__, store.code_digest("loading")
    cache = [
        files_digest(decoder.prepared),
        decoder.stage.device.kind,
        decoder.stage.device.provider,
        route.value,
        maker,
    ]
    return Identity(model_digest(decoder.manifest, decoder.prepared), store.digest(cache))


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
    settings = Settings(precision, threads, kernels, session_options)
    if provider_options is not None and not isinstance(provider_options, Mapping):
        raise InputError(f"provider_options must be a dict, not {type(provider_options).__name__}.")
    if device != "auto" or kernels == "native":
        return _load(source, open_device("cpu" if device == "auto" else device, provider_options), settings)
    for kind, candidate in automatic_devices(provider_options):
        try:
            if isinstance(candidate, DeviceError):
                raise candidate
            model = _load(source, candidate, settings)
        except (DeviceError, ModelError) as error:
            if kind == "cpu":
                raise
            # A GPU that is there and still goes unused deserves notice.
            _log.log(logging.INFO if error is candidate else logging.WARNING, "Not using %s: %s", kind, error)
        else:
            break
    _log.info("Running on %s, with %s operators.", model.device, model.kernels)
    return model


def _load(source: Source, device: Device, settings: Settings) -> Model:
    if settings.kernels == "native" and not device.is_cpu:
        raise InputError(f"The native kernels run on the CPU, not on {device.name}. Leave out kernels.")
    manifest = find_manifest(source, device.kind, settings.precision)
    tokenizer = Tokenizer(manifest.folder)
    return Model(open_decoder(manifest, device, settings), tokenizer)
