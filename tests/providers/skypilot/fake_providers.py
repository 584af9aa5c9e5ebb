"""Serves the test cloud's fake Verda and RunPod on loopback, for SkyPilot's own clients in this process."""

import contextlib
import functools
import json
from types import SimpleNamespace

from orchestrator.providers.skypilot import sdk
from tests.cloud import runpod_api, verda_api
from tests.cloud.servers import json_api, serve_http

PREFIX = "orch-aaaaaa-"
NAME = f"{PREFIX}bbbbbb"
CLUSTER = f"{NAME}-1234abcd"  # SkyPilot ends a cluster's name with a hash of its user, who here is at another computer.


def _boot(name, public_key, gpu, settings):
    return SimpleNamespace(address="192.0.2.1", public_key=public_key, settings=settings, power_off=lambda: None)


@contextlib.contextmanager
def _serving(respond):
    with serve_http(0, respond, address="127.0.0.1") as server:
        try:
            yield f"http://127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()


def write_key(home, path, text=""):
    (home / path).parent.mkdir(parents=True, exist_ok=True)
    (home / path).write_text(text)


@contextlib.contextmanager
def verda(home, monkeypatch):
    """Yields a fake Verda account, at which SkyPilot's client is pointed."""
    account = verda_api.Verda("verda", _boot)
    monkeypatch.setattr(sdk.load().provision.verda.instance.verda, "http_client", None)
    with _serving(json_api(functools.partial(verda_api.answer, account))) as url:
        key = {"client_id": "id", "client_secret": account.api_key, "base_url": f"{url}/v1"}
        write_key(home, ".verda/config.json", json.dumps(key))
        yield account


@contextlib.contextmanager
def runpod(home, monkeypatch):
    """Yields a fake RunPod account, at which RunPod's client is pointed."""
    account = runpod_api.RunPod("runpod", _boot)
    sdk.load()
    write_key(home, ".runpod/config.toml", f'[default]\napi_key = "{account.api_key}"\n')
    monkeypatch.setattr("runpod.api_key", account.api_key)  # RunPod's client reads the file only when it is imported.
    with _serving(account.respond) as url:
        monkeypatch.setenv("RUNPOD_API_BASE_URL", url)
        yield account


def provision(provider, region, node, cluster=CLUSTER, **settings):
    """Asks SkyPilot's provisioning layer for one machine, as its server does."""
    layer = sdk.load().provision
    config = layer.common.ProvisionConfig(settings, {}, {}, node, 1, {}, False, None)
    return layer.run_instances(provider, region, NAME, cluster, config=config)


def on_machine(home, cluster=CLUSTER, **settings):
    """Writes the file from which a watchdog learns its machine's name."""
    write_key(home, ".sky/sky_ray.yml", json.dumps({"cluster_name": cluster, "provider": settings}))
