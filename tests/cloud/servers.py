"""Provides the servers on the bridge: HTTP or HTTPS, and a DNS that knows one address."""

import json
import socket
import socketserver
import ssl
import struct
import subprocess
import sys
import threading
from dataclasses import dataclass
from email.message import Message
from http.server import BaseHTTPRequestHandler

from tests.cloud.network import GATEWAY


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 64

    def handle_error(self, request, client_address):
        """Ignores broken connections, since clients here lose power in the middle of a request."""
        if not isinstance(sys.exception(), OSError):
            super().handle_error(request, client_address)


@dataclass(frozen=True)
class Request:
    method: str
    host: str
    path: str  # The path includes the query.
    headers: Message
    body: bytes


def json_api(answer, api_key=None):
    """Returns a `respond` function for `serve_http`.

    `answer(method, path, body)` returns the status and the reply, which is sent as JSON unless it is text.
    """

    def respond(request):
        if api_key and request.headers.get("Authorization") != f"Bearer {api_key}":
            status, reply = 401, {"error": {"code": "global/invalid-api-key", "message": "API key is invalid."}}
        else:
            status, reply = answer(request.method, request.path, json.loads(request.body or "{}"))
        return status, {}, (reply if isinstance(reply, str) else json.dumps(reply)).encode()

    return respond


def serve_http(port, respond, certificate=None, address=GATEWAY):
    """Starts and returns a server. `respond(request)` returns the status, the headers and the body."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def reply(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            host = self.headers.get("Host", "").partition(":")[0]
            status, headers, data = respond(Request(self.command, host, self.path, self.headers, body))
            self.send_response(status)
            for name, value in ({"content-length": len(data)} | {k.lower(): v for k, v in headers.items()}).items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command != "HEAD":  # With a body, SkyPilot's connection test fails and its managed jobs stall.
                self.wfile.write(data)

        do_GET = do_POST = do_PUT = do_DELETE = do_HEAD = reply

        def log_message(self, *_):
            pass

    server = _Server((address, port), Handler)
    if certificate:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(*certificate)
        server.socket = context.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
    return _start(server)


def serve_dns(looked_up):
    """Answers every name with the bridge's address, and adds the name to the set `looked_up`."""

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            query, connection = self.request
            labels, offset = [], 12
            while query[offset]:
                labels.append(query[offset + 1 : offset + 1 + query[offset]].decode())
                offset += 1 + query[offset]
            looked_up.add(".".join(labels))
            wants_address = query[offset + 1 : offset + 3] == b"\0\1"
            header = query[:2] + struct.pack(">5H", 0x8180, 1, wants_address, 0, 0)
            record = struct.pack(">3HIH", 0xC00C, 1, 1, 60, 4) + socket.inet_aton(GATEWAY)
            reply = header + query[12 : offset + 5] + record * wants_address
            connection.sendto(reply, self.client_address)

    return _start(socketserver.UDPServer((GATEWAY, 53), Handler))


def self_signed(folder, names):
    """Returns the paths of a new certificate for `names` and of its key."""
    certificate, key = folder / "certificate.pem", folder / "key.pem"
    request = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "30"]
    subject = ["-subj", "/CN=test-cloud", "-addext", f"subjectAltName={','.join(f'DNS:{name}' for name in names)}"]
    files = ["-out", certificate, "-keyout", key]
    subprocess.run([*request, *subject, *files], check=True, capture_output=True)
    return certificate, key


def _start(server):
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server
