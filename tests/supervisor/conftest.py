import pytest

from tests.cli.script import ScriptRun


@pytest.fixture
def run(tmp_path):
    script = ScriptRun(tmp_path, tmp_path / "my store; $(x)")
    yield script
    script.close()
