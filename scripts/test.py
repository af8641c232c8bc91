"""Sets up .venv if needed, and runs pytest with these arguments. `--extra NAME`, if first, also installs that extra."""

import os
import sys

from environments import ROOT, hand_over, product

os.chdir(ROOT)
extra, rest = ([sys.argv[2]], sys.argv[3:]) if sys.argv[1:2] == ["--extra"] else ([], sys.argv[1:])
hand_over(product(f"[{','.join(['dev', *extra])}]"), "-m", "pytest", *rest)
