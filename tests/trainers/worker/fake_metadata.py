"""Provides a loopback server that acts as the metadata services of AWS, GCP and Azure, as they are documented."""

import json
import threading
import time
from contextlib import contextmanager
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

GONE_AT = 4_000_000_000


class MetadataServer(ThreadingHTTPServer):
    """Answers for all three providers.

    A test sets `preempted`, `at_risk`, `garbled` or `token` to change the answers.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.paths = f"http://127.0.0.1:{self.server_port}", []
        self.preempted, self.token, self.garbled = False, "first", False
        self.gone_at, self.at_risk = GONE_AT, False

    def answer(self, method, path, headers):
        self.paths.append(path)
        if self.garbled:
            return 200, "[1, 2"
        if path == "/latest/api/token":
            return (
                (200, self.token) if method == "PUT" and headers["X-aws-ec2-metadata-token-ttl-seconds"] else (400, "")
            )
        if path == "/latest/meta-data/spot/instance-action":
            if headers["X-aws-ec2-metadata-token"] != self.token:
                return 401, ""
            action = {"action": "terminate", "time": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(self.gone_at))}
            return (200, json.dumps(action)) if self.preempted else (404, "")
        if path == "/latest/meta-data/events/recommendations/rebalance":
            if headers["X-aws-ec2-metadata-token"] != self.token:
                return 401, ""
            return (200, '{"noticeTime": "2020-10-27T08:22:00Z"}') if self.at_risk else (404, "")
        if path == "/computeMetadata/v1/instance/preempted" and headers["Metadata-Flavor"] == "Google":
            return 200, "TRUE" if self.preempted else "FALSE"
        if path.startswith("/metadata/instance/compute/name?") and headers["Metadata"] == "true":
            return 200, "ours"
        if path.startswith("/metadata/scheduledevents?api-version=") and headers["Metadata"] == "true":
            events = [("Freeze", "ours"), ("Preempt", "sibling"), *[("Preempt", "ours")] * self.preempted]
            at = formatdate(self.gone_at, usegmt=True)
            return 200, json.dumps({"Events": [{"EventType": k, "Resources": [n], "NotBefore": at} for k, n in events]})
        return 400, ""


class Handler(BaseHTTPRequestHandler):
    def serve(self):
        status, body = self.server.answer(self.command, self.path, self.headers)
        self.send_response_only(status)
        self.end_headers()
        self.wfile.write(body.encode())

    do_GET = do_PUT = serve


@contextmanager
def serving():
    """Yields a running `MetadataServer`."""
    with MetadataServer() as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
