"""Fixtures for the supervisor's tests."""

import pytest

from tests.cli.script_run import ScriptRun


@pytest.fixture
def run(tmp_path):
    """A run of a script, in a store whose path needs quoting in a shell."""
    script = ScriptRun(tmp_path, tmp_path / "my store; $(x)")
    yield script
    script.close()
