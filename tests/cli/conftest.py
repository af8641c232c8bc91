import io
import sys

import pytest

from genloop.cli.main import main


@pytest.fixture
def cli(capsys, monkeypatch):
    def run(*words, stdin=b"", status=0):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin), "utf-8"))
        try:
            code = main(list(map(str, words)))
        except SystemExit as exit:
            code = exit.code
        captured = capsys.readouterr()
        assert code == status, captured.err
        return captured

    return run
