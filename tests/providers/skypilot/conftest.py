"""Provides a home folder, a machine and a job to tests that start neither SkyPilot's server nor a real machine."""

import os
import shutil
import sys

import pytest
import uv

from orchestrator.providers.base import MachineJob
from orchestrator.recipe.schema import Recipe
from orchestrator.runs.records.machines import Machine
from orchestrator.runs.records.offers import Candidate, Offer
from orchestrator.runs.records.spec import RunSpec

OFFER = Offer(
    provider="runpod",
    region="NO",
    instance_type="1x_L40S_SECURE",
    gpu="L40S",
    gpu_count=1,
    usd_per_hour=0.91,
)


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Returns an empty home folder, and hides the user's own tokens from the test."""
    (tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("ORCH_OFFLINE", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_TOKEN_PATH", str(tmp_path / "home/hub-token"))
    for name in ("HF_TOKEN", "GOOGLE_APPLICATION_CREDENTIALS", "SKY_RUNTIME_DIR"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path / "home"


@pytest.fixture
def machine():
    return Machine(name="orch-aaaaaa-bbbbbb", offer=OFFER, disk_gb=150, requested_at=0, expires_at=1000.9)


@pytest.fixture
def make_job():
    def make(store_url="s3://bucket/runs", attempt="000001-bbbbbb", **recipe):
        candidates = (Candidate(offer=OFFER, work_hours=5),)
        spec = RunSpec(recipe=Recipe(name="run", **recipe), created_at=0, orch_version="0", candidates=candidates)
        return MachineJob(store_url, spec, attempt)

    return make


@pytest.fixture
def clean_env(home):
    """Returns the variables of a machine that has only Python, uv and this computer's package index."""
    tools = home / ".local/bin"
    tools.mkdir(parents=True)
    shutil.copy(uv.find_uv_bin(), tools)
    inherited = {name: value for name, value in os.environ.items() if name.startswith(("PIP_", "UV_", "SSL_"))}
    if "PIP_FIND_LINKS" in inherited:
        inherited["UV_FIND_LINKS"] = inherited["PIP_FIND_LINKS"]
    return inherited | {"HOME": str(home), "PATH": f"{sys.base_prefix}/bin:/usr/bin:/bin"}
