"""The benchmark's command line, which the comparison with other runtimes shares."""

import argparse
import platform
from pathlib import Path
from typing import Any

import psutil

import genloop
from genloop import arguments
from genloop.bench import strategies
from genloop.bench.contender import Contender
from genloop.bench.report import render
from genloop.bench.suite import STEPS, TEXT, Plan, Suite
from genloop.cli.generating import drafter_named
from genloop.cli.main import DEFAULT_MODEL as DEFAULT_MODEL
from genloop.cli.main import Parser, add_bench_options, load_options
from genloop.errors import ModelError
from genloop.storage.files import write_json

_OURS, _LOOPS = "genloop.bench.runner:GenloopRunner", "genloop.bench.loops"


def make_parser(prog: str, description: str) -> Parser:
    parser = Parser(prog=prog, description=description)
    add_bench_options(parser)
    return parser


def execute(args: argparse.Namespace) -> None:
    """`genloop bench`"""
    run(args)


def run(args: argparse.Namespace, peers: list[Contender] | None = None) -> None:
    arguments.integer("--rounds", args.rounds, least=1)
    arguments.integer("A length", min(args.contexts + args.prompts), least=1)
    if args.json:
        args.json.open("a").close()  # fails now, not after minutes of measuring
    options: dict[str, Any] = load_options(args)
    options["threads"] = default_threads() if args.threads is None else args.threads
    model = genloop.load(args.model, **options)
    if "encoder" in model.stages or model._context.ports.inputs:
        raise ModelError(f"{args.model} needs more than tokens, and the benchmark has only those. Pass a text model.")
    room = max(model.context_length - STEPS, 1)
    contexts, prompts = (sorted({min(n, room) for n in lengths}) for lengths in (args.contexts, args.prompts))
    plan = Plan(model.encode(TEXT), contexts, prompts, args.rounds)

    suite = Suite(_contenders(args, model, options) + (peers or []), plan)
    if args.strategies:
        drafter = drafter_named(args.draft, device=model.device, threads=options["threads"])
        suite.beams()
    elif args.batches:
        suite.batches()
    else:
        suite.speed(details=not args.explain)
        if not args.explain:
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


def default_threads() -> int:
    return psutil.cpu_count(logical=False) or 1


def _contenders(args: argparse.Namespace, model: genloop.Model, options: dict[str, Any]) -> list[Contender]:
    manifest = model._manifest
    same_file = {"source": str(manifest.decoder), "threads": options["threads"], "device": model.device}
    same_file |= {name: getattr(manifest, name) for name in ("kv_heads", "head_dim", "context_length")}
    same_file["cache"] = manifest.names.cache
    ours = Contender("genloop", _OURS, {"source": args.model, **options})
    plain = Contender("plain loop", f"{_LOOPS}:PlainLoop", same_file)
    stock, is_native = ours.settings | {"kernels": "stock"}, model.kernels == "native"
    if args.strategies or args.batches:
        return [ours]
    is_plain = _suits_a_plain_loop(model)
    if not args.explain:
        return [ours, *[Contender("genloop, stock", _OURS, stock)] * is_native, *[plain] * is_plain]
    if not is_plain:
        raise ModelError(f"A plain loop cannot run {manifest.decoder} as it is. Leave out --explain.")
    in_place = not model._prepared.obstacle and "shared cache" not in model._prepared.rewrites
    ladder = [
        plain,
        Contender("+ bound outputs", f"{_LOOPS}:BoundOutputs", same_file),
        *[Contender("+ shared cache", f"{_LOOPS}:SharedCache", same_file)] * in_place,
        Contender("+ last-row logits" if in_place else "+ genloop's cache and rewrites", _OURS, stock),
    ]
    return ladder + [Contender("+ native kernels", _OURS, ours.settings)] * is_native


def _suits_a_plain_loop(model: genloop.Model) -> bool:
    """Whether the unchanged graph takes any number of tokens, and nothing but them and a cache."""
    from genloop.graph.file import GraphFile
    from genloop.graph.nodes import required_inputs

    manifest, names = model._manifest, model._manifest.names
    usual = {names.ids, names.mask, names.positions, *dict(names.cache)}
    return not manifest.single_steps and set(required_inputs(GraphFile(manifest.decoder).model.graph)) <= usual


def _results(suite: Suite, model: genloop.Model, source: str, threads: int) -> dict[str, Any]:
    import onnxruntime as ort

    from genloop.bench.limits import multiplies_per_token, multiply_rate, read_bandwidth
    from genloop.runtime.library import choose_library

    names = [contender.name for contender in suite.contenders]
    bandwidth, graph = read_bandwidth(threads), model._manifest.decoder
    packed = model._prepared.graph.with_name("packed.bin")
    weight_bytes = packed.stat().st_size if packed.exists() else 0
    weight_bytes = weight_bytes or sum(path.stat().st_size for path in graph.parent.glob(f"{graph.name}*"))
    setup = {
        "model": Path(source).name,
        "precision": model.precision,
        "device": model.device,
        "kernels": model.instruction_set or model.kernels,
        "threads": threads,
        "machine": platform.machine(),
        "onnxruntime": ort.__version__,
        "genloop": genloop.__version__,
    }
    measures = [
        {"name": m.name, "unit": m.unit, "values": {name: m.value(name) for name in m.samples}, "samples": m.samples}
        for m in suite.measures.values()
    ]
    limit = {"bytes_per_second": bandwidth, "weight_bytes": weight_bytes, "step_ms": 1e3 * weight_bytes / bandwidth}
    if library := model.kernels == "native" and choose_library("native"):
        limit["multiplies_per_second"] = multiply_rate(library, threads)
        limit["multiplies_per_token"] = multiplies_per_token(graph, model.vocab_size)
    return {
        "format": 1,
        "setup": setup,
        "contenders": names,
        "baseline": names[0],
        "measures": measures,
        "limit": limit,
    }
