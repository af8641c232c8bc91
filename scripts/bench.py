"""Sets up genloop and its peers, each in an environment of its own, and compares them."""

import os
import sys

from environments import ROOT, hand_over, product

python = product()
os.environ["PYTHONPATH"] = str(ROOT)  # bench/ and scripts/ are not installed
hand_over(python, ROOT / "bench" / "compare.py", *sys.argv[1:])
