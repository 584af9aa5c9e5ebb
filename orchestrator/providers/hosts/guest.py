"""The host agent, which does all that orch does on the user's own host.

This file is sent with each request, and runs alone on the host's Python 3.8 or later. `answer` is its entry point. A
"machine" is one job's allocation on the host: some GPUs, a folder and a tree of processes.

The agent writes only inside its one folder. It signals only processes that have the machine's name in the variable
MARK, and their descendants. It claims a GPU by binding an abstract Unix socket that is named after the GPU. Such a
claim needs no file, holds across users and folders, and ends with the job, however the job ends.
"""

from __future__ import annotations

import base64
import csv
import errno
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

FOLDER = ".orch-guest"
MARK = "ORCH_GUEST"
_BUSY_MEMORY_SHARE, _BUSY_PERCENT = 0.15, 50  # A GPU above either limit is busy. Driving a desktop takes less.
_CLAIM_TRIES = 4  # The tries are a second apart, since a GPU looks busy for a moment after its last job.
_LEFT_BEHIND_S = 2 * 3600  # A dead machine's folder is removed once it is this old.
_EXIT_WAIT_S = 30
_FIELDS = (
    "index",
    "uuid",
    "name",
    "memory.total",
    "memory.used",
    "utilization.gpu",
    "compute_cap",
    "driver_version",
    "mig.mode.current",
)
OLDEST_DRIVER = 525
# Windows Subsystem for Linux keeps nvidia-smi here.
_WSL_TOOLS = "/usr/lib/wsl/lib"


class HostError(Exception):
    """The host cannot do what was asked. The message is shown to the user."""


def survey(folder: str) -> dict[str, Any]:
    """Returns the host's GPUs, cores, memory and disk, and what earlier runs have cached there. It writes nothing."""
    root = _root(folder)
    if not os.access(root if root.exists() else root.parent, os.W_OK | os.X_OK):
        raise HostError(f"{root.parent} is not a folder that this user can write in.")
    has_uv = shutil.which("uv", path=_search_path(root))
    if not has_uv and subprocess.run(["python3", "-B", "-m", "pip", "--version"], capture_output=True).returncode:
        raise HostError("It has neither uv nor pip, with which orch installs its packages. Install one of them there.")
    memory = dict(line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines())
    return {
        "gpus": _gpus(),
        "cores": len(os.sched_getaffinity(0)),
        "ram_gib": int(memory["MemTotal:"]) / 2**20,
        "free_ram_gib": int(memory["MemAvailable:"]) / 2**20,
        "disk_gb": shutil.disk_usage(root.parent).free / 1e9,
        "models": [path.name for path in root.glob("home/.cache/huggingface/hub/models--*")],
        "has_packages": any(root.glob("envs/*/bin/python")),
        "has_compiler": bool(shutil.which("g++")),
    }


def start(folder: str, machine: str, wanted: dict[str, Any], archive: str, secrets: dict[str, str]) -> dict[str, Any]:
    """Claims GPUs and starts the job, or reports that the GPUs are busy.

    `wanted` holds the arguments of `_claim_gpus`, and `archive` is the job's bundle as a .tar.gz in base64. Secrets
    reach the job through its environment, and so never touch the disk.
    """
    stop(folder, machine)  # The machine's last job has stored its outcome, but may still be exiting.
    claims = _claim_gpus(**wanted)
    if not claims:
        return {"busy": True}
    # The job also holds a claim on the machine's name, which shows that the job is still running.
    if (machine_claim := _claim(machine)) is None:
        raise HostError(f"{machine} has been started twice.")
    root, bundle = _root(folder), _bundle(folder, machine)
    root.mkdir(mode=0o700, exist_ok=True)
    _clear_left_behind(bundle.parent)
    bundle.mkdir(parents=True)
    (bundle / "host").write_text(socket.gethostname())
    unpack = ["tar", "--extract", "--gzip", "--no-same-owner", "--touch", "--directory", str(bundle)]
    subprocess.run(unpack, input=base64.b64decode(archive), check=True)
    # With PCI_BUS_ID, CUDA numbers the GPUs as nvidia-smi does.
    gpu_env = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": ",".join(map(str, claims))}
    path_env = {"PATH": _search_path(root), "TMPDIR": str(_temporary(bundle))}
    with (bundle / "log").open("ab") as log:
        subprocess.Popen(
            ["bash", str(bundle / "code/orchestrator/providers/hosts/job.sh"), str(root), str(bundle)],
            env={**os.environ, **secrets, **gpu_env, **path_env, MARK: machine},
            cwd=bundle,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[claim.fileno() for claim in (machine_claim, *claims.values())],
            start_new_session=True,
        )
    return {"busy": False}


def look(folder: str, machine: str) -> dict[str, Any]:
    """Returns the state of the machine's job, with the end of its log while the set-up has not finished."""
    bundle, running, log_tail = _bundle(folder, machine), _is_claimed(machine), ""
    started = (bundle / "started").exists()
    with suppress(OSError):
        log_tail = "" if started else (bundle / "log").read_bytes()[-2000:].decode(errors="replace")
    return {"running": running, "exists": bundle.exists(), "started": started, "log_tail": log_tail}


def stop(folder: str, machine: str) -> dict[str, Any]:
    """Kills the machine's processes and removes its folder. The result says whether the folder existed."""
    bundle, give_up_at = _bundle(folder, machine), time.monotonic() + _EXIT_WAIT_S
    existed = bundle.exists()
    while pids := _processes_of(machine):
        if time.monotonic() > give_up_at:
            raise HostError(f"Process {min(pids)} does not exit.")
        for pid in pids:
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.1)
    _remove(bundle)
    return {"found": existed}


def _root(folder: str) -> Path:
    """Returns orch's one folder on the host. A relative `folder` is taken to be in the home folder."""
    return Path.home() / os.path.expanduser(folder) / FOLDER


def _bundle(folder: str, machine: str) -> Path:
    """Returns the machine's folder, into which the job's bundle is unpacked."""
    if not re.fullmatch(r"orch-[a-z0-9-]+", machine):
        raise HostError(f"{machine!r} is not the name of one of orch's machines.")
    return _root(folder) / "machines" / machine


def _temporary(bundle: Path) -> Path:
    """Returns the job's TMPDIR. It is short, since jobs put sockets there, whose paths are limited to 107 bytes."""
    return bundle.parents[1] / "t" / bundle.name[-6:]


def _search_path(root: Path) -> str:
    """Returns PATH with the folders where uv or nvidia-smi may be, which a non-interactive login often lacks."""
    extra_folders = (Path.home() / ".local/bin", Path.home() / ".cargo/bin", root / "tools/bin", _WSL_TOOLS)
    return os.pathsep.join([os.environ.get("PATH", os.defpath), *map(str, extra_folders)])


def _remove(bundle: Path) -> None:
    for folder in (_temporary(bundle), bundle):
        shutil.rmtree(folder, ignore_errors=True)


def _clear_left_behind(machines: Path) -> None:
    """Removes the folders of old machines, which a power cut or a run that could not reach the host has left.

    Only this host's machines are removed, since several hosts may share a home folder.
    """
    for bundle in machines.glob("orch-*"):
        with suppress(OSError):
            is_over = (bundle / "host").read_text() == socket.gethostname() and not _is_claimed(bundle.name)
            if is_over and time.time() - bundle.stat().st_mtime > _LEFT_BEHIND_S:
                _remove(bundle)


def _gpus() -> list[dict[str, Any]]:
    """Returns the usable GPUs that nvidia-smi lists. Raises Unable if there are none, or if the driver is too old."""
    query = ["nvidia-smi", f"--query-gpu={','.join(_FIELDS)}", "--format=csv,noheader,nounits"]
    path = os.pathsep.join([os.environ.get("PATH", os.defpath), _WSL_TOOLS])
    try:
        process = subprocess.run(query, env={**os.environ, "PATH": path}, capture_output=True, text=True, timeout=40)
    except FileNotFoundError:
        raise HostError("It has no nvidia-smi, and so no GPU that orch can use.") from None
    gpus = []
    for row in csv.DictReader(process.stdout.splitlines(), _FIELDS, skipinitialspace=True):
        if row["mig.mode.current"] == "Enabled":  # A job would get only one MIG slice, which might be someone else's.
            continue
        # This skips a GPU that has fallen off the bus, or that reports no memory of its own.
        with suppress(TypeError, ValueError):
            if (driver := int(str(row["driver_version"]).partition(".")[0])) < OLDEST_DRIVER:
                raise HostError(
                    f"Its NVIDIA driver is {row['driver_version']}, and torch needs {OLDEST_DRIVER} or later."
                )
            total, used = float(row["memory.total"]), float(row["memory.used"])
            percent = float(row["utilization.gpu"]) if row["utilization.gpu"].isdigit() else 0.0
            busy = used > _BUSY_MEMORY_SHARE * total or percent > _BUSY_PERCENT or _is_claimed(row["uuid"])
            names = {"index": int(row["index"]), "uuid": row["uuid"], "name": row["name"], "busy": busy}
            sizes = {"gib": total / 1024, "free_gib": (total - used) / 1024, "capability": float(row["compute_cap"])}
            gpus.append({**names, **sizes, "driver": driver})
    if not gpus:
        output = (process.stdout + process.stderr).strip()[:200]
        raise HostError(f"Its nvidia-smi lists no whole GPU, outside MIG mode and with memory of its own: {output}")
    return gpus


def _claim_gpus(uuids: list[str], count: int, least_gib: float) -> dict[int, socket.socket]:
    """Claims `count` idle GPUs among `uuids`, each with at least `least_gib` of free memory.

    Returns the claims by the GPUs' indexes. If too few GPUs are free, it claims none.
    """
    for try_number in range(_CLAIM_TRIES):
        time.sleep(min(try_number, 1))
        claims: dict[int, socket.socket] = {}
        for gpu in sorted(_gpus(), key=lambda gpu: -gpu["free_gib"]):
            usable = gpu["uuid"] in uuids and not gpu["busy"] and gpu["free_gib"] >= least_gib
            if usable and (claim := _claim(gpu["uuid"])):
                claims[gpu["index"]] = claim
            if len(claims) == count:
                return claims
        for claim in claims.values():
            claim.close()
    return {}


def _claim(name: str) -> socket.socket | None:
    """Binds the abstract socket of this name, and returns it. Returns None if another process holds it."""
    claim = socket.socket(socket.AF_UNIX)
    try:
        claim.bind(f"\0orch-guest/{name}")
    except OSError:
        claim.close()
        return None
    claim.listen(0)
    return claim


def _is_claimed(name: str) -> bool:
    """Returns whether a process holds the claim.

    It connects instead of binding, which could fail another run's claim.
    """
    with socket.socket(socket.AF_UNIX) as client:
        client.setblocking(False)
        return client.connect_ex(f"\0orch-guest/{name}") != errno.ECONNREFUSED


def _processes_of(machine: str) -> set[int]:
    """Returns the ids of the live processes that have the machine's name in MARK, and of their descendants."""
    parents, pids = {}, set()
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            state, parent = (process / "stat").read_bytes().rpartition(b")")[2].split()[:2]
            if state != b"Z":
                parents[int(process.name)] = int(parent)
                if f"{MARK}={machine}".encode() in (process / "environ").read_bytes().split(b"\0"):
                    pids.add(int(process.name))
    while children := {pid for pid, parent in parents.items() if parent in pids} - pids:
        pids |= children
    return pids


def answer(request: dict[str, Any]) -> None:
    """Runs the action that the request names, and prints the result as JSON on a line that starts with `orch:`."""
    actions: dict[str, Any] = {"survey": survey, "start": start, "look": look, "stop": stop}
    try:
        if not Path("/proc/self/environ").exists():
            raise HostError("It does not run Linux.")
        result = actions[request.pop("action")](**request)
    except (HostError, OSError, subprocess.SubprocessError) as error:
        result = {"error": str(error)}
    print(f"\norch:{json.dumps(result)}")  # The user's shell start-up files may have printed something before this.
