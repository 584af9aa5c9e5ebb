"""Provides what the benchmarks share: their options, the report of their figures, and an S3 server on loopback."""

import argparse
import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from orchestrator.cli import output

BUCKET = "orch"


@dataclass(frozen=True)
class Figure:
    """A measured value, with the target that it should meet."""

    name: str
    value: float
    target: float | None = None  # The target is a maximum unless `at_least`. None means that there is no target.
    at_least: bool = False

    @property
    def met(self) -> bool | None:
        if self.target is None:
            return None
        return bool(self.value >= self.target if self.at_least else self.value <= self.target)


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    """Returns a parser that has the options which every benchmark takes."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, metavar="DIR", help="the folder of benchmark data")
    parser.add_argument("--json", action="store_true", help="print one JSON document")
    return parser


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def as_rows(figures: Sequence[Figure]) -> list[dict[str, object]]:
    return [
        {"name": figure.name, "value": figure.value, "target": figure.target, "met": figure.met} for figure in figures
    ]


def report(figures: Sequence[Figure], as_json: bool, **extra: object) -> None:
    """Prints the figures as a table or as JSON. `extra` goes into the JSON document beside `figures`."""
    if as_json:
        output.show_json({"figures": as_rows(figures), **extra})
        return
    output.show_table(
        ["figure", ">value", ">target", "met"],
        [
            (figure.name, f"{figure.value:,.4g}", "", "")
            if figure.target is None
            else (
                figure.name,
                f"{figure.value:,.4g}",
                f"{'>=' if figure.at_least else '<='} {figure.target:,g}",
                "yes" if figure.met else "NO",
            )
            for figure in figures
        ],
    )


@contextmanager
def minio(folder: Path) -> Iterator[dict[str, str]]:
    """Runs MinIO with its data in `folder` and an empty bucket, and yields the environment variables that reach it."""
    if shutil.which("minio") is None:
        sys.exit("This benchmark needs MinIO's server on PATH, as `minio` (conda-forge: minio-server).")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    key, secret = "orch-bench", "orch-bench-secret"
    settings = {"MINIO_ROOT_USER": key, "MINIO_ROOT_PASSWORD": secret, "MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
    env = {
        "AWS_ENDPOINT_URL": f"http://{address}",
        "AWS_ACCESS_KEY_ID": key,
        "AWS_SECRET_ACCESS_KEY": secret,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    for name in [name for name in os.environ if name.startswith("ORCH_STORE_")]:
        del os.environ[name]  # These would lead the store to the user's own bucket.
    folder.mkdir(parents=True, exist_ok=True)
    command = ["minio", "server", "--quiet", "--address", address, str(folder)]
    server = subprocess.Popen(command, env=os.environ | settings, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        _create_bucket(env["AWS_ENDPOINT_URL"], key, secret)
        yield env
    finally:
        server.kill()
        server.wait()


def _create_bucket(endpoint: str, key: str, secret: str) -> None:
    import boto3
    from botocore.config import Config
    from botocore.exceptions import BotoCoreError, ClientError

    config = Config(retries={"total_max_attempts": 1})
    client = boto3.Session(key, secret, region_name="us-east-1").client("s3", endpoint_url=endpoint, config=config)
    for _ in range(600):
        try:
            client.create_bucket(Bucket=BUCKET)
        except (BotoCoreError, ClientError):
            time.sleep(0.2)
        else:
            return
    sys.exit("MinIO did not start within two minutes.")
