"""Provides a loopback proxy in front of the test S3 server, which misbehaves as a test tells it to."""

import http.client
import os
import threading
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit


@dataclass
class Request:
    method: str
    path: str
    headers: dict  # The names are in lower case.
    body: bytes


@dataclass
class Reply:
    status: int
    headers: dict
    body: bytes
    cut_after: int | None = None  # If set, the proxy hangs up after this many bytes of the body.


def refusal(status, code, message=""):
    """Returns an S3 error reply."""
    body = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>".encode()
    return Reply(status, {"content-length": len(body)}, body)


class Proxy(ThreadingHTTPServer):
    """A proxy whose `rule` a test replaces. The rule takes a request and returns the reply, or None to hang up."""

    request_queue_size = 64

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream, self.rule, self.seen = urlsplit(upstream).netloc, self.forward, []
        self.url = f"http://127.0.0.1:{self.server_port}"

    def forward(self, request):
        headers = {name: value for name, value in request.headers.items() if name != "expect"}
        with closing(http.client.HTTPConnection(self.upstream, timeout=120)) as connection:
            connection.request(request.method, request.path, request.body, headers)
            answer = connection.getresponse()
            headers, body = {name.lower(): value for name, value in answer.getheaders()}, answer.read()
        headers.pop("transfer-encoding", None)
        return Reply(answer.status, {"content-length": len(body)} | headers, body)

    def fail(self, times, fault, when=lambda request: True):
        """Answers the next `times` matching requests with `fault(request)`.

        Returns a list that collects those requests.
        """
        failed_requests = []

        def rule(request):
            if len(failed_requests) < times and when(request):
                failed_requests.append(request)
                return fault(request)
            return self.forward(request)

        self.rule = rule
        return failed_requests

    def handle_error(self, request, client_address):
        """Ignores errors, since a client may hang up at any time."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Request(self.command, self.path, headers, self.rfile.read(int(headers.get("content-length", 0))))
        self.server.seen.append(Request(request.method, request.path, dict(headers), b""))
        reply = self.server.rule(request)
        self.close_connection = reply is None or reply.cut_after is not None
        if reply:
            self.send_response_only(reply.status)
            for name, value in reply.headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(reply.body[: reply.cut_after])

    do_GET = do_PUT = do_POST = do_DELETE = do_HEAD = serve


@contextmanager
def proxied(monkeypatch):
    """Yields a proxy, through which every store goes that is first used from now on."""
    with Proxy(os.environ["AWS_ENDPOINT_URL"]) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.02,), daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        try:
            yield proxy
        finally:
            proxy.shutdown()
