"""Tests whole runs on a host that reaches MinIO only with its minted key, through a proxy that expires keys early."""

import json
import re
import time

import pytest

from orchestrator.runs.journal import is_run, load_state
from orchestrator.runs.records.messages import find_heartbeat
from orchestrator.storage.open import open_store
from tests.cli.script_run import ScriptRun
from tests.providers.test_hosts import box  # noqa: F401
from tests.storage.proxy import proxied, refusal
from tests.support import orch, orch_json, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("minio_url", "box")]
ON_HOST = ["--set", f"compute={json.dumps({'hosts': ['me@box'], 'gpus': ['RTX4090'], 'hours': 0.1})}"]


class EarlyExpiry:
    """A rule for the proxy that shortens the lifetime of minted keys, since MinIO's shortest is 15 minutes.

    Keys last an hour until a run is stored, and `lifetime_s` from then on.
    """

    def __init__(self, proxy, lifetime_s):
        self.proxy, self.lifetime_s, self.expires_at, self.used, self.refused = proxy, lifetime_s, {}, set(), []
        self._has_run = False
        proxy.rule = self._answer

    @property
    def outlived(self):
        """Returns the keys that were used and have since expired."""
        return [key for key in list(self.used) if self.expires_at[key] < time.time()]

    def _answer(self, request):
        signer = re.search(r"Credential=([^/]+)/", request.headers["authorization"])[1]
        if signer in self.expires_at and "/_probes/" not in request.path:
            if time.time() > self.expires_at[signer]:
                self.refused.append(request.path)
                return refusal(400, "ExpiredToken")
            self.used.add(signer)
        self._has_run |= request.method == "PUT" and request.path.endswith("/run.json")
        reply = self.proxy.forward(request)
        if minted := re.search(rb"<AccessKeyId>(.+?)</AccessKeyId>", reply.body[:1000]):
            at = self.expires_at[minted[1].decode()] = int(time.time()) + (self.lifetime_s if self._has_run else 3600)
            stamp = time.strftime("<Expiration>%Y-%m-%dT%H:%M:%SZ<", time.gmtime(at)).encode()
            reply.body = re.sub(rb"<Expiration>.+?<", stamp, reply.body)
            reply.headers["content-length"] = len(reply.body)
        return reply


@pytest.fixture
def keys(minio_url, monkeypatch):
    with proxied(monkeypatch) as proxy:
        # A renewal has a sixth of the lifetime to arrive, which must cover a stall of a busy computer.
        yield EarlyExpiry(proxy, lifetime_s=78)


@pytest.fixture
def run(tmp_path, minio_url, keys):
    script_run = ScriptRun(tmp_path, minio_url)
    yield script_run
    if is_run(open_store(minio_url), "job"):
        orch("cancel", "job", "--store", minio_url, "--now")
    script_run.close()


@pytest.mark.parametrize("detach", [[], ["--detach"]])
def test_least_privilege_a_script_on_a_host_is_refused_a_key_that_it_would_outlast(run, minio_url, detach):
    refused = orch("launch", run.recipe, *ON_HOST, "--set", "compute.hours=3", *detach, code=1)
    assert "Set a lasting, dedicated key" in refused.stderr
    assert not is_run(open_store(minio_url), "job")


@pytest.mark.parametrize("expiries", [1, pytest.param(3, marks=pytest.mark.long)])
def test_least_privilege_a_run_outlives_its_keys_and_stops_in_time_when_nobody_renews_them(
    run, keys, minio_url, expiries
):
    launch = run.start("launch", run.recipe, *ON_HOST)
    attempt = run.wait_at_gate().attempts[0].id
    wait_until(lambda: len(keys.outlived) >= expiries, "its keys to expire", 300)
    store = open_store(minio_url)
    assert [(recorded.id, recorded.ended) for recorded in load_state(store, "job").attempts] == [(attempt, None)]

    launch.kill()
    outcome = wait_until(lambda: find_heartbeat(store, "job", attempt).outcome, "the worker to stop by itself")
    assert outcome.kind == "stopped" and not keys.refused
    assert "No supervisor has renewed the key" in orch("logs", "job", "--store", minio_url).stdout

    run.gate.touch()
    status = orch_json("resume", "job", "--store", minio_url)
    assert (status["state"], [row["from_step"] for row in status["attempts"]]) == ("succeeded", [0, 2])
