"""The README's first command, as written, in a fresh checkout on a machine with no compiler."""

import re
import shutil
import subprocess

from genloop.runtime import compiler
from tests.support.helpers import ROOT, fresh_checkout, without_compilers


def test_the_first_command(tmp_path):
    line = re.search(r"^python3 scripts/run\.py .*", (ROOT / "README.md").read_text("utf-8"), re.MULTILINE)[0]
    checkout, environment = fresh_checkout(tmp_path / "checkout"), without_compilers(tmp_path / "bin")
    command = [shutil.which("bash"), "-c", line]
    done = subprocess.run(command, cwd=checkout, env=environment, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr
    assert re.search("scatter|light", done.stdout), done.stdout
    assert "stock operators" not in done.stderr
    assert len(list(checkout.glob("genloop/_kernels/genloop_*"))) == len(compiler.builds())
    assert not (tmp_path / "cache/kernels").exists()
    shutil.rmtree(tmp_path)
