"""Reach a host with the user's own `ssh`: their configuration, their keys and their known hosts."""

import json
import shlex
import subprocess
from pathlib import Path
from typing import Any

from orchestrator.providers.base import ProviderError
from orchestrator.recipe.values import parse_address
from orchestrator.text.cleaning import plain

_LIMIT_S = 120
_GUEST = Path(__file__).with_name("guest.py")
_RUN_GUEST = 'import json,sys;r=json.loads(sys.stdin.buffer.readline());exec(r.pop("source"));answer(r)'
_SETTINGS = ("ConnectTimeout=10", "ServerAliveInterval=10", "ServerAliveCountMax=3", "RemoteCommand=none")
_FIXES = {
    "Host key verification failed": "Connect once with `ssh {}`, to check and accept its key.",
    "Permission denied": "orch cannot type a password. Give it your key with `ssh-copy-id {}`, or start ssh-agent.",
    "python3": "The host needs python3, 3.8 or later.",
}


class HostRefuses(ProviderError):
    """The host answered, and cannot do what was asked."""


def _destination(address: str) -> list[str]:
    """The address may come from a store that others write to."""
    try:
        name, port = parse_address(address)
    except ValueError as error:
        raise ProviderError(f"The host {address!r:.80} {error}.") from error
    return [*(["-p", port] if port else []), name.replace("[", "").replace("]", "")]


def ssh(address: str, *options: str) -> list[str]:
    *port, name = _destination(address)
    return ["ssh", *options, *(f"-o{setting}" for setting in _SETTINGS), *port, "--", name]


def unattended(address: str, *options: str) -> list[str]:
    """It asks nothing, and lends the host neither the user's agent nor their display."""
    return ssh(address, "-T", "-a", "-x", "-oBatchMode=yes", *options)


def ask(address: str, action: str, **arguments: object) -> dict[str, Any]:
    """Call a function of guest.py on the host. It goes by standard input, so no secret is on a command line."""
    request = json.dumps({"source": _GUEST.read_text(encoding="utf-8"), "action": action, **arguments})
    command = [*unattended(address, "-oClearAllForwardings=yes"), shlex.join(["python3", "-I", "-B", "-c", _RUN_GUEST])]
    try:
        # In a session of its own, Ctrl-C cannot cut a start short.
        done = subprocess.run(
            command, input=f"{request}\n".encode(), capture_output=True, timeout=_LIMIT_S, start_new_session=True
        )
    except subprocess.TimeoutExpired as error:
        raise ProviderError(f"It gave no answer in {_LIMIT_S} s.") from error
    except OSError as error:
        raise ProviderError(f"Cannot run ssh: {error.strerror}.") from error
    answers = [line for line in done.stdout.splitlines() if line.startswith(b"orch:{") and line.endswith(b"}")]
    if not answers:
        raise ProviderError(_why(address, done.stderr.decode(errors="replace")))
    result: dict[str, Any] = json.loads(answers[-1].removeprefix(b"orch:"))
    if "error" in result:
        raise HostRefuses(plain(result["error"]))
    return result


def _why(address: str, stderr: str) -> str:
    said = (plain(stderr).strip().splitlines() or ["It closed the connection"])[-1].strip().rstrip(".")[:300]
    typed = " ".join(_destination(address))
    if "IDENTIFICATION HAS CHANGED" in stderr:
        return f"Its host key has changed. `ssh {typed}` says what to do."
    fix = next((fix for words, fix in _FIXES.items() if words in said), "")
    return f"{said}. {fix.format(typed)}".strip()
