"""Ports on this computer's loopback."""

import http.client
import os
import socket
from contextlib import closing, suppress

from orchestrator.errors import InputError

HOST = "127.0.0.1"


def free_port(wanted: int = 0) -> int:
    """Any, unless one is wanted."""
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, os.name == "posix")  # As a server would.
        try:
            probe.bind((HOST, wanted))
        except OSError as error:
            raise InputError(f"Port {wanted} cannot be used: {error.strerror}. Choose another with --port.") from error
        return int(probe.getsockname()[1])


def is_serving(port: int) -> bool:
    """Whether an inference server there says that it is ready."""
    with suppress(OSError, http.client.HTTPException), closing(http.client.HTTPConnection(HOST, port, 5)) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status == http.HTTPStatus.OK
    return False
