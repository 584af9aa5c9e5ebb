"""Provides the fixtures with which tests run real worker processes."""

import pytest

from tests.trainers.worker.harness import WorkerHarness


@pytest.fixture
def harness(tmp_path):
    harness = WorkerHarness(tmp_path)
    yield harness
    harness.close()


@pytest.fixture
def store_proxy(harness, s3_url, monkeypatch):
    """Moves the harness to a bucket, and yields the proxy through which workers reach it.

    The test reaches it directly.
    """
    from orchestrator.storage.open import open_store
    from tests.storage.proxy import proxied

    harness.store = open_store(s3_url)
    harness.store.list("")
    with proxied(monkeypatch) as proxy:
        yield proxy
