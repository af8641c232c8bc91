import pytest

from genloop.cli.main import main
from tests.support.batches import strict_records


@pytest.fixture
def batch(folder, tmp_path, capsys):
    """Writes the input, runs the command, and returns the records, or else the one line of its refusal."""

    def run(name, content, *options, model=folder, output="out.jsonl"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        files = map(str, (model, tmp_path / name, tmp_path / output))
        status = main(["batch", *files, "--device", "cpu", "--max-tokens", "5", *map(str, options)])
        out, error = capsys.readouterr()
        assert (out, len(error.splitlines())) == ("", 1)
        if status and "tries them again" not in error:
            return error
        records = strict_records(tmp_path / output)
        failed = [record for record in records if "error" in record]
        assert status == bool(failed)
        if failed:
            assert f"{len(failed)} of the {len(records)} rows" in error
            assert f"line {failed[0]['line']}: " in error
        return records

    return run
