"""Names the person who acts on a run. The name is for a team to read, and is not authenticated."""

import getpass
import os
import socket

_MAX_NAME_CHARS = 100


def current_user() -> str:
    """Returns ORCH_USER, or else login@host. The host is added because many people log in as `ubuntu` or `root`."""
    if named := " ".join(os.environ.get("ORCH_USER", "").split()):
        return named.encode(errors="replace").decode()[:_MAX_NAME_CHARS]
    try:
        login = getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        login = "unnamed"
    return f"{login}@{socket.gethostname().partition('.')[0]}"
