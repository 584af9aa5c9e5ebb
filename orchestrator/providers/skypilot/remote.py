"""Start a job on a machine over SSH, and ask the machine itself how that is doing."""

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
from orchestrator.providers.skypilot.bundle import STATE
from orchestrator.runs.records.machines import Machine
from orchestrator.system.ports import HOST

_CONNECT_S = 3
_COMMAND_LIMIT_S = 30
_DOCKER_USER = re.compile(r"Docker user: (\S+)")
_JOB_STATE = f'if [ -e "/proc/$(cat ~/{STATE}/pid)/cwd" ]; then echo orch:running; else echo orch:ended; fi'


@dataclass(frozen=True)
class SetUp:
    state: Literal["pending", "started", "failed"]
    log_tail: str = ""
    proof: str = ""  # The watchdog's, once it has one.
    gpus: tuple[str, ...] = ()  # As their driver names them.


def answers(machine: Machine) -> bool:
    """Whether its SSH server greets us. This needs no key, so any computer can ask."""
    host, _, port = machine.handle.get("ssh", "").rpartition(":")
    try:
        with socket.create_connection((host, int(port)), _CONNECT_S) as connection:
            return connection.recv(4) == b"SSH-"
    except (OSError, ValueError):
        return False


def job_has_ended(machine: Machine) -> bool:
    """False where that cannot be seen, as from a computer that has no key to the machine."""
    try:
        cluster = reach(machine.name)
        return bool(cluster) and "orch:ended" in _run(cluster, 0, _JOB_STATE)
    except ProviderError:
        return False


def reach(name: str) -> Any:
    """SkyPilot's record of a machine, with its addresses; None until there is a way in.

    SkyPilot completes the record only at the end of its launch, so this fills in a copy as it will.
    """
    cluster = listing.known_cluster(name)
    if cluster is None or cluster.cached_cluster_info is None:
        return None
    if cluster.docker_user is None and listing.cluster_config(cluster).get("docker"):
        if not (found := _DOCKER_USER.search(listing.provision_log(name))):
            return None  # The job belongs in a container, which is not up yet.
        cluster.docker_user = found[1]
    cluster.update_cluster_ips(cluster_info=cluster.cached_cluster_info)
    cluster.stable_ssh_ports = cluster.cached_cluster_info.get_ssh_ports()
    return cluster


def tunnel(machine: Machine, port: int) -> list[str] | None:
    return _ssh(machine, 0, "-T", "-N", "-L", f"{HOST}:{port}:{HOST}:{port}")


def login(machine: Machine, node: int, *, terminal: bool) -> list[str] | None:
    return _ssh(machine, node, "-t" if terminal else "-T")


def _ssh(machine: Machine, rank: int, *own_options: str) -> list[str] | None:
    if (cluster := reach(machine.name)) is None:
        return None
    runners = cluster.get_command_runners(force_cached=True, avoid_ssh_control=True)
    runner = next(runner for node, runner in enumerate(runners) if _rank_of(cluster, node) == rank)
    quiet = sdk.load().utils.command_runner.SshMode.NON_INTERACTIVE
    base = runner.ssh_base_command(ssh_mode=quiet, port_forward=None, connect_timeout=_CONNECT_S * 2)
    ssh, *options = shlex.split(" ".join(base))  # SkyPilot quotes its options for a shell.
    return [ssh, *own_options, *(candidate for candidate in options if candidate != "-T")]


def _rank_of(cluster: Any, node: int) -> int:
    """The one that SkyPilot would give it."""
    address = cluster.cached_cluster_info.get_feasible_ips(force_internal_ips=True)[node]
    return int(cluster.cached_internal_ips.index(address))


def begin(cluster: Any, node: int, job_name: str, archive: bytes) -> None:
    """Does nothing if the node has begun that job."""
    addresses, rank = cluster.cached_internal_ips, _rank_of(cluster, node)
    nodes = f"SKYPILOT_NUM_NODES={len(addresses)} SKYPILOT_NODE_RANK={rank} SKYPILOT_NODE_IPS='{' '.join(addresses)}'"
    script = shlex.quote((MACHINE_FILES / "begin.sh").read_text())
    command = f"{nodes} bash -c {script} begin.sh ~/{STATE} {shlex.quote(job_name)} && echo orch:begun"
    with tempfile.TemporaryFile() as stdin:
        stdin.write(archive)
        stdin.seek(0)
        if "orch:begun" not in (said := _run(cluster, node, command, stdin)):
            raise ProviderError(f"Could not start the job on {cluster.cluster_name}: {said.strip()[-300:]}")


def set_up(cluster: Any, node: int, job_name: str) -> SetUp:
    """Waits a few seconds for the node's set-up to end."""
    script = (
        f"cd ~/{STATE}/jobs/{shlex.quote(job_name)} && "
        "for _ in $(seq 50); do [ -s status ] && break; sleep 0.1; done; "
        f'echo "orch:$(cat status)"; echo "$(cat ~/{STATE}/proof)"; echo "$(paste -sd , gpus)"; tail -n 15 log'
    )
    lines = _run(cluster, node, f"{{ {script}; }} 2>/dev/null").partition("orch:")[2].split("\n")
    state, proof, gpus = (line.strip() for line in [*lines, "", ""][:3])
    return SetUp(
        "failed" if state == "failed" else "started" if state == "started" else "pending",
        "\n".join(lines[3:]).strip()[-2000:],
        proof,
        tuple(filter(None, gpus.split(","))),
    )


def _run(cluster: Any, node: int, script: str, stdin: IO[bytes] | None = None) -> str:
    """With input, it runs in the environment that SkyPilot's own jobs have."""

    def run() -> str:
        # A shared connection to a dead machine would hang for a quarter of a minute.
        runner = cluster.get_command_runners(force_cached=True, avoid_ssh_control=True)[node]
        options: dict[str, Any] = {"stream_logs": False, "require_outputs": True, "log_path": os.devnull}
        options |= {"stdin": stdin, "source_bashrc": True} if stdin else {}
        return str(runner.run(script, connect_timeout=_CONNECT_S * 2, **options)[1])

    return sdk.within(_COMMAND_LIMIT_S, f"reach {cluster.cluster_name}", run)
