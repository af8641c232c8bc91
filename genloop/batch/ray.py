"""Batches on Ray Data. Needs the extra `ray`."""

import hashlib
import itertools
import json
import logging
import logging.handlers
import math
import os
import queue
import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypedDict, Unpack

import numpy as np

from genloop.batch.fields import IMAGE_COLUMNS, column_name
from genloop.batch.reading import Row
from genloop.batch.results import carried_fields
from genloop.batch.rows import Answer, RowRunner
from genloop.errors import DeviceError, GenloopError
from genloop.loader import load, warn_once
from genloop.runtime.installing import extra_command

_WINDOW = 50_000  # rows handed to Ray at a time
_BLOCK = 64  # rows in one call of an actor
_STRUCTS = ("messages", "tools", "chat_template_kwargs")


class RowOptions(TypedDict, total=False):
    """How rows are run, and then the defaults for their fields."""

    raw: bool
    max_batch: int
    image_folder: str | Path
    max_tokens: int | None
    min_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    seed: int | None
    stop: str | int | Iterable[str | int] | None
    regex: str | None
    json_schema: Mapping[str, Any] | str | None
    system: str | None
    tools: Iterable[Mapping[str, Any]] | str | None
    chat_template_kwargs: Mapping[str, Any] | str | None
    add_generation_prompt: bool | None
    continue_final_message: bool | None
    max_tiles: int | None
    resolution: int | None


class Generate:
    """For `dataset.map_batches(Generate, fn_constructor_args=[model])`, with one model in each actor.

    Rows have the columns of a batch file. `load_options` go to `genloop.load`, and the other options are the rows'
    defaults. A row's random numbers come from the seed and its `id` column, or without one from its content, so they
    do not depend on how Ray splits the data.
    """

    def __init__(
        self, model: str, *, load_options: Mapping[str, Any] | None = None, **options: Unpack[RowOptions]
    ) -> None:
        self._model = load(model, **(load_options or {}))
        self._runner = RowRunner(self._model, **options)

    def __repr__(self) -> str:
        return f"<Generate with {self._model!r}>"

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        cells_by_row = zip(*batch.values(), strict=True)
        rows = (_row(dict(zip(batch, cells, strict=True))) for cells in cells_by_row)
        answers = [answer for _, answer in self._runner.answers(rows)]
        columns = carried_fields(dict(batch))
        # No value is None, since a column of nothing but None has another type than in the next block.
        for name in ("text", "finish_reason", "error"):
            columns[name] = np.array([answer.get(name, "") for answer in answers], object)
        columns["new_tokens"] = np.array([answer.get("new_tokens", 0) for answer in answers], np.int64)
        return columns


class _GenerateRows(Generate):
    """Rows of a file travel as JSON, since their fields need not fit one table.

    Nobody sees an actor's log, so the warnings of its load, such as that of an unused GPU, go back with the answers.
    """

    def __init__(self, model: str, **options: Any) -> None:
        records: queue.SimpleQueue[logging.LogRecord] = queue.SimpleQueue()
        handler = logging.handlers.QueueHandler(records)
        handler.setLevel(logging.WARNING)
        logging.getLogger("genloop").addHandler(handler)
        try:
            super().__init__(model, **options)
        finally:
            logging.getLogger("genloop").removeHandler(handler)
        self._warnings = json.dumps([records.get().getMessage() for _ in range(records.qsize())])

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        rows = (Row(**json.loads(row)) for row in batch["row"])
        pairs = [json.dumps([row.index, answer]) for row, answer in self._runner.answers(rows)]
        return {"pair": pairs, "warnings": [self._warnings] * len(pairs)}


def _row(cells: Mapping[str, Any]) -> Row:
    try:
        fields = {name: _cell(column_name(name), value) for name, value in cells.items()}
        return Row(_random_stream_index(fields), 0, _without_padding(fields), is_tabular=True)
    except RecursionError:
        return Row(0, 0, {}, "It is nested too deeply. Flatten it.")


def _cell(column: str, value: Any) -> Any:
    return _image_cell(value) if column in IMAGE_COLUMNS else _plain(value)


def _without_padding(fields: Mapping[str, Any]) -> dict[str, Any]:
    """A table gives each struct of a column the others' keys too, as nulls, and a template would print those."""
    return {name: _without_nulls(value) if column_name(name) in _STRUCTS else value for name, value in fields.items()}


def _without_nulls(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_without_nulls, value))
    if not isinstance(value, dict):
        return value
    kept = {name: _without_nulls(member) for name, member in value.items() if member is not None}
    if "role" in value and "content" in value:  # a tool call's is null
        kept.setdefault("content", None)
    return kept


def _plain(value: Any) -> Any:
    """A table's cell as JSON would have it. NaN is a missing value."""
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    if isinstance(value, list):
        return list(map(_plain, value))
    if isinstance(value, dict):
        return {name: _plain(member) for name, member in value.items()}
    return None if isinstance(value, float) and math.isnan(value) else value


def _image_cell(value: Any) -> Any:
    """An array of pixels stays an array. Any other array is a list of images."""
    if isinstance(value, np.ndarray):
        is_pixels = value.dtype.kind in "biuf" and value.ndim > 1
        return value if is_pixels else list(map(_image_cell, value))
    return _plain(value)


def _random_stream_index(fields: Mapping[str, Any]) -> int:
    """The index for `Sampler.spawn`: the row's `id` if that is a natural number, or else a hash of its content."""
    fields = {column_name(name): value for name, value in fields.items()}
    if isinstance(fields.get("id"), int) and fields["id"] >= 0:
        return int(fields["id"])
    content = json.dumps([fields.get(name) for name in ("id", "prompt", "messages")], default=str)
    return int.from_bytes(hashlib.sha256(content.encode()).digest()[:8])


def answers_on_ray(
    rows: Iterable[Row], address: str, actors: int, model: str, **options: Any
) -> Iterator[tuple[Row, Answer]]:
    """Yields each row with its answer, in order. The address "local" starts a Ray on this machine."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    try:
        import ray
        import ray.data
    except ImportError as error:
        raise GenloopError(f"--ray needs Ray. Run `{extra_command('ray')}`.") from error
    source = iter(rows)
    try:
        local = {"include_dashboard": False} if address == "local" else {}
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **local)
        context = ray.data.DataContext.get_current()
        context.enable_progress_bars = False
        context.execution_options.preserve_order = True
        logging.getLogger("ray.data").setLevel(logging.CRITICAL)
        cores = max(int(ray.cluster_resources().get("CPU", 1)), 1)
        loading = dict(options.get("load_options") or {})
        if not loading.get("threads"):
            loading["threads"] = max(min(cores // actors, os.cpu_count() or 1), 1)
        options["load_options"] = loading
        gpu_share = _gpu_share(loading, int(ray.cluster_resources().get("GPU", 0)), actors, address == "local")
        # An actor with a GPU reserves no cores: the GPU's node may have fewer than its share of the cluster's.
        core_share = min(loading["threads"], cores / actors) if cores >= actors and not gpu_share else 0
        while window := list(itertools.islice(source, _WINDOW)):
            items = [{"row": json.dumps(vars(row))} for row in window]
            dataset = ray.data.from_items(items, override_num_blocks=math.ceil(len(items) / _BLOCK))
            answered = dataset.map_batches(
                _GenerateRows,
                batch_size=_BLOCK,
                fn_constructor_args=[model],
                fn_constructor_kwargs=options,
                compute=ray.data.ActorPoolStrategy(size=actors),
                num_cpus=core_share,
                num_gpus=gpu_share,
            )
            yield from _in_order(window, answered.iter_batches(batch_size=None))
    except (ray.exceptions.RayError, ConnectionError) as error:
        raise GenloopError(f"Ray failed: {str(error).strip().splitlines()[-1]}") from error
    finally:
        ray.shutdown()


def _gpu_share(load_options: Mapping[str, Any], gpus: int, actors: int, is_local: bool) -> float:
    """How much of a GPU each actor asks for. Ray hides the others from it, and numbers its own from 0."""
    device = str(load_options.get("device") or "auto").lower()
    if device.startswith("cuda"):
        if re.search(r":0*[1-9]", device):
            raise DeviceError(
                f"Ray chooses each actor's GPU, so {device} cannot be named. Use the device cuda, and set "
                "CUDA_VISIBLE_DEVICES where Ray starts to say which GPUs it may use."
            )
        if not gpus and is_local:
            raise DeviceError(
                "Ray finds no GPU for the device cuda. Check it with `nvidia-smi`, or use the device cpu."
            )
    elif device != "auto" or not gpus or load_options.get("kernels") == "native":
        return 0.0
    if not gpus:  # a cluster may add nodes on demand
        return 1.0
    return math.floor(10_000 / math.ceil(actors / gpus)) / 10_000  # Ray counts in ten-thousandths


def _in_order(rows: list[Row], batches: Iterable[Mapping[str, Any]]) -> Iterator[tuple[Row, Answer]]:
    """Pairs the rows with the answers from `_GenerateRows`. An answer that comes early waits for its turn."""
    waiting = deque(rows)
    arrived: dict[int, Answer] = {}  # by the row's index
    for batch in batches:
        for warnings in set(batch["warnings"]):
            for message in json.loads(warnings):
                warn_once(message)
        for pair in batch["pair"]:
            index, answer = json.loads(pair)
            arrived[index] = answer
        while waiting and waiting[0].index in arrived:
            row = waiting.popleft()
            yield row, arrived.pop(row.index)
