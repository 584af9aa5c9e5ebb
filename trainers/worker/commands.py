"""The command lines and environments of what a worker starts."""

import os
import shlex
import shutil
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import psutil
from packaging.version import Version

from orchestrator.recipe.secrets import is_withheld, job_env, with_secrets
from orchestrator.runs.records.messages import AttemptSpec
from orchestrator.runs.records.spec import RunSpec
from orchestrator.system import resources
from trainers.session import startup
from trainers.session.link import LINK_VARIABLE
from trainers.worker.nodes import Nodes
from trainers.worker.scratch import Scratch

_DAY_S = 86_400
_NO_COMPILER_NEEDED = {"TORCH_DISABLE_NATIVE_JIT": "1"}  # Or torch sends some operations to Triton, which needs one.
# If one of these died of SIGTERM in a pipeline, the script before it would die at its next print.
_FILTERS = ("tee", "grep", "sed", "awk", "cat", "ts")
_LASTING_FILTER = """#!/bin/sh\n[ -p /dev/stdin ] && trap '' TERM\nexec {program} "$@"\n"""
_SCRIPT_VARIABLE = "ORCH_SCRIPT"


@dataclass(frozen=True)
class Command:
    argv: list[str]
    env: dict[str, str]
    cwd: Path


def trainer(spec: RunSpec, attempt: AttemptSpec, nodes: Nodes, scratch: Scratch) -> Command:
    argv = [sys.executable, "-m", "trainers.train"]
    if attempt.ranks * nodes.count > 1:
        argv = [sys.executable, "-m", "torch.distributed.run", *argv[1:]]
    env = torch_defaults(attempt.ranks) | _environment(spec, attempt, nodes, scratch) | job_env(spec.recipe)
    return Command(argv, env, scratch.root)


def evaluator(
    spec: RunSpec, attempt: AttemptSpec, nodes: Nodes, scratch: Scratch, options: Mapping[str, object]
) -> Command:
    argv = [sys.executable, "-m", "trainers.evaluate", *(f"--{name}={value}" for name, value in options.items())]
    return Command(
        argv, torch_defaults(1) | _environment(spec, attempt, nodes, scratch) | job_env(spec.recipe), scratch.root
    )


def torch_defaults(ranks: int) -> dict[str, str]:
    """For the built-in trainer, where the environment does not say otherwise."""
    allocator = ["expandable_segments:True"]  # Every pass has another length, which would fragment fixed ones.
    with suppress(PackageNotFoundError):  # The trainer reports that.
        if Version(version("torch")).release >= (2, 13):  # An older one refuses the option.
            allocator.append("pinned_max_round_threshold_mb:64")  # Or offloaded state rounds up to a power of two.
    return {
        **_NO_COMPILER_NEEDED,
        "PYTORCH_ALLOC_CONF": ",".join(allocator),
        **_threads(ranks),
    }


def _threads(ranks: int) -> dict[str, str]:
    """torch would count the cores of a container's host."""
    return {"OMP_NUM_THREADS": str(max(1, resources.cores() // ranks))}


def shell(text: str, env: dict[str, str], workdir: Path) -> Command:
    """It ends at the first line that fails, so that a later line cannot hide the failure."""
    if is_withheld(text):  # Every user of a host can read a command line.
        env = env | {_SCRIPT_VARIABLE: f"unset {_SCRIPT_VARIABLE}; {with_secrets(text)}"}
        text = f'eval "${_SCRIPT_VARIABLE}"'
    return Command([shutil.which("bash") or "/bin/sh", "-e", "-c", text], env, workdir)


def script_environment(
    spec: RunSpec, attempt: AttemptSpec, nodes: Nodes, scratch: Scratch, python: Path
) -> dict[str, str]:
    env = _NO_COMPILER_NEEDED | _threads(attempt.ranks) | _environment(spec, attempt, nodes, scratch)
    folders = dict.fromkeys([str(python.parent), os.path.dirname(sys.executable), env.get("PATH", os.defpath)])
    env |= {
        "PATH": os.pathsep.join(folders),
        "ORCH_RUN": spec.name,
        "ORCH_RANKS": str(attempt.ranks),
        "ORCH_CHECKPOINT_DIR": str(scratch.checkpoints),
        "ORCH_OUTPUT_DIR": str(scratch.output),
        "ORCH_METRICS_FILE": str(scratch.metrics_file),
        **job_env(spec.recipe),
    }
    python_path = [os.path.dirname(startup.__file__), env.get("PYTHONPATH")]
    return env | {"PYTHONPATH": os.pathsep.join(filter(None, python_path))}


def with_lasting_filters(env: dict[str, str], folder: Path) -> dict[str, str]:
    """Returns `env` with `folder` first on its PATH. Wrappers there make piped filters like `tee` ignore SIGTERM."""
    folder.mkdir(exist_ok=True)
    for name in _FILTERS:
        if program := shutil.which(name, path=env["PATH"]):
            (folder / name).write_text(_LASTING_FILTER.format(program=shlex.quote(program)), encoding="utf-8")
            (folder / name).chmod(0o755)
    return env | {"PATH": os.pathsep.join([str(folder), env["PATH"]])}


def _environment(spec: RunSpec, attempt: AttemptSpec, nodes: Nodes, scratch: Scratch) -> dict[str, str]:
    """torchrun takes its defaults from the PET_ variables, so a user's own torchrun is wired up too."""
    withheld = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "ORCH_WATCHDOG_FILE", "ORCH_SCRATCH")
    env = {name: value for name, value in os.environ.items() if name not in withheld}
    env |= {
        LINK_VARIABLE: str(scratch.link),
        "PYTHONUNBUFFERED": "1",
        "PYTHONFAULTHANDLER": "1",
        "PET_NPROC_PER_NODE": str(attempt.ranks),
        "PET_SIGNALS_TO_HANDLE": "SIGTERM,SIGINT,SIGQUIT",  # Without SIGHUP, which torchrun then leaves ignored.
        "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(_DAY_S),  # Or it kills ranks that are saving, 30 s after SIGTERM.
    }
    if spec.threads and not attempt.candidate.offer.capabilities.remote:
        env |= dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(max(1, spec.threads // attempt.ranks)))
    if nodes.count > 1:
        env |= {
            "PET_NNODES": str(nodes.count),
            "PET_NODE_RANK": str(nodes.rank),
            "PET_MASTER_ADDR": nodes.addresses[0],
            "PET_MASTER_PORT": env.get("PET_MASTER_PORT", "29500"),
            "PET_RDZV_CONF": f"timeout={_DAY_S}",  # Another node may still be downloading.
        }
    else:
        env |= {"PET_STANDALONE": "1", "PET_LOCAL_ADDR": nodes.addresses[0]}  # On any free port.
    if interface := _interface_of(nodes.addresses[nodes.rank]):
        env.setdefault("GLOO_SOCKET_IFNAME", interface)  # gloo goes by the host's name, which may not resolve.
    return env


def _interface_of(address: str) -> str | None:
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, entries in interfaces if any(entry.address == address for entry in entries)), None)
