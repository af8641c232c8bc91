import sys

from genloop.bench.command import make_parser, run
from genloop.cli.main import guarded

args = make_parser("python -m genloop.bench", "Measures genloop beside a plain loop on the same file.").parse_args()
sys.exit(guarded(lambda: run(args)))
