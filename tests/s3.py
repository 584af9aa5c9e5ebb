"""Runs an S3 server on loopback, either MinIO or moto's. `python -m tests.s3 PORT` starts moto's."""

import functools
import os
import shutil
import socket
import subprocess
import sys
import uuid
from contextlib import contextmanager
from pathlib import Path

from tests.support import wait_until

KINDS = ("minio", "moto")


def best_kind():
    return "minio" if shutil.which("minio") else "moto"


@contextmanager
def serving(kind, folder):
    """Yields the environment that reaches the server, which has the bucket `orch`."""
    import boto3
    from botocore.config import Config
    from botocore.exceptions import BotoCoreError, ClientError

    port, key, secret = _free_port(), "orch-test", "orch-test-secret"
    if kind == "minio":
        command = ["minio", "server", "--quiet", "--address", f"127.0.0.1:{port}", str(folder)]
    else:
        command = [sys.executable, "-m", "tests.s3", str(port)]
    env = {"MINIO_ROOT_USER": key, "MINIO_ROOT_PASSWORD": secret, "MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    server = subprocess.Popen(command, env=os.environ | env, cwd=Path(__file__).parent.parent, **quiet)
    url = f"http://127.0.0.1:{port}"
    config = Config(retries={"total_max_attempts": 1})
    client = boto3.client(
        "s3", "us-east-1", endpoint_url=url, aws_access_key_id=key, aws_secret_access_key=secret, config=config
    )

    def ready():
        try:
            return client.create_bucket(Bucket="orch")
        except (BotoCoreError, ClientError):
            return False

    try:
        wait_until(ready, "the S3 server to start")
        yield {"AWS_ENDPOINT_URL": url, "AWS_ACCESS_KEY_ID": key, "AWS_SECRET_ACCESS_KEY": secret}
    finally:
        server.kill()
        server.wait()


def new_store(server, monkeypatch):
    """Returns the URL of an empty store on a server, and puts the server's credentials into the environment."""
    for name, value in server.items():
        monkeypatch.setenv(name, value)
    return f"s3://orch/{uuid.uuid4().hex}"


def is_refused(client, operation, **request):
    """Returns whether the server answers a request with 403. Any other error is raised."""
    from botocore.exceptions import ClientError

    try:
        getattr(client, operation)(**request)
    except ClientError as error:
        if error.response["ResponseMetadata"]["HTTPStatusCode"] != 403:
            raise
        return True
    return False


def use_dedicated_key(monkeypatch):
    """Makes the server's key the store's dedicated key, which may go to a machine without being narrowed."""
    for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY"):
        monkeypatch.setenv(f"ORCH_STORE_{name}", os.environ[f"AWS_{name}"])
        monkeypatch.delenv(f"AWS_{name}")


def share_service_models():
    """Has all of this process's boto3 sessions share the services' descriptions, which take 0.1 s to parse."""
    import botocore.session

    botocore.session.create_loader = functools.cache(botocore.session.create_loader)


def _free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def let_moto_route_line_breaks():
    """Lets moto accept a line break in a key, as S3 does. moto's routes match keys with `.+`, which stops at one."""
    from moto.moto_server.utilities import RegexConverter

    original_init = RegexConverter.__init__
    RegexConverter.__init__ = lambda self, routes, pattern: original_init(self, routes, f"(?s:{pattern})")


if __name__ == "__main__":
    from moto.server import main

    let_moto_route_line_breaks()
    main(["-H", "127.0.0.1", "-p", sys.argv[1]])
