"""Builds the command with which `orch ssh` gets from this computer to a run's job."""

from collections.abc import Sequence

from orchestrator.messages.errors import InputError, OrchError
from orchestrator.providers.registry import Providers
from orchestrator.runs.records.machines import Machine
from orchestrator.runs.status import read_status
from orchestrator.storage.base import Store
from orchestrator.system.job_shell import job_shell_command


def shell_command(store: Store, run: str, command: Sequence[str], node: int, *, terminal: bool) -> list[str]:
    """Returns the command that runs `command` in the job's folder and environment on a node of the run's machine.

    If this computer has no key to the machine, the command goes through the detached supervisor's machine. Raises
    OrchError if there is no way in.
    """

    def login(machine: Machine, node: int, command: Sequence[str]) -> list[str] | None:
        prefix = Providers().of(machine.offer).login(machine, node, terminal=terminal)
        return prefix and [*prefix, job_shell_command(machine.name, run, command)]

    status = read_status(store, run)
    state = status.state
    if not (state.active or state.kept_until(status.at)):
        hint = f" To keep one that fails: orch resume {run} --keep-failed 15" if state.verdict == "failed" else ""
        raise OrchError(f"{run} has no machine now ({state.verdict or state.state}).{hint}")
    machine = state.machine(state.attempts[-1].machine)
    if node >= machine.offer.nodes:
        raise InputError(f"{run} has {machine.offer.nodes} node(s), which --node counts from 0.")
    if state.attempts[-1].is_queued:
        raise OrchError(f"{run} has no allocation yet. `orch status {run}` says what it waits for.")
    if direct_command := login(machine, node, command):
        return direct_command
    for supervisor in (live for live in state.live_machines if live.role == "supervisor" and not live.is_ending):
        # The supervisor rented the worker's machine, and so has the SSH key to it.
        second_hop = [
            "python",
            "-m",
            "orchestrator",
            "ssh",
            run,
            f"--store={store.url}",
            f"--node={node}",
            "--",
            *command,
        ]
        if relayed_command := login(supervisor, 0, second_hop):
            return relayed_command
    if not (machine.answered or state.attempts[-1].heartbeat):
        raise OrchError(f"The machine of {run} is still starting. Try again in a minute.")
    raise OrchError(f"Only the computer that started {machine.name} has a way into it. Run `orch ssh` there.")
