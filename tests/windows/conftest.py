"""What differs on Windows. `python3 scripts/wine.py` runs these tests on Linux."""

import sys

collect_ignore_glob = [] if sys.platform == "win32" else ["test_*"]
