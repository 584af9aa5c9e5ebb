"""Tests which of the user's Hugging Face and W&B tokens a machine gets."""

import base64
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from orchestrator.messages.errors import InputError
from orchestrator.providers.local import extra_env
from orchestrator.providers.secrets import worker_env
from orchestrator.recipe.schema import Recipe
from orchestrator.runs.records.spec import RunSpec
from tests.data import fake_hub
from tests.support import orch

PRIVATE = "https://wandb.corp.example:8443"


def sent(**settings):
    """Returns the variables that a worker is sent for a recipe with these settings."""
    return worker_env(RunSpec(recipe=Recipe(name="job", **settings), created_at=0, orch_version="0"))


@pytest.mark.parametrize(("access", "is_sent"), [({}, False), ({"token": "hf_mine"}, True), ({"private": True}, True)])
def test_least_privilege_the_hub_token_goes_only_with_a_gated_or_private_model(tmp_path, monkeypatch, access, is_sent):
    with fake_hub.serving(monkeypatch, tmp_path) as hub:
        monkeypatch.setenv("HF_TOKEN", "hf_mine")
        hub.push("owner/model", {"README.md": "", "config.json": "{}"}, **access)
        token = {"HF_TOKEN": "hf_mine", "HF_ENDPOINT": os.environ["HF_ENDPOINT"]}
        for hub.status in (None, 503):  # During an outage, the hub's last answer is used.
            assert sent(model="owner/model") == (token if is_sent else {})
            assert sent(model=str(tmp_path), distill={"teacher": "owner/model"}) == (token if is_sent else {})
        assert sent(model="owner/model", secrets=["HF_TOKEN"]) == token


@pytest.fixture
def home(tmp_path, monkeypatch):
    """Returns a home folder in which `wandb login` was run for the public service, and then for a private server."""
    from wandb.sdk.lib.settings_file import SettingsFiles
    from wandb.sdk.lib.wbauth import write_netrc_auth

    monkeypatch.setattr(os, "environ", {"HOME": str(tmp_path)})
    monkeypatch.chdir(tmp_path)
    write_netrc_auth(host="https://api.wandb.ai", api_key="public-key")
    write_netrc_auth(host=PRIVATE, api_key="private-key")
    files = SettingsFiles(
        global_settings=tmp_path / ".config/wandb/settings", local_settings=tmp_path / "wandb/settings"
    )
    files.set("base_url", PRIVATE, globally=True)
    files.set("entity", "team")
    files.save()
    return tmp_path


def test_least_privilege_a_wandb_login_travels_with_its_server_and_settings(home):
    os.environ["WANDB_PROJECT"] = "ours"
    login = {"WANDB_API_KEY": "private-key", "WANDB_BASE_URL": PRIVATE, "WANDB_ENTITY": "team", "WANDB_PROJECT": "ours"}
    assert sent(trackers=["wandb"]) == sent(command="true", secrets=["WANDB_API_KEY"]) == login
    assert sent(command="true") == {}
    os.environ["WANDB_MODE"] = "offline"
    assert sent(trackers=["wandb"]).keys() == login.keys() ^ {"WANDB_API_KEY", "WANDB_MODE"}


def test_least_privilege_a_wandb_key_goes_to_no_other_server(home):
    os.environ["WANDB_API_KEY"] = "local-" + "a81f" * 10
    assert sent(trackers=["wandb"])["WANDB_BASE_URL"] == PRIVATE
    assert sent(trackers=["wandb"], env={"WANDB_BASE_URL": "https://api.wandb.ai"})["WANDB_API_KEY"] == "public-key"
    elsewhere = Recipe(name="job", trackers=["wandb"], env={"WANDB_BASE_URL": "https://wandb.other.example"})
    assert (os.environ | extra_env(elsewhere))["WANDB_API_KEY"] == ""
    (home / ".config/wandb/settings").unlink()
    with pytest.raises(InputError, match="export WANDB_BASE_URL"):
        sent(trackers=["wandb"])

    del os.environ["WANDB_API_KEY"]
    (home / ".netrc").write_text("default login me password of-another-service\n")
    assert "WANDB_API_KEY" not in sent(trackers=["wandb"])


@pytest.mark.slow
def test_least_privilege_wandb_itself_takes_the_key_to_the_projects_server(tmp_path, monkeypatch):
    """The server refuses every key, which ends the tracker at once."""
    keys, key = set(), "local-" + "a81f" * 10

    class Server(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            keys.add(self.headers["Authorization"])
            self.send_error(401)

    monkeypatch.delenv("WANDB_MODE")
    with ThreadingHTTPServer(("127.0.0.1", 0), Server) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        (tmp_path / "work/wandb").mkdir(parents=True)
        (tmp_path / "work/wandb/settings").write_text(f"[default]\nbase_url = http://127.0.0.1:{server.server_port}\n")
        (tmp_path / "netrc").write_text(f"machine 127.0.0.1:{server.server_port} login user password {key}\n")
        (tmp_path / "work/job.yaml").write_text("command: 'true'\ntrackers: [wandb]\n")
        env = {"HOME": str(tmp_path), "NETRC": str(tmp_path / "netrc")}
        orch("launch", tmp_path / "work/job.yaml", "--provider", "local", "--store", tmp_path / "store", env=env)
        server.shutdown()
    assert keys == {"Basic " + base64.b64encode(f"api:{key}".encode()).decode()}
