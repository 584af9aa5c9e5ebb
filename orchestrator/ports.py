"""Ports on this computer's loopback."""

import http.client
import os
import socket
import zlib
from contextlib import closing, suppress

from orchestrator.errors import InputError

HOST = "127.0.0.1"
_GUEST_PORTS = range(12_000, 29_000)  # Above those that people choose, and below those that the kernel does.


def free_port(wanted: int = 0) -> int:
    """Any, unless one is wanted."""
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, os.name == "posix")  # As a server would.
        try:
            probe.bind((HOST, wanted))
        except OSError as error:
            raise InputError(f"Port {wanted} cannot be used: {error.strerror}. Choose another with --port.") from error
        return int(probe.getsockname()[1])


def guest_port(machine: str) -> int:
    """For a server on a host that others use too. The port that the user chose may have their server behind it."""
    return _GUEST_PORTS[zlib.crc32(machine.encode()) % len(_GUEST_PORTS)]


def is_serving(port: int) -> bool:
    """Whether an inference server there says that it is ready."""
    with suppress(OSError, http.client.HTTPException), closing(http.client.HTTPConnection(HOST, port, 5)) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status == http.HTTPStatus.OK
    return False
