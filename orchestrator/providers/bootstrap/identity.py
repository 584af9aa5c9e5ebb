"""Chooses the credentials with which a machine deletes itself: its own, wherever the provider gives it some."""

from __future__ import annotations

import contextlib
import os
import subprocess
from pathlib import Path
from typing import Any

from .nodes import Api, Node, api_of, pod_node
from .runpod_rest import RunPodRest

FIRST_PROCESS_ENV = Path("/proc/1/environ")
_AZ_LIMIT_S = 120


def own_api(provider: str, settings: dict[str, Any]) -> Api:
    """Returns the provider's API as this machine itself can use it."""
    if provider == "runpod" and (pod := _pod_identity()):
        return _OwnPod(*pod)
    if provider == "azure":
        _sign_in_to_azure()
    return api_of(provider, settings)


class _OwnPod(Api):
    """Uses the key that RunPod gives each pod, which can read and delete that pod but cannot list the others."""

    def __init__(self, pod_id: str, key: str) -> None:
        super().__init__("runpod", {})
        self._path, self._rest = f"pods/{pod_id}", RunPodRest(key)

    def nodes(self, cluster: str) -> list[Node]:
        node = pod_node(self._rest.call("GET", self._path))
        return [node] if node.cluster == cluster else []

    def delete(self, cluster: str) -> None:
        self._rest.call("DELETE", self._path)


def _pod_identity() -> tuple[str, str] | None:
    """Returns the pod's id and key. They are in the environment of its first process, which SSH does not inherit."""
    first_process_env: dict[str, str] = {}
    with contextlib.suppress(OSError):
        entries = os.fsdecode(FIRST_PROCESS_ENV.read_bytes()).split("\0")
        first_process_env = dict(entry.split("=", 1) for entry in entries if "=" in entry)
    for env in (first_process_env, os.environ):
        if env.get("RUNPOD_POD_ID") and env.get("RUNPOD_API_KEY"):
            return env["RUNPOD_POD_ID"], env["RUNPOD_API_KEY"]
    return None


def _sign_in_to_azure() -> None:
    """Signs `az` in as the machine, since SkyPilot's deletion and its autodown both take their token from `az`.

    SkyPilot gives each machine a managed identity whose role covers only the machine's resource group. A supervisor's
    machine is already signed in as the user, and must stay so in order to rent machines.
    """
    if _az("account", "show").returncode and (login := _az("login", "--identity")).returncode:
        raise OSError(f"`az login --identity` failed: {login.stderr.strip():.300}")


def _az(*arguments: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(["az", *arguments], capture_output=True, text=True, timeout=_AZ_LIMIT_S)
