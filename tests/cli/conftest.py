"""`listed` gives the shapes of a dry run, and `table` the flag for a workload with that text."""

import pytest


@pytest.fixture
def listed(cli):
    def run(*arguments):
        outcome = cli("tune", "--dry-run", "--json", *arguments)
        assert outcome.status == 0, outcome.stderr
        return [{"op": entry["op"], **entry["shape"]} for entry in outcome.json()]

    return run


@pytest.fixture
def table(tmp_path):
    def write(text, encoding="utf-8"):
        (tmp_path / "shapes.csv").write_bytes(text.encode(encoding))
        return f"--workload={tmp_path / 'shapes.csv'}"

    return write
