"""`python -m bench.speech`: runs Whisper in genloop, transformers and faster-whisper, interleaved."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import soundfile

from bench.racing import THREADS, Peer, interleaved
from genloop.bench.contender import start_all
from genloop.bench.report import table
from genloop.cli.main import guarded
from scripts import environments, exports
from tests.support.speech import read_clips, word_errors

DATA = environments.ROOT.parent / "shared/data"
PEERS = ["transformers", "faster-whisper"]
# The converter needs torch, so it runs in the reference environment, with faster-whisper's packages behind those.
CONVERT = (
    "import sys; sys.path.append(sys.argv[1]); from ctranslate2.converters import TransformersConverter as C; "
    "C(sys.argv[2], copy_files=['tokenizer.json', 'preprocessor_config.json']).convert(sys.argv[3], None, 'int8', True)"
)


def contender(name: str, class_name: str, python: Path | None = None, **settings: Any) -> Peer:
    return Peer(name, f"bench.peers.whispers:{class_name}", settings, python)


def faster_whisper(hub_id: str, threads: int) -> Peer:
    python = environments.ensure(environments.OUTSIDE / "faster-whisper", [["faster-whisper", "psutil"]])

    def convert(folder: Path) -> None:
        where = subprocess.check_output(
            [python, "-c", "import sysconfig as s; print(s.get_path('purelib'))"], text=True
        )
        command = [environments.reference(), "-c", CONVERT, where.strip(), exports.checkpoint_of(hub_id), folder]
        subprocess.run(command, check=True, stdout=sys.stderr)

    folder = exports.made_once(f"ctranslate2-{hub_id.split('/')[-1]}", Path(__file__), convert)
    return contender("faster-whisper int8", "FasterWhisper", python, source=str(folder), threads=threads)


def speed(contenders: list[Peer], jobs: dict[str, list[tuple[Path, str]]], rounds: int) -> list[dict[str, Any]]:
    """Each job is a list of clips: the file of its samples, and its true words."""
    requests = [["transcribe_all", [str(path) for path, _ in clips]] for clips in jobs.values()]
    first_clip, _ = next(iter(jobs.values()))[0]
    with start_all(contenders) as workers:
        for worker in workers.values():
            worker.ask("transcribe_all", [str(first_clip)])  # warms it up
        answers = interleaved(workers, requests * rounds)
    rows = []
    for index, (job, clips) in enumerate(jobs.items()):
        runs = {name: own[index :: len(jobs)] for name, own in answers.items()}
        truths = [words for _, words in clips]
        seconds = {name: statistics.median(run["seconds"] for run in own) for name, own in runs.items()}
        for name, own in runs.items():
            row = {
                "audio": job,
                "runtime": name,
                "median s": round(seconds[name], 3),
                "genloop is faster by": round(seconds[name] / seconds["genloop"], 2),
                "word errors": sum(map(word_errors, own[0]["texts"], truths)),
            }
            rows.append(row)
    return rows


def memory(ours: Peer, speech: np.ndarray, scratch: Path) -> list[dict[str, Any]]:
    """The peak of a new process, over a file in which the speech comes once every two minutes."""
    rows = []
    path = scratch / "long.flac"
    for minutes in (6, 60):
        with soundfile.SoundFile(path, "w", 16000, 1) as file:
            for _ in range(minutes // 2):
                file.write(np.pad(speech, (0, 120 * 16000 - len(speech))))
        with ours.started() as worker:
            worker.ask("ready")
            rows.append({"minutes": minutes, "peak MiB": worker.peak_during("words_in_file", str(path)) >> 20})
    return rows


def print_table(rows: list[dict[str, Any]]) -> None:
    cells = [[str(value) for value in row.values()] for row in rows]
    print(table([list(rows[0]), *cells]), end="\n\n", flush=True)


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
        results = speed(contenders, jobs, args.rounds)
        print_table(results)
        if not args.no_memory:
            peaks = memory(ours, np.concatenate(recordings), Path(scratch))
            print_table(peaks)
            results += peaks
    if args.json:
        args.json.write_text(json.dumps(results, indent=2) + "\n", "utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="openai/whisper-base", help="a hub id")
    parser.add_argument("--data", type=Path, default=DATA, help="has speech/transcripts.tsv")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--precision")
    parser.add_argument("--threads", type=int, default=THREADS)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--no-memory", action="store_true", help="skip the hour of audio")
    parser.add_argument("--json", type=Path, metavar="FILE")
    sys.exit(guarded(lambda: compare(parser.parse_args())))
