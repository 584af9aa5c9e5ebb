"""What each chat service receives from the webhook, with a loopback server standing in for the service."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from orchestrator.runs.status import read_status
from orchestrator.storage.open import open_store
from orchestrator.supervisor.webhook import notify
from tests.report.synthetic_runs import write_run

KEYS = {"run", "state", "message", "step", "spent_usd", "budget_usd", "text"}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.received.append((self.path, self.headers["User-Agent"], body))
        self.send_response(self.server.statuses.pop(0) if self.server.statuses else 204)
        self.send_header("Retry-After", "0")
        self.send_header("Location", "/moved")
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def post(tmp_path, monkeypatch):
    """A function that sends the notification to a URL path, and returns any problem and the requests received."""
    store, message = open_store(str(tmp_path)), "@everyone https://me:tulip@db.example " + "x" * 3000
    write_run(store, steps=100, verdict="failed", message=message, notify={"webhook": "CHAT"})
    with HTTPServer(("127.0.0.1", 0), _Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

        def post(path, *statuses):
            server.received, server.statuses = [], list(statuses)
            monkeypatch.setenv("CHAT", f"http://127.0.0.1:{server.server_port}{path}")
            return notify(read_status(store, "run")), server.received

        yield post
        server.shutdown()


def test_least_privilege_slack_and_others_get_the_documented_keys_and_no_secret(post):
    for path in ("/services/T0/B0/a81f", "/api/webhooks/12/a81f/slack", "/"):
        problem, ((_, _, body),) = post(path)
        assert (problem, body.keys()) == (None, KEYS) and "tulip" not in body["message"]


def test_discord_gets_content_that_fits_and_pings_nobody(post):
    _, ((_, agent, body),) = post("/api/webhooks/12/a81f?thread_id=3")
    assert agent.startswith("orch/") and body["allowed_mentions"] == {"parse": []}
    assert body["content"].startswith("run: failed") and len(body["content"]) <= 2000


@pytest.mark.parametrize(
    "path", ["/webhookb2/a@b/IncomingWebhook/c", "/workflows/a/triggers/manual/paths/invoke?sig=b"]
)
def test_teams_gets_an_adaptive_card(post, path):
    _, ((_, _, body),) = post(path)
    (attachment,) = body["attachments"]
    assert (body["type"], attachment["contentType"]) == ("message", "application/vnd.microsoft.card.adaptive")
    assert attachment["content"]["type"] == "AdaptiveCard"
    assert attachment["content"]["body"][0]["text"].startswith("run: failed")


def test_a_busy_or_moved_service_gets_the_message_and_a_refusal_is_told_at_once(post):
    problem, received = post("/hook", 429, 308)
    assert (problem, [path for path, _, _ in received]) == (None, ["/hook", "/hook", "/moved"])
    problem, received = post("/hook", 404)
    assert "404" in problem and len(received) == 1
