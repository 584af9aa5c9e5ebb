"""Write the folder that a machine receives for one job: this package, its pins, and the job's settings.

The package is copied from wherever it was imported, so a checkout, a wheel and a git install ship alike.
Values reach the shell only through `shlex`, and secrets only in a file that the job deletes as it starts.
"""

import io
import json
import math
import shlex
import shutil
import tarfile
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from orchestrator import __version__
from orchestrator.errors import OrchError
from orchestrator.providers.base import MachineJob
from orchestrator.providers.skypilot import packages
from orchestrator.providers.skypilot.clouds import CLOUDS, unwanted_key_paths
from orchestrator.runs.records import AttemptKeys, Machine, Shape, find_attempt_spec
from orchestrator.runs.store import Store, open_store

STATE = ".orch-machine"  # In the machine's home folder.
IDLE_S = 120  # Time enough for a live supervisor to release the machine, or to give it a sweep's next trial.
_SILENT_S = 1800


def job_name(job: MachineJob) -> str:
    return job.attempt or "supervisor"


def planned_shape(job: MachineJob, store: Store) -> Shape | None:
    """None if it cannot be read. The machine then installs enough for any."""
    with suppress(OrchError):
        if job.attempt:
            return find_attempt_spec(store, AttemptKeys(job.spec.name, job.attempt)).option.shape
    return None


def archive(machine: Machine, job: MachineJob, secrets: Mapping[str, str], shape: Shape | None) -> bytes:
    """The bundle, as machine/begin.sh reads it."""
    packed = io.BytesIO()
    with tempfile.TemporaryDirectory(prefix="orch-") as private:
        write_bundle(Path(private, "bundle"), machine, job, secrets, shape)
        with tarfile.open(fileobj=packed, mode="w:gz", compresslevel=1, dereference=True) as tar:
            tar.add(Path(private, "bundle"), ".")
    return packed.getvalue()


def write_bundle(
    folder: Path, machine: Machine, job: MachineJob, secrets: Mapping[str, str], shape: Shape | None = None
) -> None:
    folder.mkdir(mode=0o700)
    _copy_package(folder / "code")
    for name, lines in _package_lists(machine, job, shape).items():
        (folder / name).write_text("".join(f"{line}\n" for line in lines))
    _copy_misplaced_keys(folder / "keys", [machine.offer.provider] if job.attempt else _providers(machine, job))
    (folder / "settings.sh").write_text(_settings(machine, job), encoding="utf-8")
    watch = {
        "provider": machine.offer.provider,
        "clock_url": _clock_url(job.store_url),
        "idle_s": IDLE_S if job.attempt else 0,
        "silent_s": max(_SILENT_S, job.spec.recipe.limits.stall_minutes * 60),
    }
    (folder / "watch.json").write_text(json.dumps(watch))
    (folder / "secrets.sh").touch(mode=0o600)
    exports = "".join(f"export {shlex.quote(f'{name}={value}')}\n" for name, value in secrets.items())
    (folder / "secrets.sh").write_text(exports, encoding="utf-8", errors="surrogateescape")
    user_config = Path.home() / ".sky/config.yaml"
    if not job.attempt and user_config.exists():
        shutil.copy(user_config, folder / "skypilot.yaml")


def _clock_url(store_url: str) -> str | None:
    """Where the watchdog can read the store's clock, with no key."""
    from orchestrator.runs.store.s3 import S3Store  # boto3 is slow to import.

    store = open_store(store_url)
    return store.client.meta.endpoint_url if isinstance(store, S3Store) else None


def _providers(machine: Machine, job: MachineJob) -> list[str]:
    return sorted({option.offer.provider for option in job.spec.options} | {machine.offer.provider})


def _copy_misplaced_keys(target: Path, providers: Sequence[str]) -> None:
    for path in (CLOUDS[name].misplaced_key for name in providers):
        if path and (Path.home() / path).exists():
            (target / path).parent.mkdir(parents=True, mode=0o700)
            shutil.copy(Path.home() / path, target / path)


def _package_lists(machine: Machine, job: MachineJob, shape: Shape | None) -> dict[str, list[str]]:
    if not job.attempt:
        at = _providers(machine, job)
        return {"requirements.txt": packages.for_supervisor(at), "ranges.txt": packages.supervisor_ranges(at)}
    lists = {
        "requirements.txt": packages.for_worker(job.spec, shape),
        "kernels.txt": packages.for_kernels(job.spec),
        "fetcher.txt": [] if job.spec.recipe.command else packages.for_fetcher(),  # A command's workdir is small.
    }
    return {name: lines for name, lines in lists.items() if lines}


def _settings(machine: Machine, job: MachineJob) -> str:
    module = "trainers.worker" if job.attempt else "orchestrator.supervisor"
    arguments = ["-m", module, "--store", job.store_url, "--run", job.spec.name]
    arguments += ["--attempt", job.attempt] if job.attempt else []
    unwanted = unwanted_key_paths(machine.offer.provider, supervisor=not job.attempt)
    misplaced = [str(Path.home() / cloud.misplaced_key) for cloud in CLOUDS.values() if cloud.misplaced_key]
    return (
        f"state=$HOME/{STATE}\n"
        f"machine={shlex.quote(machine.name)}\n"
        f"cluster={shlex.quote(machine.handle.get('name', machine.name))}\n"
        f"expires_at={math.floor(machine.expires_at) if machine.expires_at else ''}\n"
        f"store={shlex.quote(job.store_url)}\n"
        f"run={shlex.quote(job.spec.name)}\n"
        f"needs_compiler={'1' if job.attempt and packages.needs_compiler(job.spec) else ''}\n"
        f"misplaced=({shlex.join(misplaced)})\n"
        f"unwanted=({shlex.join(unwanted)})\n"
        f"arguments=({shlex.join(arguments)})\n"
    )


def _copy_package(target: Path) -> None:
    for package in ("orch", "orchestrator", "trainers"):
        shutil.copytree(
            packages.PACKAGES / package, target / package, ignore=shutil.ignore_patterns("__pycache__", ".*")
        )
    # With this the copy counts as installed, so a detached supervisor can ship it on.
    fields = [("Metadata-Version", "2.1"), ("Name", "orch"), ("Version", __version__)]
    fields += [("Requires-Dist", requirement) for requirement in packages.declared()]
    info = target / f"orch-{__version__}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("".join(f"{field}: {value}\n" for field, value in fields))
