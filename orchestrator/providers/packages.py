"""Lists the Python packages that a machine installs for one job, at their pinned versions."""

import contextlib
import importlib.metadata
import tomllib
from collections.abc import Collection, Sequence
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from orchestrator.runs.jobs.base import CHART_PACKAGES, RAW_DATA_PACKAGES
from orchestrator.runs.parallel_layout import ParallelLayout
from orchestrator.runs.records.offers import ExecutionConfig
from orchestrator.runs.records.spec import RunSpec

MACHINE_FILES = Path(__file__).parent / "bootstrap"
SOURCE_ROOT = Path(__file__).parents[2]  # This is the checkout's root, or site-packages.
_LINUX = {"sys_platform": "linux", "platform_system": "Linux", "os_name": "posix"}


def for_worker(spec: RunSpec, execution: ExecutionConfig | None) -> list[str]:
    """Returns what a worker's machine installs. With no execution config, it returns enough for any config."""
    needs_deepspeed = execution is None or ParallelLayout.of(execution).uses_deepspeed
    wanted = spec.job.packages(spec.recipe, spec.setup, sharded=needs_deepspeed)
    return _without(pinned_requirements(*wanted.extras), wanted.omitted)


def for_prefetch(spec: RunSpec) -> list[str]:
    """Returns what `trainers.worker.prefetch` needs. A command has nothing large to prefetch, and needs nothing."""
    return [] if spec.job.runs_command else _without(pinned_requirements(), CHART_PACKAGES | RAW_DATA_PACKAGES)


def for_kernels(spec: RunSpec) -> list[str]:
    """Returns the optional kernel packages, which a machine installs only if it finds a GPU."""
    wanted = spec.job.packages(spec.recipe, spec.setup, sharded=True)
    return sorted(set(pinned_requirements(*wanted.gpu_extras)) - set(pinned_requirements()))


def needs_compiler(spec: RunSpec) -> bool:
    return spec.job.packages(spec.recipe, spec.setup, sharded=True).needs_compiler


def for_supervisor(providers: Sequence[str]) -> list[str]:
    return [*pinned_requirements(), _skypilot(providers)]


def _without(lines: Sequence[str], names: Collection[str]) -> list[str]:
    return [line for line in lines if canonicalize_name(Requirement(line).name) not in names]


def pinned_requirements(*extras: str) -> list[str]:
    """Returns what orch needs on Linux with these extras, at the versions of its constraints file."""
    lines = (MACHINE_FILES / "constraints.txt").read_text().splitlines()
    pins = dict(line.partition("#")[0].strip().split("==") for line in lines if "==" in line.partition("#")[0])
    versions = {canonicalize_name(name): version for name, version in pins.items()}
    return [
        f"{requirement.name}=={version}"
        if (version := versions.get(canonicalize_name(requirement.name)))
        else _range(requirement)
        for requirement in _needed(*extras)
    ]


def supervisor_ranges(providers: Sequence[str]) -> list[str]:
    """Returns the supervisor's packages as version ranges, since no one set of pins suits all providers' clients."""
    return [*map(_range, _needed()), _skypilot(providers)]


def _needed(*extras: str) -> list[Requirement]:
    return [
        requirement
        for requirement in map(Requirement, declared_requirements())
        if not requirement.marker
        or any(requirement.marker.evaluate(_LINUX | {"extra": extra}) for extra in ("", *extras))
    ]


def _range(requirement: Requirement) -> str:
    return f"{requirement.name}{requirement.specifier}"


def _skypilot(providers: Sequence[str]) -> str:
    return f"skypilot[{','.join(providers)}]=={importlib.metadata.version('skypilot')}"


def declared_requirements() -> list[str]:
    """Returns orch's requirements.

    In a checkout it reads pyproject.toml, as an editable install's metadata goes stale.
    """
    with contextlib.suppress(FileNotFoundError):
        project = tomllib.loads((SOURCE_ROOT / "pyproject.toml").read_text(encoding="utf-8")).get("project", {})
        if project.get("name") == "orch":
            extras = project["optional-dependencies"]
            return [*project["dependencies"], *(_for_extra(line, extra) for extra in extras for line in extras[extra])]
    return importlib.metadata.requires("orch") or []


def _for_extra(requirement: str, extra: str) -> str:
    name, _, marker = requirement.partition(";")
    return f'{name}; extra == "{extra}"' + (f" and ({marker.strip()})" if marker else "")
