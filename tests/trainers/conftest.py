import pytest

from tests.trainers.worker.rig import Rig


@pytest.fixture
def rig(tmp_path):
    rig = Rig(tmp_path)
    yield rig
    rig.close()


@pytest.fixture
def gateway(rig, s3_url, monkeypatch):
    """Moves the rig to a bucket. Workers reach it through this proxy, and the test directly."""
    from orchestrator.storage.open import open_store
    from tests.storage.proxy import proxied

    rig.store = open_store(s3_url)
    rig.store.list("")
    with proxied(monkeypatch) as proxy:
        yield proxy
