"""Builds the parts of a job's bundle that every remote machine receives: orch's code, and the lists of what to install.

The code is copied from wherever it was imported, so it works alike for a checkout, a wheel and a git install.
"""

import io
import shlex
import shutil
import tarfile
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from orchestrator import __version__
from orchestrator.messages.errors import OrchError
from orchestrator.providers import packages
from orchestrator.providers.base import MachineJob
from orchestrator.runs.records.layout import AttemptKeys
from orchestrator.runs.records.messages import find_attempt_spec
from orchestrator.runs.records.offers import ExecutionConfig
from orchestrator.storage.base import Store
from orchestrator.storage.open import open_store


def planned_execution(job: MachineJob, store: Store) -> ExecutionConfig | None:
    """Returns the attempt's execution config, or None if it cannot be read.

    The machine then installs enough for any.
    """
    with suppress(OrchError):
        if job.attempt:
            return find_attempt_spec(store, AttemptKeys(job.spec.name, job.attempt)).candidate.execution
    return None


def pack_folder(write: Callable[[Path], None]) -> bytes:
    """Calls `write` with the path of a folder to create, and returns that folder as a .tar.gz."""
    archive = io.BytesIO()
    with tempfile.TemporaryDirectory(prefix="orch-") as temporary_folder:
        write(Path(temporary_folder, "bundle"))
        with tarfile.open(fileobj=archive, mode="w:gz", compresslevel=1, dereference=True) as tar:
            tar.add(Path(temporary_folder, "bundle"), ".")
    return archive.getvalue()


def pack_guest_bundle(job: MachineJob, settings: Mapping[str, str | Sequence[str]] = {}) -> bytes:
    """Returns the bundle for an own host or a cluster. `settings` become variables and arrays in its settings.sh."""
    settings = {"needs_compiler": "1" * packages.needs_compiler(job.spec), "arguments": job.arguments, **settings}
    lines = (
        f"{name}={shlex.quote(value) if isinstance(value, str) else f'({shlex.join(value)})'}\n"
        for name, value in settings.items()
    )

    def write(folder: Path) -> None:
        copy_package(folder / "code")
        write_lists(folder, worker_lists(job, planned_execution(job, open_store(job.store_url))))
        (folder / "settings.sh").write_text("".join(lines), encoding="utf-8")

    return pack_folder(write)


def as_exports(env: Mapping[str, str]) -> bytes:
    """Returns a shell script that exports these variables."""
    lines = (f"export {shlex.quote(f'{name}={value}')}\n" for name, value in env.items())
    return "".join(lines).encode(errors="surrogateescape")


def write_lists(folder: Path, lists: Mapping[str, Sequence[str]]) -> None:
    """Writes each list of packages to the file of its name. An empty list gets no file."""
    for name, lines in lists.items():
        if lines:
            (folder / name).write_text("".join(f"{line}\n" for line in lines))


def worker_lists(job: MachineJob, execution: ExecutionConfig | None) -> dict[str, list[str]]:
    """Returns the packages that a worker's machine installs, by the name of the file that lists them."""
    return {"requirements.txt": packages.for_worker(job.spec, execution), "kernels.txt": packages.for_kernels(job.spec)}


def copy_package(target: Path) -> None:
    """Copies orch's Python packages into the folder `target`."""
    for package in ("orch", "orchestrator", "trainers"):
        shutil.copytree(
            packages.SOURCE_ROOT / package, target / package, ignore=shutil.ignore_patterns("__pycache__", ".*")
        )
    # With this metadata the copy counts as installed, so a detached supervisor can send it on to its workers.
    fields = [("Metadata-Version", "2.1"), ("Name", "orch"), ("Version", __version__)]
    fields += [("Requires-Dist", requirement) for requirement in packages.declared_requirements()]
    info = target / f"orch-{__version__}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("".join(f"{field}: {value}\n" for field, value in fields))
