"""Sets up genloop and its peers, each in an environment of its own, and compares them."""

import sys

from environments import ROOT, hand_over, product

hand_over(product(), ROOT / "bench" / "compare.py", *sys.argv[1:])
