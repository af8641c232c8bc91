"""What differs on Arm. `python3 scripts/arm.py` runs these tests on x86-64."""

from genloop.runtime.compiler import architecture

collect_ignore_glob = [] if architecture() == "aarch64" else ["test_*"]
