"""Runs Whisper in genloop, transformers and faster-whisper, interleaved. Start it with the Python of .venv."""

import argparse
import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import soundfile

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from genloop.bench.contender import Contender  # noqa: E402
from genloop.cli.main import guarded  # noqa: E402
from scripts import environments, exports  # noqa: E402
from tests.support.speech import read_clips, word_errors  # noqa: E402

PATH = {"PYTHONPATH": str(ROOT)}
# The converter needs torch, so it runs in the reference environment, with faster-whisper's packages behind those.
CONVERT = (
    "import sys; sys.path.append(sys.argv[1]); from ctranslate2.converters import TransformersConverter as C; "
    "C(sys.argv[2], copy_files=['tokenizer.json', 'preprocessor_config.json']).convert(sys.argv[3], None, 'int8', True)"
)


def contender(name: str, runner: str, python: object = sys.executable, **settings: Any) -> Contender:
    return Contender(name, f"bench.peers.whispers:{runner}", settings, str(python), PATH)


def faster_whisper(hub_id: str, threads: int) -> Contender:
    python = environments.ensure(environments.OUTSIDE / "faster-whisper", [["faster-whisper", "psutil"]])

    def convert(folder: Path) -> None:
        where = subprocess.check_output(
            [python, "-c", "import sysconfig as s; print(s.get_path('purelib'))"], text=True
        )
        command = [environments.reference(), "-c", CONVERT, where.strip(), exports.checkpoint_of(hub_id), folder]
        subprocess.run(command, check=True, stdout=sys.stderr)

    folder = exports.made_once(f"ctranslate2-{hub_id.split('/')[-1]}", Path(__file__), convert)
    return contender("faster-whisper int8", "FasterWhisper", python, source=str(folder), threads=threads)


def speed(contenders: list[Contender], jobs: dict[str, list[tuple[Path, str]]], rounds: int) -> list[dict[str, Any]]:
    runs: dict[tuple[str, str], list[dict[str, Any]]] = {}
    with contextlib.ExitStack() as stack:
        workers = {each.name: stack.enter_context(each.started()) for each in contenders}
        for worker in workers.values():
            worker.ask("transcribe_all", [str(next(iter(jobs.values()))[0][0])])  # warms it up
        for _ in range(rounds):
            for job, clips in jobs.items():
                for name, worker in workers.items():
                    time.sleep(0.3)  # until the last one's threads have stopped spinning
                    runs.setdefault((job, name), []).append(
                        worker.ask("transcribe_all", [str(path) for path, _ in clips])
                    )
    rows = []
    for (job, name), own in runs.items():
        ratios = [theirs["seconds"] / ours["seconds"] for theirs, ours in zip(own, runs[job, "genloop"], strict=True)]
        row = {"audio": job, "runtime": name, "median s": round(statistics.median(run["seconds"] for run in own), 3)}
        row["genloop is faster by"] = round(statistics.median(ratios), 2)
        row["word errors"] = sum(map(word_errors, own[0]["texts"], (words for _, words in jobs[job])))
        rows.append(row)
    return rows


def memory(ours: Contender, speech: np.ndarray, scratch: Path) -> list[dict[str, Any]]:
    """The peak of a new process, over a file in which the speech comes once every two minutes."""
    rows = []
    for minutes in (6, 60):
        with soundfile.SoundFile(path := scratch / "long.flac", "w", 16000, 1) as file:
            for _ in range(minutes // 2):
                file.write(np.pad(speech, (0, 120 * 16000 - len(speech))))
        with ours.started() as worker:
            worker.ask("transcribe_all", [])
            rows.append({"minutes": minutes, "peak MiB": worker.peak_during("words_in_file", str(path)) >> 20})
    return rows


def print_table(rows: list[dict[str, Any]]) -> None:
    for cells in (rows[0], ["---"] * len(rows[0]), *(row.values() for row in rows)):
        print("|", " | ".join(map(str, cells)), "|")
    print(flush=True)


def compare(args: argparse.Namespace) -> None:
    ours = contender("genloop", "Genloop", source=args.model, threads=args.threads, precision=args.precision)
    contenders = [ours]
    if "transformers" in args.peers:
        settings = {"source": str(exports.checkpoint_of(args.model)), "threads": args.threads}
        contenders.append(contender("transformers", "Transformers", environments.reference(), **settings))
    if "faster-whisper" in args.peers:
        contenders.append(faster_whisper(args.model, args.threads))
    _, recordings, truths = zip(*read_clips(args.data).values(), strict=True)
    with tempfile.TemporaryDirectory() as scratch:
        paths = [Path(scratch, f"{index}.npy") for index in range(len(recordings) + 1)]
        for path, samples in zip(paths, [*recordings, np.concatenate(recordings * 3)], strict=True):
            np.save(path, samples)
        jobs = {
            "each clip": list(zip(paths, truths, strict=False)),
            "joined, 3 times": [(paths[-1], " ".join(truths * 3))],
        }
        print_table(results := speed(contenders, jobs, args.rounds))
        if not args.no_memory:
            print_table(peaks := memory(ours, np.concatenate(recordings), Path(scratch)))
            results += peaks
    if args.json:
        args.json.write_text(json.dumps(results, indent=2) + "\n", "utf-8")


if __name__ == "__main__":
    parser, peers = argparse.ArgumentParser(description=__doc__), ["transformers", "faster-whisper"]
    parser.add_argument("model", nargs="?", default="openai/whisper-base", help="a hub id")
    parser.add_argument("--data", type=Path, default=ROOT.parent / "shared/data", help="has speech/transcripts.tsv")
    parser.add_argument("--peers", nargs="*", choices=peers, default=peers)
    parser.add_argument("--precision")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--no-memory", action="store_true", help="skip the hour of audio")
    parser.add_argument("--json", type=Path, metavar="FILE")
    sys.exit(guarded(lambda: compare(parser.parse_args())))
