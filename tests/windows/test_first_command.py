import os
import subprocess
import sys

import numpy as np
import pytest

from tests.support import first_command
from tests.support.helpers import ROOT


@pytest.mark.real
@pytest.mark.skipif("GENLOOP_LINUX_ANSWER" not in os.environ, reason="needs Linux's answer, from scripts/wine.py")
def test_the_readmes_first_command_gives_the_bits_of_linux():
    with np.load(os.environ["GENLOOP_LINUX_ANSWER"]) as linux:
        text, logits = str(linux["text"]), linux["logits"]
    command = [sys.executable, "-m", "genloop", *first_command.arguments()]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, timeout=1200)
    assert done.returncode == 0, done.stderr
    assert b"stock operators" not in done.stderr
    assert done.stdout.decode() == text + "\n"
    assert len(logits) > 20
    np.testing.assert_array_equal(first_command.answer()["logits"].view(np.uint32), logits.view(np.uint32))
