"""The benchmark's command: chooses the contenders and the measures from the flags, and gathers the results."""

import argparse
import platform
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import genloop
from genloop import arguments
from genloop.bench import drafting, drafting_report, strategies
from genloop.bench.contender import GENLOOP_BACKEND, Contender
from genloop.bench.report import render
from genloop.bench.suite import STEPS, TEXT, Plan, Suite, decode_name, prefill_name
from genloop.cli.generating import NO_DRAFTER, drafter_named
from genloop.cli.main import Parser, add_bench_options, load_options
from genloop.errors import ModelError
from genloop.manifest import PACKED_WEIGHTS, Manifest
from genloop.model import parts_of
from genloop.runtime import cores
from genloop.storage.files import write_json

if TYPE_CHECKING:
    from genloop.loading.prepare import Prepared

_LOOPS = "genloop.bench.loops"
_STOCK = {"kernels": "stock", "kv_cache": "auto"}


@dataclass(frozen=True)
class DecoderFacts:
    """What the benchmark needs to know about a model's decoder, and the public API does not tell."""

    manifest: Manifest
    prepared: "Prepared"
    has_extra_inputs: bool  # beyond tokens, positions, mask and cache
    cache_bytes_per_token: int


def _decoder_facts(model: genloop.Model) -> DecoderFacts:
    parts = parts_of(model)
    context = parts.context
    return DecoderFacts(parts.manifest, parts.decoder.prepared, bool(context.io.inputs), context.cache.bytes_per_token)


def make_parser(prog: str, description: str) -> Parser:
    parser = Parser(prog=prog, description=description)
    add_bench_options(parser)
    return parser


def thread_count(args: argparse.Namespace) -> int:
    """As many as `load` would open, which every contender then gets."""
    if args.threads is None:
        return cores.default_threads()
    return min(arguments.integer("--threads", args.threads, least=1), cores.most_threads())


def execute(
    args: argparse.Namespace, more_contenders: Iterable[Contender] = (), more_variants: Iterable[drafting.Variant] = ()
) -> None:
    """Runs the benchmark, and prints its tables."""
    arguments.integer("--rounds", args.rounds, least=1)
    arguments.integer("A length", min(args.contexts + args.prompts), least=1)
    drafters = drafting.Benchmark(args, more_variants) if drafting.is_asked_for(args) else None
    if args.json:
        args.json.open("a").close()  # an unwritable path fails now, not after minutes of measuring
    options: dict[str, Any] = load_options(args)
    options["threads"] = thread_count(args)
    options["kv_cache"] = args.kv_cache
    options["prefix_reuse"] = False  # or a repeated prompt would be found in the cache, and pass for a fast prefill
    model = genloop.load(args.model, **options)
    if "encoder" in model.stages or _decoder_facts(model).has_extra_inputs:
        raise ModelError(f"{args.model} needs more than tokens, and the benchmark has only those. Pass a text model.")
    if drafters:
        _time_drafters(args, drafters, model, options)
        return
    longest = max(model.context_length - STEPS, 1)
    contexts = sorted({min(length, longest) for length in args.contexts})
    prompts = sorted({min(length, longest) for length in args.prompts})
    plan = Plan(model.encode(TEXT), contexts, prompts, args.rounds)

    suite = Suite([*_contenders(args, model, options), *more_contenders], plan)
    drafter = None
    if args.strategies:
        if args.draft != NO_DRAFTER:
            drafter = drafter_named(args.draft, device=model.device, threads=options["threads"], prefix_reuse=False)
        suite.beams()
    elif args.batches:
        suite.batches()
    elif args.explain:
        suite.speed(details=False)
    else:
        suite.speed(details=True)
        suite.start_and_memory()
    results = _results(suite, model, args.model, options["threads"])
    if args.strategies:
        results["strategies"] = strategies.measure(model, drafter, args.rounds)
    if args.profile:
        from genloop.bench.operators import profile

        results["operators"] = profile(args.model, plan.tokens(prompts[0]), options)
    print(render(results))
    if args.json:
        write_json(args.json, results)


def _time_drafters(
    args: argparse.Namespace, benchmark: drafting.Benchmark, model: genloop.Model, options: dict[str, Any]
) -> None:
    results = {"setup": _setup(model, args.model, options["threads"]), **benchmark.run(model, options)}
    print(drafting_report.render(results))
    if args.json:
        write_json(args.json, results)
    drafting_report.require_matches(results)


def _contenders(args: argparse.Namespace, model: genloop.Model, options: dict[str, Any]) -> list[Contender]:
    """The first one is the baseline."""
    settings = {"source": args.model, **options}
    ours = Contender("genloop", GENLOOP_BACKEND, settings)
    if args.strategies or args.batches:
        return [ours]
    if args.explain:
        return _one_change_at_a_time(model, settings)
    contenders = [ours]
    if model.kernels == "native":
        contenders.append(Contender("genloop, stock", GENLOOP_BACKEND, settings | _STOCK))
    if _suits_a_plain_loop(_decoder_facts(model).manifest):
        contenders.append(_loop("plain loop", "PlainLoop", model, settings["threads"]))
    return contenders


def _one_change_at_a_time(model: genloop.Model, settings: dict[str, Any]) -> list[Contender]:
    """The contenders of --explain, from a plain loop to genloop as `settings` loads it."""
    facts = _decoder_facts(model)
    if not _suits_a_plain_loop(facts.manifest):
        raise ModelError(f"A plain loop cannot run {facts.manifest.decoder} as it is. Leave out --explain.")
    threads = settings["threads"]
    stock = settings | _STOCK
    contenders = [
        _loop("plain loop", "PlainLoop", model, threads),
        _loop("+ bound outputs", "BoundOutputs", model, threads),
    ]
    shares_cache_as_exported = not facts.prepared.obstacle and "shared cache" not in facts.prepared.rewrites
    if shares_cache_as_exported:
        contenders.append(_loop("+ shared cache", "SharedCache", model, threads))
        contenders.append(Contender("+ last-row logits", GENLOOP_BACKEND, stock))
    else:
        contenders.append(Contender("+ genloop's cache and rewrites", GENLOOP_BACKEND, stock))
    if model.kernels == "native":
        contenders.append(Contender("+ native kernels", GENLOOP_BACKEND, settings))
    return contenders


def _loop(name: str, class_name: str, model: genloop.Model, threads: int) -> Contender:
    """One of the loops in loops.py, on the graph that the model was loaded from."""
    manifest = _decoder_facts(model).manifest
    settings = {
        "source": str(manifest.decoder),
        "threads": threads,
        "device": model.device,
        "kv_heads": manifest.kv_heads,
        "head_dim": manifest.head_dim,
        "context_length": manifest.context_length,
        "cache": manifest.names.cache,
    }
    return Contender(name, f"{_LOOPS}:{class_name}", settings)


def _suits_a_plain_loop(manifest: Manifest) -> bool:
    """Whether the unchanged graph takes any number of tokens, and nothing but them and a cache."""
    from genloop.graph.file import GraphFile
    from genloop.graph.nodes import required_inputs

    if manifest.single_steps:
        return False
    names = manifest.names
    usual = {names.ids, names.mask, names.positions, *dict(names.cache)}
    return set(required_inputs(GraphFile(manifest.decoder).model.graph)) <= usual


def _setup(model: genloop.Model, source: str, threads: int) -> dict[str, Any]:
    import onnxruntime as ort

    return {
        "model": Path(source).name,
        "precision": model.precision,
        "device": model.device,
        "kernels": model.instruction_set or model.kernels,
        "cache": f"{_decoder_facts(model).cache_bytes_per_token} bytes a token",
        "threads": threads,
        "machine": platform.machine(),
        "onnxruntime": ort.__version__,
        "genloop": genloop.__version__,
    }


def _results(suite: Suite, model: genloop.Model, source: str, threads: int) -> dict[str, Any]:
    """What --json writes."""
    names = [contender.name for contender in suite.contenders]
    measures = [
        {"name": measure.name, "unit": measure.unit, "values": measure.medians(), "samples": measure.samples}
        for measure in suite.measures.values()
    ]
    return {
        "format": 1,
        "setup": _setup(model, source, threads),
        "contenders": names,
        "baseline": names[0],
        "measures": measures,
        "limit": _machine_limits(model, suite.plan, threads),
    }


def _machine_limits(model: genloop.Model, plan: Plan, threads: int) -> dict[str, Any]:
    from genloop.bench.limits import DecoderWork, multiply_rate, read_bandwidth
    from genloop.runtime.library import choose_library

    facts = _decoder_facts(model)
    bandwidth = read_bandwidth(threads)
    weight_bytes = _weight_bytes(facts)
    work = DecoderWork(facts.manifest.decoder, model.vocab_size, facts.manifest.head_dim)
    limits: dict[str, Any] = {
        "bytes_per_second": bandwidth,
        "weight_bytes": weight_bytes,
        "step_ms": 1e3 * weight_bytes / bandwidth,
        # By the name of the measure. The median step of a round is halfway through it.
        "cache_bytes": {
            decode_name(length): round(facts.cache_bytes_per_token * work.positions_read(length + STEPS // 2))
            for length in plan.contexts
        },
    }
    library = choose_library("native") if model.kernels == "native" else None
    if library:
        limits["multiplies_per_second"] = multiply_rate(library, threads)
        limits["multiplies_per_token"] = work.matmul_multiplies
        limits["multiplies"] = {prefill_name(length): work.prefill_multiplies(length) for length in plan.prompts}
    return limits


def _weight_bytes(facts: DecoderFacts) -> int:
    """The size of the native kernels' packed weights or, without those, of the graph and its data files."""
    packed = facts.prepared.graph.with_name(PACKED_WEIGHTS)
    if packed.exists() and packed.stat().st_size:
        return packed.stat().st_size
    graph = facts.manifest.decoder
    return sum(path.stat().st_size for path in graph.parent.glob(f"{graph.name}*"))
