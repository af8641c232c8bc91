"""Sets up .venv if needed, and runs pytest with these arguments."""

import os
import sys

from environments import ROOT, hand_over, product

os.chdir(ROOT)
hand_over(product("[dev]"), "-m", "pytest", *sys.argv[1:])
