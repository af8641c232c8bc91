"""Sets up .venv if needed, and runs the genloop command with these arguments."""

import sys

from environments import hand_over, product

hand_over(product(), "-m", "genloop", *sys.argv[1:])
