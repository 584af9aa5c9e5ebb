"""Runs the store's own tests on both S3 servers, since each is strict where the other is not."""

import shutil
from contextlib import ExitStack
from functools import cache

import pytest

from orchestrator.storage.open import open_store
from tests import s3


@pytest.fixture(scope="session")
def s3_servers(tmp_path_factory):
    """Yields a function that returns the server of a kind, and starts it when it is first asked for."""
    with ExitStack() as stack:

        @cache
        def start(kind):
            if kind == "minio" and not shutil.which("minio"):
                pytest.skip("MinIO is not on PATH.")
            return stack.enter_context(s3.serving(kind, tmp_path_factory.mktemp("s3")))

        yield start


@pytest.fixture(params=s3.KINDS)
def s3_server(request, s3_servers):
    return s3_servers(request.param)


@pytest.fixture(params=["folder", *s3.KINDS])
def store(request, s3_servers, tmp_path, monkeypatch):
    if request.param == "folder":
        return open_store(str(tmp_path / "store"))
    return open_store(s3.new_store(s3_servers(request.param), monkeypatch))
