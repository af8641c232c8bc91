"""Counts the instructions in each build's int4 matmul loop, and has llvm-mca time it: `python -m bench.inner_loops`."""

import argparse
import re
import subprocess
import tempfile
from pathlib import Path

from genloop.runtime import compiler
from genloop.runtime.library import SOURCES

PROCESSORS = {"avx512": "icelake-server", "avxvnni": "alderlake", "avx2": "znver3", "neon": "neoverse-v2"}
TURNS = 50
# These take the place of all the tiles that tile.c ends with.
TILES = """
void step(const TileArgs *args) { multiply(args, 1, (Format){4, 32, 0}, STORED); }
void full(const TileArgs *args) { multiply(args, TILE_ROWS, (Format){4, 32, 0}, STORED); }
void spread(const TileArgs *args) { multiply(args, TILE_ROWS, (Format){4, 32, 0}, SPREAD); }
"""


def assembly(build: str, architecture: str) -> str:
    command = compiler.cross_compiler(architecture, "linux")
    with tempfile.TemporaryDirectory() as folder:
        source, output = Path(folder, "tiles.c"), Path(folder, "tiles.s")
        source.write_text((SOURCES / "tile.c").read_text("utf-8").partition("EACH_TILE(DEFINE)")[0] + TILES, "utf-8")
        flags = [flag for flag in compiler.flags_for(build, command) if flag != "-shared"]
        flags += ["-g0", "-w", f"-I{SOURCES}", "-S"]
        subprocess.run([*command, *flags, source, "-o", output], check=True, stderr=subprocess.PIPE)
        return output.read_text("utf-8")


def loop_of(function: str, text: str) -> list[str]:
    """The instructions from a label to the jump back to it."""
    body = text.partition(f"\n{function}:")[2].partition(".Lfunc_end")[0]
    loop = re.search(r"^(\.LBB\w+):.*?\n\t(?:j\w+|b\.\w+)\t\1$", body, re.DOTALL | re.MULTILINE)
    return re.findall(r"^\t([a-z{].*)", loop[0], re.MULTILINE)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("builds", nargs="*", default=list(PROCESSORS))
    parser.add_argument("--mca", default="llvm-mca", help="of LLVM 16 or later")
    args = parser.parse_args()
    for build in args.builds:
        architecture = next(name for name, builds in compiler.BUILDS.items() if build in builds)
        text = assembly(build, architecture)
        for function in ("step", "full", "spread"):
            loop = loop_of(function, text)
            command = [args.mca, f"-mtriple={architecture}", f"-mcpu={PROCESSORS[build]}", f"-iterations={TURNS}"]
            report = subprocess.check_output(command, input="\n".join(loop), text=True)
            cycles = int(re.search(r"Total Cycles: +(\d+)", report)[1]) / TURNS
            dots = sum(bool(re.search("sdot|vpdpbusd|vpmaddubsw", line)) for line in loop)
            print(f"{build} {function}: {len(loop)} instructions, {dots} dots, {cycles:.0f} cycles")


if __name__ == "__main__":
    main()
