"""Tests a store's settings and what a machine is given; clients for real endpoints are built but send nothing."""

from dataclasses import replace

import pytest

from orchestrator.messages.errors import InputError
from orchestrator.storage import s3
from orchestrator.storage.access import address_env, current_key, key_env, locate_store
from orchestrator.storage.base import StoreDenied
from orchestrator.storage.open import open_store
from orchestrator.storage.site import StoreSite, service_at
from tests.storage.proxy import proxied, refusal


@pytest.fixture
def keys(monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "key")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "secret")


@pytest.mark.parametrize(
    ("endpoint", "kind", "signed_for"),
    [
        ("https://abc.r2.cloudflarestorage.com", "r2", "auto"),
        ("https://storage.googleapis.com", "gcs", "auto"),
        ("s3.us-west-004.backblazeb2.com", "b2", "us-west-004"),
        ("http://127.0.0.1:1", "other", "eu-west-1"),
    ],
)
def test_each_service_gets_the_region_that_it_demands(keys, monkeypatch, endpoint, kind, signed_for):
    monkeypatch.setenv("AWS_DEFAULT_REGION", "eu-west-1")
    monkeypatch.setenv("ORCH_STORE_ENDPOINT", endpoint)
    store = open_store("s3://bucket")
    assert (service_at(store.client.meta.endpoint_url), store.client.meta.region_name) == (kind, signed_for)
    assert store.client.meta.endpoint_url.endswith(endpoint)


def test_a_folder_store_is_located_without_any_settings(tmp_path):
    assert locate_store(open_store(str(tmp_path))) == StoreSite("folder")


def test_a_machine_reaches_the_bucket_whatever_its_own_aws_settings(s3_url, monkeypatch):
    open_store(s3_url).put("key", b"1")
    env = address_env(open_store(s3_url)) | key_env(current_key(open_store(s3_url)))
    for name, value in (env | {"AWS_ENDPOINT_URL": "http://127.0.0.1:1", "AWS_ACCESS_KEY_ID": "its own"}).items():
        monkeypatch.setenv(name, value)
    assert open_store(s3_url).get("key") == b"1"
    assert not [name for name in env if name.startswith("AWS_")]


def test_a_bucket_on_aws_is_asked_for_its_region(s3_url, monkeypatch):
    monkeypatch.setattr(s3.S3Store, "service", "s3")
    with proxied(monkeypatch) as proxy:
        proxy.rule = lambda request: replace(refusal(403, ""), body=b"", headers={"x-amz-bucket-region": "eu-north-1"})
        env = address_env(open_store(s3_url))
        assert (env["ORCH_STORE_REGION"], env.get("ORCH_STORE_ENDPOINT")) == ("eu-north-1", None)
        proxy.rule = lambda request: None
        assert locate_store(open_store(s3_url)).region is None


def test_credentials_that_were_missing_at_first_are_looked_for_again(s3_url, monkeypatch):
    open_store(s3_url).put("key", b"1")
    with monkeypatch.context() as without:
        without.delenv("AWS_ACCESS_KEY_ID")
        store = open_store(s3_url)
        with pytest.raises(StoreDenied, match="No credentials"):
            store.get("key")
    assert store.get("key") == b"1"


def test_credentials_past_their_stated_expiry_are_a_denial(keys, monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "token")
    monkeypatch.setenv("AWS_CREDENTIAL_EXPIRATION", "2020-01-01T00:00:00Z")
    with pytest.raises(StoreDenied, match="Renew them"):
        open_store("s3://bucket").get("key")


@pytest.mark.parametrize(
    "setting", ["ORCH_STORE_PROFILE=nobody", "ORCH_STORE_ACCESS_KEY_ID=alone", "ORCH_STORE_ENDPOINT=http://a b"]
)
def test_wrong_settings_are_bad_input(keys, monkeypatch, setting):
    monkeypatch.setenv(*setting.split("="))
    with pytest.raises(InputError, match="settings are wrong"):
        locate_store(open_store("s3://bucket"))
