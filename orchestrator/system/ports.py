"""Chooses ports on this computer's loopback interface, and checks which server is behind one."""

import hmac
import http.client
import os
import secrets
import socket
import zlib
from contextlib import closing, suppress

from orchestrator.messages.errors import InputError

HOST = "127.0.0.1"
KEY_VARIABLE = "ORCH_SERVE_API_KEY"  # This variable gives a server the key that its clients must send.
HEALTH_PATH, CHALLENGE_HEADER, PROOF_HEADER = "/health", "x-orch-challenge", "x-orch-proof"
# These ports lie above those that people choose, and below those that the kernel assigns.
_SHARED_HOST_PORTS = range(12_000, 29_000)


def free_port(wanted: int = 0) -> int:
    """Returns the wanted port, or any free one for 0. Raises InputError if the wanted port cannot be used."""
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, os.name == "posix")  # A server binds in this way too.
        try:
            probe.bind((HOST, wanted))
        except OSError as error:
            raise InputError(f"Port {wanted} cannot be used: {error.strerror}. Choose another with --port.") from error
        return int(probe.getsockname()[1])


def shared_host_port(machine: str) -> int:
    """Returns the port for a server on a shared host, where another user's server may hold the port asked for."""
    return _SHARED_HOST_PORTS[zlib.crc32(machine.encode()) % len(_SHARED_HOST_PORTS)]


def proof_of_key(key: str, challenge: bytes) -> str:
    """Returns the HMAC by which a server shows that it has the key, without revealing the key."""
    return hmac.new(key.encode(), challenge, "sha256").hexdigest()


def is_serving(port: int, key: str) -> bool:
    """Returns whether the server with this key is ready on the port, which another user's server may have taken."""
    challenge = secrets.token_hex(16)
    with suppress(OSError, http.client.HTTPException), closing(http.client.HTTPConnection(HOST, port, 5)) as connection:
        connection.request("GET", HEALTH_PATH, headers={CHALLENGE_HEADER: challenge})
        return connection.getresponse().getheader(PROOF_HEADER) == proof_of_key(key, challenge.encode())
    return False
