"""Provides MinIO, which enforces a key's policy, and the test cloud's AWS, which stands in for IAM."""

import shutil

import pytest

from tests.cloud import aws_api, aws_iam
from tests.cloud.servers import serve_http


@pytest.fixture
def minio_url(request):
    if not shutil.which("minio"):
        pytest.skip("MinIO is not on PATH.")
    return request.getfixturevalue("s3_url")


@pytest.fixture
def aws(tmp_path, monkeypatch):
    """Yields an AWS account on loopback, with a bucket. The user's own key is in the environment."""
    servers = []
    account = aws_api.Aws(None, servers.append, tmp_path)
    monkeypatch.setattr(account, "_start", lambda *_: None)  # The account's machines never boot.
    monkeypatch.setenv("MOTO_AMIS_PATH", "")
    account.open()
    servers.append(server := serve_http(0, account.respond, address="127.0.0.1"))
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_address[1]}")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", aws_iam.USER_KEY_ID)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", account.api_key)
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr("orchestrator.storage.s3.S3Store.service", "s3")
    monkeypatch.setattr("orchestrator.credentials.aws_roles._NEW_PROFILE_S", 0)
    yield account
    server.shutdown()
    server.server_close()
