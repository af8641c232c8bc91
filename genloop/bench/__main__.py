"""`python -m genloop.bench`, which is the same as `genloop bench`."""

import sys

from genloop.bench.command import execute, make_parser
from genloop.cli.main import guarded

args = make_parser("python -m genloop.bench", "Measures genloop beside a plain loop on the same file.").parse_args()
sys.exit(guarded(lambda: execute(args)))
