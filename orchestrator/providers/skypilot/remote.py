"""Starts a job on a rented machine over SSH, and asks the machine itself how the job is doing.

A `cluster` here is SkyPilot's record of a machine, as `reachable_cluster` returns it.
"""

import os
import re
import shlex
import socket
import tempfile
from dataclasses import dataclass
from typing import IO, Any, Literal

from orchestrator.providers.base import ProviderError
from orchestrator.providers.packages import MACHINE_FILES
from orchestrator.providers.skypilot import listing, sdk
from orchestrator.providers.skypilot.bundle import STATE_FOLDER
from orchestrator.runs.records.machines import Machine
from orchestrator.system.ports import HOST

_CONNECT_TIMEOUT_S = 3
_COMMAND_TIMEOUT_S = 30
_DOCKER_USER = re.compile(r"Docker user: (\S+)")
_JOB_STATE_SCRIPT = (
    f'if [ -e "/proc/$(cat ~/{STATE_FOLDER}/pid)/cwd" ]; then echo orch:running; else echo orch:ended; fi'
)


@dataclass(frozen=True)
class SetupStatus:
    """What a node reports about its set-up."""

    state: Literal["pending", "started", "failed"]
    log_tail: str = ""
    self_check: str = ""  # This is "ok" or the reason why the watchdog's self-check failed, and "" until that has run.
    gpus: tuple[str, ...] = ()  # These are the GPUs' names, as nvidia-smi gives them.


def ssh_responds(machine: Machine) -> bool:
    """Returns whether the machine's SSH server sends its greeting. This needs no key, so any computer can check."""
    host, _, port = machine.handle.get("ssh", "").rpartition(":")
    try:
        with socket.create_connection((host, int(port)), _CONNECT_TIMEOUT_S) as connection:
            return connection.recv(4) == b"SSH-"
    except (OSError, ValueError):
        return False


def job_has_ended(machine: Machine) -> bool:
    """Returns whether the job is seen to have ended. It is False if this computer cannot log in to the machine."""
    try:
        cluster = reachable_cluster(machine.name)
        return bool(cluster) and "orch:ended" in _run(cluster, 0, _JOB_STATE_SCRIPT)
    except ProviderError:
        return False


def reachable_cluster(name: str) -> Any:
    """Returns SkyPilot's record of a machine with its addresses, or None while this computer cannot log in to it.

    SkyPilot adds the addresses to its record only at the end of its launch, so this adds them to a copy in the same
    way.
    """
    cluster = listing.known_cluster(name)
    if cluster is None or cluster.cached_cluster_info is None:
        return None
    if cluster.docker_user is None and listing.cluster_config(cluster).get("docker"):
        if not (match := _DOCKER_USER.search(listing.provision_log(name))):
            return None  # The job belongs in a container, which is not up yet.
        cluster.docker_user = match[1]
    cluster.update_cluster_ips(cluster_info=cluster.cached_cluster_info)
    cluster.stable_ssh_ports = cluster.cached_cluster_info.get_ssh_ports()
    return cluster


def tunnel(machine: Machine, port: int) -> list[str] | None:
    return _ssh(machine, 0, "-T", "-N", "-L", f"{HOST}:{port}:{HOST}:{port}")


def login(machine: Machine, node: int, *, terminal: bool) -> list[str] | None:
    return _ssh(machine, node, "-t" if terminal else "-T")


def _ssh(machine: Machine, rank: int, *extra_options: str) -> list[str] | None:
    """Returns the ssh command for the node of this rank, or None if this computer cannot log in to it."""
    if (cluster := reachable_cluster(machine.name)) is None:
        return None
    runners = cluster.get_command_runners(force_cached=True, avoid_ssh_control=True)
    runner = next(runner for node, runner in enumerate(runners) if _rank_of(cluster, node) == rank)
    mode = sdk.load().utils.command_runner.SshMode.NON_INTERACTIVE
    base = runner.ssh_base_command(ssh_mode=mode, port_forward=None, connect_timeout=_CONNECT_TIMEOUT_S * 2)
    ssh, *options = shlex.split(" ".join(base))  # SkyPilot quotes its options for a shell.
    return [ssh, *extra_options, *(option for option in options if option != "-T")]


def _rank_of(cluster: Any, node: int) -> int:
    """Returns the rank that SkyPilot would give the node with this index among the cluster's command runners."""
    address = cluster.cached_cluster_info.get_feasible_ips(force_internal_ips=True)[node]
    return int(cluster.cached_internal_ips.index(address))


def start_job(cluster: Any, node: int, job_name: str, archive: bytes) -> None:
    """Sends the bundle to a node and starts the job's set-up there.

    It does nothing if the node already has that job.
    """
    addresses, rank = cluster.cached_internal_ips, _rank_of(cluster, node)
    node_variables = (
        f"SKYPILOT_NUM_NODES={len(addresses)} SKYPILOT_NODE_RANK={rank} SKYPILOT_NODE_IPS='{' '.join(addresses)}'"
    )
    script = shlex.quote((MACHINE_FILES / "begin.sh").read_text())
    command = f"{node_variables} bash -c {script} begin.sh ~/{STATE_FOLDER} {shlex.quote(job_name)} && echo orch:begun"
    with tempfile.TemporaryFile() as stdin:
        stdin.write(archive)
        stdin.seek(0)
        if "orch:begun" not in (output := _run(cluster, node, command, stdin)):
            raise ProviderError(f"Could not start the job on {cluster.cluster_name}: {output.strip()[-300:]}")


def read_setup_status(cluster: Any, node: int, job_name: str) -> SetupStatus:
    """Returns the status of a node's set-up, after waiting a few seconds for the set-up to end."""
    script = (
        f"cd ~/{STATE_FOLDER}/jobs/{shlex.quote(job_name)} && "
        "for _ in $(seq 50); do [ -s status ] && break; sleep 0.1; done; "
        f'echo "orch:$(cat status)"; echo "$(cat ~/{STATE_FOLDER}/proof)"; echo "$(paste -sd , gpus)"; tail -n 15 log'
    )
    lines = _run(cluster, node, f"{{ {script}; }} 2>/dev/null").partition("orch:")[2].split("\n")
    state, self_check, gpus = (line.strip() for line in [*lines, "", ""][:3])
    return SetupStatus(
        "failed" if state == "failed" else "started" if state == "started" else "pending",
        "\n".join(lines[3:]).strip()[-2000:],
        self_check,
        tuple(filter(None, gpus.split(","))),
    )


def _run(cluster: Any, node: int, script: str, stdin: IO[bytes] | None = None) -> str:
    """Runs a script on a node and returns its output. With `stdin`, it gets the environment of SkyPilot's own jobs."""

    def run() -> str:
        # A shared connection to a dead machine would hang for a quarter of a minute.
        runner = cluster.get_command_runners(force_cached=True, avoid_ssh_control=True)[node]
        options: dict[str, Any] = {"stream_logs": False, "require_outputs": True, "log_path": os.devnull}
        options |= {"stdin": stdin, "source_bashrc": True} if stdin else {}
        return str(runner.run(script, connect_timeout=_CONNECT_TIMEOUT_S * 2, **options)[1])

    return sdk.with_timeout(_COMMAND_TIMEOUT_S, f"reach {cluster.cluster_name}", run)
