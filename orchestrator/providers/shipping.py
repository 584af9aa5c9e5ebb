"""What every machine other than this computer receives for a job: this package, and the lists of what to install.

The package is copied from wherever it was imported, so a checkout, a wheel and a git install ship alike.
"""

import io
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


def planned_execution(job: MachineJob, store: Store) -> ExecutionConfig | None:
    """None if it cannot be read. The machine then installs enough for any."""
    with suppress(OrchError):
        if job.attempt:
            return find_attempt_spec(store, AttemptKeys(job.spec.name, job.attempt)).candidate.execution
    return None


def packed(write: Callable[[Path], None]) -> bytes:
    """A .tar.gz of the folder that `write` makes."""
    archive = io.BytesIO()
    with tempfile.TemporaryDirectory(prefix="orch-") as private:
        write(Path(private, "bundle"))
        with tarfile.open(fileobj=archive, mode="w:gz", compresslevel=1, dereference=True) as tar:
            tar.add(Path(private, "bundle"), ".")
    return archive.getvalue()


def write_lists(folder: Path, lists: Mapping[str, Sequence[str]]) -> None:
    """An empty one has no file."""
    for name, lines in lists.items():
        if lines:
            (folder / name).write_text("".join(f"{line}\n" for line in lines))


def worker_lists(job: MachineJob, execution: ExecutionConfig | None) -> dict[str, list[str]]:
    return {"requirements.txt": packages.for_worker(job.spec, execution), "kernels.txt": packages.for_kernels(job.spec)}


def copy_package(target: Path) -> None:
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
