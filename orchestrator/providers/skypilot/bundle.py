"""Writes the bundle that a rented machine receives for one job: orch's code, what to install, and the job's settings.

Values reach the shell only through `shlex`, and secrets only in a file that the job deletes as it starts.
"""

import json
import math
import shlex
import shutil
from pathlib import Path

from orchestrator.providers import job_bundle, packages
from orchestrator.providers.base import MachineJob
from orchestrator.providers.skypilot.secrets import Secrets
from orchestrator.runs.records.machines import Machine
from orchestrator.runs.records.offers import ExecutionConfig
from orchestrator.storage.open import open_store

STATE_FOLDER = ".orch-machine"  # orch keeps everything in this folder, which is in the machine's home folder.
# The watchdog waits this long after a job ends, so that a supervisor can release the machine, or give it a sweep's next
# trial.
IDLE_S = 120
_MIN_SILENT_S = 1800  # The watchdog lets a job be silent for at least this long.


def job_name(job: MachineJob) -> str:
    """Returns the name of the job's folder on the machine."""
    return job.attempt or "supervisor"


def build_archive(machine: Machine, job: MachineJob, secrets: Secrets, execution: ExecutionConfig | None) -> bytes:
    """Returns the bundle as the .tar.gz that bootstrap/begin.sh reads."""
    return job_bundle.pack_folder(lambda folder: write_bundle(folder, machine, job, secrets, execution))


def write_bundle(
    folder: Path, machine: Machine, job: MachineJob, secrets: Secrets, execution: ExecutionConfig | None = None
) -> None:
    """Creates `folder` with the files that bootstrap/job.sh reads."""
    folder.mkdir(mode=0o700)
    job_bundle.copy_package(folder / "code")
    job_bundle.write_lists(folder, _package_lists(machine, job, execution))
    for path, text in secrets.files.items():
        (folder / "keys" / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / "keys" / path).touch(mode=0o600)
        (folder / "keys" / path).write_text(text, encoding="utf-8")
    (folder / "settings.sh").write_text(_shell_settings(machine, job), encoding="utf-8")
    watchdog_settings = {
        "provider": machine.offer.provider,
        "clock_url": _clock_url(job.store_url),
        "nodes": machine.offer.nodes,
        "idle_s": IDLE_S if job.attempt else 0,
        "silent_s": max(_MIN_SILENT_S, job.spec.recipe.limits.stall_minutes * 60),
    }
    (folder / "watch.json").write_text(json.dumps(watchdog_settings))
    (folder / "secrets.sh").touch(mode=0o600)
    (folder / "secrets.sh").write_bytes(job_bundle.as_exports(secrets.env))
    user_config = Path.home() / ".sky/config.yaml"
    if not job.attempt and user_config.exists():
        shutil.copy(user_config, folder / "skypilot.yaml")


def _clock_url(store_url: str) -> str | None:
    """Returns the URL at which the watchdog can read the store's clock without a key."""
    from orchestrator.storage.s3 import S3Store  # boto3 is slow to import.

    store = open_store(store_url)
    return store.client.meta.endpoint_url if isinstance(store, S3Store) else None


def _supervisor_providers(machine: Machine, job: MachineJob) -> list[str]:
    return sorted({candidate.offer.provider for candidate in job.spec.candidates} | {machine.offer.provider})


def _package_lists(machine: Machine, job: MachineJob, execution: ExecutionConfig | None) -> dict[str, list[str]]:
    if not job.attempt:
        providers = _supervisor_providers(machine, job)
        return {
            "requirements.txt": packages.for_supervisor(providers),
            "ranges.txt": packages.supervisor_ranges(providers),
        }
    prefetch_packages = packages.for_prefetch(job.spec)
    return job_bundle.worker_lists(job, execution) | {"fetcher.txt": prefetch_packages}


def _shell_settings(machine: Machine, job: MachineJob) -> str:
    return (
        f"state=$HOME/{STATE_FOLDER}\n"
        f"machine={shlex.quote(machine.name)}\n"
        f"cluster={shlex.quote(machine.handle.get('name', machine.name))}\n"
        f"expires_at={math.floor(machine.expires_at) if machine.expires_at else ''}\n"
        f"needs_compiler={'1' if job.attempt and packages.needs_compiler(job.spec) else ''}\n"
        f"arguments=({shlex.join(job.arguments)})\n"
    )
