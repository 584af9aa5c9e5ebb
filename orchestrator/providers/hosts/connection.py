"""Reaches a host with the user's own `ssh`, and so with their configuration, their keys and their known hosts."""

import json
import shlex
import subprocess
from pathlib import Path
from typing import Any

from orchestrator.providers.base import ProviderError
from orchestrator.recipe.values import parse_address
from orchestrator.text.cleaning import strip_control_codes

_TIMEOUT_S = 120
_AGENT_FILE = Path(__file__).with_name("guest.py")
# This program reads one request from standard input, runs the agent's source that is in it, and calls `answer`.
_RUN_AGENT = 'import json,sys;r=json.loads(sys.stdin.buffer.readline());exec(r.pop("source"));answer(r)'
_SSH_SETTINGS = ("ConnectTimeout=10", "ServerAliveInterval=10", "ServerAliveCountMax=3", "RemoteCommand=none")
# This maps a phrase in the last line of ssh's error output to advice for the user.
_FIXES = {
    "Host key verification failed": "Connect once with `ssh {}`, to check and accept its key.",
    "Permission denied": "orch cannot type a password. Give it your key with `ssh-copy-id {}`, or start ssh-agent.",
    "python3": "The host needs python3, 3.8 or later.",
}


class HostRefusal(ProviderError):
    """The host answered, and cannot do what was asked."""


def _destination(address: str) -> list[str]:
    """Returns ssh's arguments for the address. It is validated, since it may come from a store that others write to."""
    try:
        name, port = parse_address(address)
    except ValueError as error:
        raise ProviderError(f"The host {address!r:.80} {error}.") from error
    return [*(["-p", port] if port else []), name.replace("[", "").replace("]", "")]


def ssh(address: str, *options: str) -> list[str]:
    """Returns the ssh command for the host, to which a remote command can be appended."""
    *port, name = _destination(address)
    return ["ssh", *options, *(f"-o{setting}" for setting in _SSH_SETTINGS), *port, "--", name]


def unattended_ssh(address: str, *options: str) -> list[str]:
    """Returns an ssh command that never prompts, and forwards neither the user's SSH agent nor their display."""
    return ssh(address, "-T", "-a", "-x", "-oBatchMode=yes", *options)


def run_unattended(command: list[str], sent: bytes) -> "subprocess.CompletedProcess[bytes]":
    """Runs a program that talks to another computer. Raises ProviderError if it cannot start, or does not end."""
    try:
        # It gets a session of its own, so that Ctrl-C cannot interrupt the start of a job.
        return subprocess.run(command, input=sent, capture_output=True, timeout=_TIMEOUT_S, start_new_session=True)
    except subprocess.TimeoutExpired as error:
        raise ProviderError(f"It gave no answer in {_TIMEOUT_S} s.") from error
    except OSError as error:
        raise ProviderError(f"Cannot run {command[0]}: {error.strerror}.") from error


def call_agent(address: str, action: str, **arguments: object) -> dict[str, Any]:
    """Calls a function of the host agent (guest.py) on the host, and returns its result.

    The request goes by standard input, so no secret is on a command line. Raises HostRefusal if the agent reports an
    error, and ProviderError if it gives no answer.
    """
    request = json.dumps({"source": _AGENT_FILE.read_text(encoding="utf-8"), "action": action, **arguments})
    command = [
        *unattended_ssh(address, "-oClearAllForwardings=yes"),
        shlex.join(["python3", "-I", "-B", "-c", _RUN_AGENT]),
    ]
    process = run_unattended(command, f"{request}\n".encode())
    answers = [line for line in process.stdout.splitlines() if line.startswith(b"orch:{") and line.endswith(b"}")]
    if not answers:
        raise ProviderError(explain_failure(address, process.stderr.decode(errors="replace")))
    result: dict[str, Any] = json.loads(answers[-1].removeprefix(b"orch:"))
    if "error" in result:
        raise HostRefusal(strip_control_codes(result["error"]))
    return result


def explain_failure(address: str, stderr: str) -> str:
    last_line = (
        (strip_control_codes(stderr).strip().splitlines() or ["It closed the connection"])[-1].strip().rstrip(".")[:300]
    )
    ssh_arguments = " ".join(_destination(address))
    if "IDENTIFICATION HAS CHANGED" in stderr:
        return f"Its host key has changed. `ssh {ssh_arguments}` says what to do."
    fix = next((fix for phrase, fix in _FIXES.items() if phrase in last_line), "")
    return f"{last_line}. {fix.format(ssh_arguments)}".strip()
