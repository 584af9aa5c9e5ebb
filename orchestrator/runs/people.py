"""Who is acting on a run. The name is for a team to read, and proves nothing."""

import getpass
import os
import socket

_LONGEST = 100


def this_person() -> str:
    """A login alone would make one person of everybody who is `ubuntu` or `root`."""
    if named := " ".join(os.environ.get("ORCH_USER", "").split()):
        return named.encode(errors="replace").decode()[:_LONGEST]
    try:
        login = getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        login = "unnamed"
    return f"{login}@{socket.gethostname().partition('.')[0]}"
