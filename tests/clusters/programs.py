"""Finds the programs of Slurm and Kubernetes that install.sh has unpacked, and runs commands on a cluster's hosts."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.cloud.computers import PATH

FOLDER = Path(os.environ.get("TEST_CLUSTERS") or "/nonexistent")
DEBIAN, KUBERNETES = FOLDER / "debian", FOLDER / "kubernetes"


def require_programs():
    if not (FOLDER / "complete").exists():
        pytest.skip("run tests/clusters/install.sh FOLDER, and name that folder in TEST_CLUSTERS")


def run_on(host, script, check=True, **env):
    """Runs a shell script on a host as root, and returns its output."""
    command = host.command(["bash", "-ec", script])
    result = subprocess.run(command, env={"PATH": PATH} | env, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert not (check and result.returncode), result.stdout + result.stderr
    return result.stdout
