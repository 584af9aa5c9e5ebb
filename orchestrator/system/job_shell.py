"""The way from a login on a machine to its job's folder and environment.

An idle process holds both, so no secret is written to the disk, and they last when the job's own processes have died.
"""

import base64
import os
import shlex
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

# The brackets keep grep from finding itself.
_ENTER = """
for file in $(grep -lsaxz "orch-doo[r]-$1" /proc/[0-9]*/cmdline); do [ -O "$file" ] && door=${file%/*}; done
prompt="($2) \\W \\$ " && shift 2
if [ -z "${door:-}" ]; then
    echo "No job is running on this machine: it is still being set up, or has ended." >&2
    [ $# = 0 ] || exit 1
    exec bash -l
fi
cd -P "$door/cwd" || exit 1
for name in $(compgen -e); do [[ $name =~ ^(TERM|PWD)$ ]] || unset "$name" 2>/dev/null; done
while IFS= read -r -d '' pair; do [[ $pair =~ ^(TERM|PWD)= ]] || export "$pair" 2>/dev/null; done <"$door/environ"
case $# in
    0) PS1=$prompt exec "$BASH" --norc ;;
    1) exec "$BASH" --norc -c "$1" ;;
    *) exec "$@" ;;
esac
"""


class JobShell:
    """Its process ends with this one, however that ends."""

    def __init__(self, machine: str) -> None:
        self._machine = machine
        self._holder: subprocess.Popen[bytes] | None = None

    def lead_to(self, env: Mapping[str, str], folder: Path) -> None:
        """A job must not fail for want of a way in."""
        before, quiet = self._holder, subprocess.DEVNULL
        with suppress(OSError):
            self._holder = subprocess.Popen(
                ["/bin/sh", "-c", "read _", f"orch-door-{self._machine}"],
                env=env,
                cwd=folder,
                stdin=subprocess.PIPE,
                stdout=quiet,
                stderr=quiet,
                start_new_session=True,
            )
            if before:
                before.communicate()


def entering(machine: str, run: str, command: Sequence[str]) -> str:
    """A line for the login shell there. One word of `command` is a shell's line; none opens a shell.

    It is encoded, since fish and tcsh read quotes differently.
    """
    script = base64.b64encode(os.fsencode(f"set -- {shlex.join([machine, run, *command])}{_ENTER}")).decode()
    return shlex.join(["bash", "-c", f'eval "$(echo {script} | base64 -d)"'])
