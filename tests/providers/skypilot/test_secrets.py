from datetime import UTC, datetime, timedelta

import pytest

from orchestrator.errors import InputError
from orchestrator.providers.skypilot.secrets import machine_env, what_is_sent
from orchestrator.runs.store import open_store

BUCKET = {"ORCH_STORE_ACCESS_KEY_ID", "ORCH_STORE_SECRET_ACCESS_KEY", "ORCH_STORE_REGION", "ORCH_STORE_ENDPOINT"}


@pytest.fixture
def bucket(monkeypatch):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "HF_TOKEN", "WANDB_API_KEY", "MINE", "HOOK"):
        monkeypatch.setenv(name, f"value-of-{name}")
    return lambda: open_store("s3://bucket/runs")


@pytest.mark.parametrize(
    ("recipe", "supervisor", "beyond_the_bucket"),
    [
        ({"command": "true"}, False, set()),
        ({"model": "org/model", "method": "lora"}, False, {"HF_TOKEN"}),
        ({"model": "org/model", "method": "pretrain"}, False, {"HF_TOKEN"}),
        ({"secrets": ["MINE"], "trackers": ["wandb"], "notify": {"webhook": "HOOK"}}, False, {"MINE", "WANDB_API_KEY"}),
        ({"secrets": ["MINE"], "notify": {"webhook": "HOOK"}}, True, {"MINE", "HOOK"}),
    ],
)
def test_a_machine_gets_what_it_needs_and_the_plan_names_it(bucket, make_job, recipe, supervisor, beyond_the_bucket):
    spec = make_job(**recipe).spec
    assert set(machine_env(spec, bucket(), "runpod", supervisor=supervisor)) == BUCKET | beyond_the_bucket
    plan = " ".join(what_is_sent(spec, bucket(), supervisor))
    assert all(name in plan for name in beyond_the_bucket)
    assert "value-of" not in plan


def test_a_named_secret_that_is_not_set_is_refused(bucket, make_job):
    with pytest.raises(InputError, match="export ABSENT="):
        what_is_sent(make_job(secrets=["ABSENT"]).spec, bucket())


def test_credentials_must_outlast_the_run(bucket, make_job, monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "temporary")
    assert "do not say when they expire" in what_is_sent(make_job().spec, bucket())[-1]
    monkeypatch.setenv("AWS_CREDENTIAL_EXPIRATION", (datetime.now(UTC) + timedelta(hours=12)).isoformat())
    assert len(what_is_sent(make_job().spec, bucket())) == 1
    monkeypatch.setenv("AWS_CREDENTIAL_EXPIRATION", (datetime.now(UTC) + timedelta(hours=4)).isoformat())
    with pytest.raises(InputError, match=r"expire in 4\.0 h"):
        what_is_sent(make_job().spec, bucket())
