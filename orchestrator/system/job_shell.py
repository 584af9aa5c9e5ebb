"""Lets a user who logs in to a machine enter the folder and the environment of its job.

An idle process holds both, so no secret is written to the disk, and both outlast the job's own processes.
"""

import base64
import os
import shlex
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

# The script finds the idle process by its name. The brackets in the pattern keep grep from finding itself.
_ENTER_SCRIPT = """
for file in $(grep -lsaxz "orch-doo[r]-$1" /proc/[0-9]*/cmdline); do [ -O "$file" ] && holder=${file%/*}; done
prompt="($2) \\W \\$ " && shift 2
if [ -z "${holder:-}" ]; then
    echo "No job is running on this machine: it is still being set up, or has ended." >&2
    [ $# = 0 ] || exit 1
    exec bash -l
fi
cd -P "$holder/cwd" || exit 1
for name in $(compgen -e); do [[ $name =~ ^(TERM|PWD)$ ]] || unset "$name" 2>/dev/null; done
while IFS= read -r -d '' pair; do [[ $pair =~ ^(TERM|PWD)= ]] || export "$pair" 2>/dev/null; done <"$holder/environ"
case $# in
    0) PS1=$prompt exec "$BASH" --norc ;;
    1) exec "$BASH" --norc -c "$1" ;;
    *) exec "$@" ;;
esac
"""


class JobShell:
    """Keeps the idle process. That process waits on a pipe, so it ends with this one, however this one ends."""

    def __init__(self, machine: str) -> None:
        self._machine = machine
        self._holder: subprocess.Popen[bytes] | None = None

    def set_job(self, env: Mapping[str, str], folder: Path) -> None:
        """Replaces the idle process with one in this environment and folder. A failure must not fail the job."""
        previous, devnull = self._holder, subprocess.DEVNULL
        with suppress(OSError):
            self._holder = subprocess.Popen(
                ["/bin/sh", "-c", "read _", f"orch-door-{self._machine}"],
                env=env,
                cwd=folder,
                stdin=subprocess.PIPE,
                stdout=devnull,
                stderr=devnull,
                start_new_session=True,
            )
            if previous:
                previous.communicate()


def job_shell_command(machine: str, run: str, command: Sequence[str]) -> str:
    """Returns the line that the machine's login shell runs to enter the job.

    A `command` of one word is run as a shell line, and an empty one opens a shell. The script is encoded, since fish
    and tcsh read quotes differently from bash.
    """
    script = base64.b64encode(os.fsencode(f"set -- {shlex.join([machine, run, *command])}{_ENTER_SCRIPT}")).decode()
    return shlex.join(["bash", "-c", f'eval "$(echo {script} | base64 -d)"'])
