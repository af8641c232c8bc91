"""Sets up .venv if needed, and runs pytest with these arguments. `--extra NAME`, if first, also installs that extra."""

import os
import sys

from environments import ROOT, hand_over, product

os.chdir(ROOT)
extras = ["dev"]
arguments = sys.argv[1:]
if arguments[:1] == ["--extra"]:
    extras.append(arguments[1])
    arguments = arguments[2:]
hand_over(product(f"[{','.join(extras)}]"), "-m", "pytest", *arguments)
