"""Runs shell scripts on a cluster's login node, which is this computer or is reached with the user's own `ssh`."""

import base64
import os
import re
import shlex
import shutil
import subprocess

from orchestrator.providers.base import ProviderError
from orchestrator.providers.clusters.provider import ClusterRefusal
from orchestrator.providers.hosts import connection
from orchestrator.providers.hosts.guest import FOLDER
from orchestrator.text.cleaning import strip_control_codes

DEFAULT_HOST = "slurm"
_BEGIN, _END = "orch:begin", "orch:end "
# The shell is a login shell, since many sites put Slurm's programs on the PATH only there.
_SHELL = ["bash", "-l", "-s"]
# Variables like these would filter or reformat what Slurm's programs print, or what `scancel` ends.
_PREAMBLE = """for name in $(compgen -e); do
case $name in SQUEUE_*|SINFO_*|SCANCEL_*|SCONTROL_*|SLURM_TIME_FORMAT|SLURM_CLUSTERS) unset $name;; esac; done
"""


def default_address() -> str:
    """Returns the login node of a recipe that names none. It is empty for this computer."""
    if shutil.which("sbatch"):
        return ""
    if shutil.which("ssh"):
        settings = subprocess.run(["ssh", "-G", DEFAULT_HOST], capture_output=True, text=True).stdout.splitlines()
        if any(
            line.startswith(("hostname ", "proxyjump ")) and line != f"hostname {DEFAULT_HOST}" for line in settings
        ):
            return DEFAULT_HOST
    raise ProviderError("This computer has no `sbatch`. Name the login node in compute.slurm.host, like me@login.")


def run_script(address: str, script: str) -> str:
    """Runs a bash script, which stops at its first error, and returns what it printed.

    The script goes by standard input, so no secret is on a command line. Raises ClusterRefusal if it fails, and
    ProviderError if the login node or its Slurm gives no answer.
    """
    request = (
        f"{_PREAMBLE}echo; echo {_BEGIN}; echo {_BEGIN} >&2\n"
        f'(set -euo pipefail\n{script}\n) </dev/null; status=$?; echo; echo "{_END}$status"\n'
    )
    command = [*connection.unattended_ssh(address, "-oClearAllForwardings=yes"), *_SHELL] if address else _SHELL
    process = connection.run_unattended(command, request.encode())
    output, is_complete, status = process.stdout.decode(errors="replace").rpartition(f"\n{_END}")
    errors = process.stderr.decode(errors="replace")
    if not is_complete:
        raise ProviderError(connection.explain_failure(address or "localhost", errors))
    if status.split()[0] != "0":
        message = " ".join(strip_control_codes(errors.rpartition(_BEGIN)[2]).split())[-600:]
        is_outage = any(phrase in message for phrase in ("Unable to contact", "timed out", "Zero Bytes"))
        raise (ProviderError if is_outage else ClusterRefusal)(message or "A command failed there.")
    return output.partition(f"{_BEGIN}\n")[2]


def find_root(folder: str) -> str:
    """Returns a command that sets $root to orch's one folder. A relative `folder` is in the home folder."""
    path = re.sub(r"^~(/|$)", "", folder)
    return f"root={'' if path.startswith('/') else '$HOME/'}{shlex.quote(os.path.join(path, FOLDER))}"


def print_bytes(content: bytes) -> str:
    """Returns a command that prints these bytes. It is built into the shell, so they are in no process's arguments."""
    return f"printf %s {base64.b64encode(content).decode() or shlex.quote('')} | base64 -d"


def shell_prefix(address: str, script: str, *, terminal: bool) -> list[str]:
    """Returns a command that runs the script on the login node, whose "$@" are the words of one more argument."""
    line = shlex.join(["bash", "-lc", script, "bash"])
    if address:
        return [*connection.ssh(address, "-t" if terminal else "-T"), line]
    return ["bash", "-c", f'eval {shlex.quote(line)} "$0"']
