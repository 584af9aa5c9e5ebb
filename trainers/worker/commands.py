"""Builds the command lines and environments of the programs that a worker starts."""

import importlib.util
import os
import shlex
import shutil
import site
import sys
import sysconfig
import venv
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
# Without this setting torch sends some operations to Triton, which needs a C compiler.
_NO_COMPILER_NEEDED = {"TORCH_DISABLE_NATIVE_JIT": "1"}
# If one of these filters died of SIGTERM in a pipeline, the script that feeds it would die at its next print.
_FILTERS = ("tee", "grep", "sed", "awk", "cat", "ts")
_FILTER_WRAPPER = """#!/bin/sh\n[ -p /dev/stdin ] && trap '' TERM\nexec {program} "$@"\n"""
_SCRIPT_VARIABLE = "ORCH_SCRIPT"
STAGED_PACKAGES_VARIABLE = "ORCH_STAGED_PACKAGES"  # This names an overlay that a login node has filled ahead.

_MAX_SCRIPT_BYTES = 20_000


@dataclass(frozen=True)
class Command:
    argv: list[str]
    env: dict[str, str]
    cwd: Path


def trainer_command(spec: RunSpec, attempt: AttemptSpec, nodes: Nodes, scratch: Scratch) -> Command:
    argv = [sys.executable, "-m", "trainers.train"]
    if attempt.ranks * nodes.count > 1:
        argv = [sys.executable, "-m", "torch.distributed.run", *argv[1:]]
    env = torch_defaults(attempt.ranks) | _base_environment(spec, attempt, nodes, scratch) | job_env(spec.recipe)
    return Command(argv, env, scratch.root)


def evaluator_command(
    spec: RunSpec, attempt: AttemptSpec, nodes: Nodes, scratch: Scratch, options: Mapping[str, object]
) -> Command:
    argv = [sys.executable, "-m", "trainers.evaluate", *(f"--{name}={value}" for name, value in options.items())]
    return Command(
        argv, torch_defaults(1) | _base_environment(spec, attempt, nodes, scratch) | job_env(spec.recipe), scratch.root
    )


def torch_defaults(ranks: int) -> dict[str, str]:
    """Returns the built-in trainer's default environment variables, which the real environment overrides."""
    # Each pass has a different sequence length, which would fragment segments of fixed size.
    allocator = ["expandable_segments:True"]
    with suppress(PackageNotFoundError):  # The trainer reports a missing torch.
        if Version(version("torch")).release >= (2, 13):  # An older torch refuses the option.
            # Without the first option, the pinned memory for offloaded state is rounded up to a power of two. The
            # second keeps such blocks out of the cache, which would hand one out for a larger request.
            allocator += ["pinned_max_round_threshold_mb:64", "pinned_max_cached_size_mb:64"]
    return {
        **_NO_COMPILER_NEEDED,
        "PYTORCH_ALLOC_CONF": ",".join(allocator),
        **_thread_limit(ranks),
    }


def _thread_limit(ranks: int) -> dict[str, str]:
    """Returns a rank's thread limit. In a container, torch would otherwise count the host's cores."""
    return {"OMP_NUM_THREADS": str(max(1, resources.cores() // ranks))}


def shell_command(text: str, env: dict[str, str], workdir: Path) -> Command:
    """Returns a command that runs a shell script and exits at its first failing line, so no failure is hidden."""
    # Every user of a host can read a command line, so a script with secrets is passed in the environment.
    if is_withheld(text):
        env = env | {_SCRIPT_VARIABLE: f"unset {_SCRIPT_VARIABLE}; {with_secrets(text)}"}
        text = f'eval "${_SCRIPT_VARIABLE}"'
    return Command([shutil.which("bash") or "/bin/sh", "-e", "-c", text], env, workdir)


def script_environment(
    spec: RunSpec, attempt: AttemptSpec, nodes: Nodes, scratch: Scratch, python: Path
) -> dict[str, str]:
    """Returns the environment of a recipe's `command` and `setup`, with the folder of `python` first on the PATH."""
    env = _NO_COMPILER_NEEDED | _thread_limit(attempt.ranks) | _base_environment(spec, attempt, nodes, scratch)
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


def with_sigterm_proof_filters(env: dict[str, str], folder: Path) -> dict[str, str]:
    """Returns `env` with `folder` first on its PATH. Wrappers there make piped filters like `tee` ignore SIGTERM."""
    folder.mkdir(exist_ok=True)
    for name in _FILTERS:
        if program := shutil.which(name, path=env["PATH"]):
            (folder / name).write_text(_FILTER_WRAPPER.format(program=shlex.quote(program)), encoding="utf-8")
            (folder / name).chmod(0o755)
    return env | {"PATH": os.pathsep.join([str(folder), env["PATH"]])}


def _base_environment(spec: RunSpec, attempt: AttemptSpec, nodes: Nodes, scratch: Scratch) -> dict[str, str]:
    """Returns the environment that all jobs share.

    torchrun takes its defaults from the PET_ variables, so they also configure a torchrun that the user starts.
    """
    withheld = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "ORCH_WATCHDOG_FILE", "ORCH_SCRATCH")
    env = {name: value for name, value in os.environ.items() if name not in withheld}
    env |= {
        LINK_VARIABLE: str(scratch.link),
        "PYTHONUNBUFFERED": "1",
        "PYTHONFAULTHANDLER": "1",
        "PET_NPROC_PER_NODE": str(attempt.ranks),
        # SIGHUP is left out, so that torchrun keeps ignoring it.
        "PET_SIGNALS_TO_HANDLE": "SIGTERM,SIGINT,SIGQUIT",
        # By default torchrun kills its ranks 30 s after SIGTERM, even if they are saving.
        "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(_DAY_S),
    }
    if spec.threads and not attempt.candidate.offer.capabilities.remote:
        env |= dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(max(1, spec.threads // attempt.ranks)))
    if nodes.count > 1:
        env |= {
            "PET_NNODES": str(nodes.count),
            "PET_NODE_RANK": str(nodes.rank),
            "PET_MASTER_ADDR": nodes.addresses[0],
            "PET_MASTER_PORT": env.get("PET_MASTER_PORT", "29500"),
            "PET_RDZV_CONF": f"timeout={_DAY_S}",  # The wait is long, since another node may still be downloading.
        }
    else:
        env |= {"PET_STANDALONE": "1", "PET_LOCAL_ADDR": nodes.addresses[0]}  # torchrun picks any free port.
    if interface := _interface_of(nodes.addresses[nodes.rank]):
        # Otherwise gloo looks up the host's name, which may not resolve.
        env.setdefault("GLOO_SOCKET_IFNAME", interface)
    return env


def _interface_of(address: str) -> str | None:
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, entries in interfaces if any(entry.address == address for entry in entries)), None)


def worker_python(wrapper_folder: Path) -> Path:
    """Returns the worker's interpreter under the name `python`, which a system installation may lack."""
    python = Path(sys.executable).with_name("python")
    if not (python.exists() and python.samefile(sys.executable)):
        wrapper_folder.mkdir(exist_ok=True)
        python = wrapper_folder / "python"
        python.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"\n', encoding="utf-8")
        python.chmod(0o755)
    return python


def make_overlay(folder: Path) -> Path:
    """Creates a virtual environment for a recipe's packages on top of the worker's, and returns its interpreter.

    The overlay sees every package that the worker has, so torch is not installed twice. Yet nothing that the user
    installs can replace a library under the running worker, or change the environment on the user's computer.
    """
    venv.create(folder, symlinks=True, with_pip=importlib.util.find_spec("pip") is None)
    packages, staged = _site_packages(folder), os.environ.get(STAGED_PACKAGES_VARIABLE, "")
    inherited = [str(_site_packages(Path(staged)))] if os.path.isdir(staged) else []
    lines = [f"import site; site.addsitedir({path!r})\n" for path in (*inherited, *site.getsitepackages())]
    # orch's sitecustomize must be found even if the command replaces PYTHONPATH.
    startup_folder = os.path.dirname(startup.__file__)
    lines.append(f"import sys; {startup_folder!r} in sys.path or sys.path.insert(0, {startup_folder!r})\n")
    # The name sorts last, so that the user's packages come first.
    (packages / "zz_worker.pth").write_text("".join(lines), encoding="utf-8")
    if inherited:
        _copy_scripts(Path(staged, "bin"), folder / "bin")
    _copy_scripts(Path(sys.executable).parent, folder / "bin")
    return folder / "bin" / "python"


def _site_packages(folder: Path) -> Path:
    return Path(sysconfig.get_path("purelib", "venv", {"base": str(folder), "platbase": str(folder)}))


def _copy_scripts(source: Path, target: Path) -> None:
    """Copies console scripts such as `pip` and `torchrun`, with a shebang that starts the overlay's interpreter."""
    for script in source.iterdir():
        copy = target / script.name
        if not copy.exists() and script.is_file() and script.stat().st_size < _MAX_SCRIPT_BYTES:
            text = script.read_bytes()
            if (
                text.startswith(b"#!")
                and b"python" in text[:500]
                and b"sys.exit(" in text
                and os.access(script, os.X_OK)
            ):
                copy.write_bytes(b"#!/usr/bin/env python\n" + text.partition(b"\n")[2])
                copy.chmod(0o755)
