"""What a machine installs for one job: what that job needs, at the pinned versions."""

import contextlib
import importlib.metadata
import tomllib
from collections.abc import Collection, Sequence
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from orchestrator.runs.records.offers import ExecutionConfig
from orchestrator.runs.records.spec import RunSpec

MACHINE_FILES = Path(__file__).parent / "bootstrap"
PACKAGES = Path(__file__).parents[2]  # The checkout, or site-packages.
_LINUX = {"sys_platform": "linux", "platform_system": "Linux", "os_name": "posix"}
_FOR_CHARTS = {"matplotlib"}
_FOR_RAW_DATA = {"beautifulsoup4", "openpyxl", "pyarrow"}


def for_worker(spec: RunSpec, execution: ExecutionConfig | None) -> list[str]:
    """Without a shape, for any. A user's command may import whatever the manual says that a machine has."""
    recipe = spec.recipe
    if spec.preparation:
        return _without(pinned(), _FOR_CHARTS)
    extras = {
        "train": True,
        "trackers": bool(recipe.trackers),
        "fp8": recipe.train.precision == "fp8",
        "linear-attention": spec.setup.linear_attention,
    }
    everything = pinned(*(extra for extra, needed in extras.items() if needed))
    if recipe.command:
        return everything
    unsharded = {"deepspeed"} if execution and not execution.zero_stage else set()
    return _without(everything, _FOR_CHARTS | _FOR_RAW_DATA | unsharded)


def for_fetcher() -> list[str]:
    """Enough for `trainers.worker.prefetch`."""
    return _without(pinned(), _FOR_CHARTS | _FOR_RAW_DATA)


def for_kernels(spec: RunSpec) -> list[str]:
    """What a machine adds if it finds a GPU, and can do without."""
    extras = {"fused": spec.recipe.wants_fused_kernels and not spec.preparation, "lm-eval": spec.recipe.eval.tasks}
    return sorted(set(pinned(*(extra for extra, wanted in extras.items() if wanted))) - set(pinned()))


def needs_compiler(spec: RunSpec) -> bool:
    return not spec.recipe.command and (spec.recipe.train.compile or spec.setup.linear_attention)


def for_supervisor(providers: Sequence[str]) -> list[str]:
    return [*pinned(), _skypilot(providers)]


def _without(lines: Sequence[str], names: Collection[str]) -> list[str]:
    return [line for line in lines if canonicalize_name(Requirement(line).name) not in names]


def pinned(*extras: str) -> list[str]:
    """What orch needs on Linux with these extras, at the versions of its constraints file."""
    lines = (MACHINE_FILES / "constraints.txt").read_text().splitlines()
    pins = dict(line.partition("#")[0].strip().split("==") for line in lines if "==" in line.partition("#")[0])
    versions = {canonicalize_name(name): version for name, version in pins.items()}
    return [
        f"{each.name}=={version}" if (version := versions.get(canonicalize_name(each.name))) else _range(each)
        for each in _needed(*extras)
    ]


def supervisor_ranges(providers: Sequence[str]) -> list[str]:
    """Providers' clients have demands of their own, which no one set of pins meets."""
    return [*map(_range, _needed()), _skypilot(providers)]


def _needed(*extras: str) -> list[Requirement]:
    return [
        each
        for each in map(Requirement, declared())
        if not each.marker or any(each.marker.evaluate(_LINUX | {"extra": extra}) for extra in ("", *extras))
    ]


def _range(requirement: Requirement) -> str:
    return f"{requirement.name}{requirement.specifier}"


def _skypilot(providers: Sequence[str]) -> str:
    return f"skypilot[{','.join(providers)}]=={importlib.metadata.version('skypilot')}"


def declared() -> list[str]:
    """An editable install's metadata stays as it was installed, so a checkout speaks for itself."""
    with contextlib.suppress(FileNotFoundError):
        project = tomllib.loads((PACKAGES / "pyproject.toml").read_text(encoding="utf-8")).get("project", {})
        if project.get("name") == "orch":
            extras = project["optional-dependencies"]
            return [*project["dependencies"], *(_for_extra(line, extra) for extra in extras for line in extras[extra])]
    return importlib.metadata.requires("orch") or []


def _for_extra(requirement: str, extra: str) -> str:
    name, _, marker = requirement.partition(";")
    return f'{name}; extra == "{extra}"' + (f" and ({marker.strip()})" if marker else "")
