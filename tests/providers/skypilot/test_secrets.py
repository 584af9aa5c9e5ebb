"""Tests which secrets a rented machine is sent beside its key to the bucket, and what the plan says of them."""

import pytest

from orchestrator.messages.errors import InputError
from orchestrator.providers.skypilot.secrets import describe_secrets, for_supervisor
from orchestrator.storage.open import open_store
from tests import s3

BUCKET_VARIABLES = {
    "ORCH_STORE_ACCESS_KEY_ID",
    "ORCH_STORE_SECRET_ACCESS_KEY",
    "ORCH_STORE_REGION",
    "ORCH_STORE_ENDPOINT",
}


@pytest.fixture
def bucket(s3_url, monkeypatch):
    s3.use_dedicated_key(monkeypatch)
    monkeypatch.setattr("orchestrator.providers.skypilot.identities.configured_identity", lambda provider: None)
    for name in ("HF_TOKEN", "WANDB_API_KEY", "MINE"):
        monkeypatch.setenv(name, f"value-of-{name}")
    monkeypatch.setenv("HOOK", "http://127.0.0.1:1/value-of-HOOK")
    return open_store(s3_url)


def with_providers(spec, *providers):
    """Returns the spec with one candidate at each of `providers`."""
    (candidate,) = spec.candidates
    return spec.replace(
        candidates=tuple(candidate.replace(offer=candidate.offer.replace(provider=name)) for name in providers)
    )


def test_least_privilege_a_supervisor_gets_what_the_run_needs_and_the_plan_names_it(bucket, make_job):
    spec = with_providers(
        make_job(command="true", secrets=["MINE"], notify={"webhook": "HOOK"}).spec, "runpod", "lambda"
    )
    assert set(for_supervisor(spec, bucket).env) == BUCKET_VARIABLES | {"MINE", "HOOK"}
    *to_workers, to_supervisor = describe_secrets(spec, bucket, detach=True)
    assert "MINE" in str(to_workers) and "HOOK" not in str(to_workers)
    assert to_supervisor.endswith("dedicated key for the bucket; your keys for lambda, runpod; MINE, HOOK.")
    assert "value-of" not in str([to_workers, to_supervisor])


@pytest.mark.parametrize(
    ("provider", "expected"),
    [
        ("aws", "none of your keys for that provider. Its IAM role can delete that one machine"),
        ("gcp", "none of your keys for that provider. Its service account can list the project's machines, and delete"),
        ("runpod", "none of your keys for that provider. RunPod gives it a key"),
        ("verda", "gets your key for that provider, in order to delete itself. There is no narrower one"),
    ],
)
def test_least_privilege_the_plan_says_what_each_machine_can_do(bucket, make_job, provider, expected):
    assert expected in describe_secrets(with_providers(make_job(command="true").spec, provider), bucket)[-1]


def test_a_named_secret_that_is_not_set_is_refused(bucket, make_job):
    with pytest.raises(InputError, match="export ABSENT="):
        describe_secrets(make_job(secrets=["ABSENT"]).spec, bucket)
