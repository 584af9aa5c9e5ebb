"""Ports on this computer's loopback."""

import hmac
import http.client
import os
import secrets
import socket
import zlib
from contextlib import closing, suppress

from orchestrator.messages.errors import InputError

HOST = "127.0.0.1"
KEY_VARIABLE = "ORCH_SERVE_API_KEY"  # It gives a server the key that its clients must send.
HEALTH_PATH, CHALLENGE_HEADER, PROOF_HEADER = "/health", "x-orch-challenge", "x-orch-proof"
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


def proof_of_key(key: str, challenge: bytes) -> str:
    return hmac.new(key.encode(), challenge, "sha256").hexdigest()


def is_serving(port: int, key: str) -> bool:
    """Returns whether the server with this key is ready there. Another user's may have taken the port first."""
    challenge = secrets.token_hex(16)
    with suppress(OSError, http.client.HTTPException), closing(http.client.HTTPConnection(HOST, port, 5)) as connection:
        connection.request("GET", HEALTH_PATH, headers={CHALLENGE_HEADER: challenge})
        return connection.getresponse().getheader(PROOF_HEADER) == proof_of_key(key, challenge.encode())
    return False
