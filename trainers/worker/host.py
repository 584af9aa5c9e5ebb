"""Checks in seconds, before the job starts, whether a rented machine's GPUs, disk and network are good enough."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil

from orchestrator.messages.units import size
from orchestrator.runs.records.offers import Offer
from orchestrator.storage.base import Store, StoreError
from orchestrator.system.gpus import wrong_gpus
from orchestrator.system.threads import start_thread
from trainers.worker import driver
from trainers.worker.gpus import Gpus
from trainers.worker.processes import prefetch_processes, written_bytes
from trainers.worker.settings import number_setting

_MIN_FREE_BYTES = 1_000_000_000
# These speeds are far below those of any sound host: at them, a 7B model would take hours to move.
_MIN_MB_PER_S = {"DISK": 10.0, "NETWORK": 2.0}
_BLOCK_BYTES = 4_000_000
_DISK_BLOCKS, _NETWORK_STREAMS = 16, 4
_CUDA_START_S = 180
_TRIES = 2  # One slow moment must not cost a machine.


def requires_gpus(offer: Offer) -> bool:
    """Returns whether the machine must have working GPUs."""
    return offer.gpu_count > 0 and os.environ.get("ORCH_ALLOW_CPU") != "1"


def gpu_problem(offer: Offer, gpus: Gpus | None, torch_cuda: tuple[int, int] | None) -> str | None:
    """Returns what is wrong with the GPUs' number, model or driver version, or None."""
    if not requires_gpus(offer):
        return None
    working = sum(map(bool, gpus.sample())) if gpus else 0
    if not gpus or working < offer.gpu_count:
        return f"The machine should have {offer.gpu_count}x {offer.gpu}, but {working} GPUs answer."
    if gpus.names and (problem := wrong_gpus(offer.gpu, offer.gpu_count, gpus.names)):
        return problem
    # Within one major version, CUDA runs on older drivers.
    if torch_cuda and gpus.cuda_version and gpus.cuda_version[0] < torch_cuda[0]:
        newest, build = (".".join(map(str, version)) for version in (gpus.cuda_version, torch_cuda))
        return f"The machine's driver runs CUDA {newest} at most, and torch was built for CUDA {build}."
    return None


def cuda_problem(offer: Offer, gpus: Gpus | None) -> str | None:
    """Starts CUDA in another process, and returns what failed, or None."""
    if not (requires_gpus(offer) and gpus and gpus.cuda_version):
        return None
    command = [sys.executable, "-P", driver.__file__, str(offer.gpu_count)]
    try:
        result = subprocess.run(command, capture_output=True, text=True, timeout=_CUDA_START_S)
    except subprocess.TimeoutExpired:
        return f"CUDA did not start within {_CUDA_START_S} s."
    return (
        f"Starting CUDA crashed, with status {result.returncode}."
        if result.returncode
        else result.stdout.strip() or None
    )


def torch_cuda_version() -> tuple[int, int] | None:
    """Returns the CUDA version that torch was built for. It reads torch's source, since an import takes seconds."""
    spec = importlib.util.find_spec("torch")
    with suppress(OSError):
        source = Path(spec.origin).with_name("version.py").read_text() if spec and spec.origin else ""
        if match := re.search(r"(?m)^cuda\b.*= ['\"](\d+)\.(\d+)", source):
            return int(match[1]), int(match[2])
    return None


def disk_problem(folder: Path) -> str | None:
    if (free := shutil.disk_usage(folder).free) < _MIN_FREE_BYTES:
        return f"The machine's disk has only {size(free)} free."
    block, path = os.urandom(_BLOCK_BYTES), folder / "disk-probe"

    def write() -> None:
        with path.open("wb", buffering=0) as file:
            for _ in range(_DISK_BLOCKS):
                file.write(block)
            os.fsync(file.fileno())

    try:
        return _speed_problem("DISK", "disk writes", [write], _DISK_BLOCKS * _BLOCK_BYTES)
    finally:
        path.unlink(missing_ok=True)


def network_problem(store: Store, prefix: str, on_transfer: Callable[[int, int], None]) -> str | None:
    """Returns a message if the link to the store is too slow, or None. `on_transfer` gets the bytes sent and received.

    An outage says nothing about the host, so the result counts only if the store then answers a request promptly.
    """
    block, keys = os.urandom(_BLOCK_BYTES), [f"{prefix}probe-{index}" for index in range(_NETWORK_STREAMS)]

    def round_trip(key: str) -> None:
        store.put(key, block)
        on_transfer(len(block), len(store.get(key)))

    trips = [partial(round_trip, key) for key in keys]
    problem = _speed_problem("NETWORK", "link to the store moves", trips, 2 * len(keys) * len(block))
    try:
        began_at = time.monotonic()
        store.delete(keys)
    except StoreError:
        return None
    return problem if time.monotonic() - began_at < 5 else None


def _speed_problem(kind: str, subject: str, tasks: Sequence[Callable[[], None]], n_bytes: int) -> str | None:
    """Runs the tasks in parallel, and returns a message if they take longer than on the slowest acceptable host.

    The prefetch process may compete for the disk and the link, so the check also passes if that process has written
    `n_bytes` meanwhile.
    """
    min_mb_per_s = number_setting(f"ORCH_MIN_{kind}_MB_PER_S", _MIN_MB_PER_S[kind])
    if min_mb_per_s <= 0:
        return None

    def run(task: Callable[[], None]) -> None:
        with suppress(StoreError, OSError):
            task()

    for _ in range(_TRIES):
        deadline = time.monotonic() + n_bytes / 1e6 / min_mb_per_s
        bytes_before = {fetcher: written_bytes(fetcher) for fetcher in prefetch_processes(psutil.Process())}
        for thread in [start_thread(run, task) for task in tasks]:
            thread.join(max(0.0, deadline - time.monotonic()))
        if time.monotonic() < deadline or any(
            written_bytes(fetcher) - start >= n_bytes for fetcher, start in bytes_before.items()
        ):
            return None
    return f"The machine's {subject} less than {min_mb_per_s:g} MB/s."
