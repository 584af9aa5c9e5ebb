"""Tests each storage service's way of narrowing a key, and what happens where there is none."""

import base64
import hashlib
import json
import os
import re
import shlex

import jwt
import pytest

from orchestrator.credentials import minting, supervisor_keys, worker_keys
from orchestrator.credentials.dedicated_key import dedicated_key_error
from orchestrator.credentials.scope import Grant
from orchestrator.credentials.worker_keys import WorkerKeys
from orchestrator.messages.errors import OrchError
from orchestrator.storage import temporary_keys
from orchestrator.storage.access import key_env
from orchestrator.storage.base import Missing, StoreDenied, StoreUnavailable
from orchestrator.storage.open import open_store
from orchestrator.storage.probe import probe
from orchestrator.storage.s3 import S3Store
from tests import s3
from tests.cloud.servers import serve_http
from tests.credentials.key_rights import ATTEMPT, as_worker, on_machine, rights, stored_run
from tests.storage.proxy import Reply, proxied, refusal

SCOPE = [Grant("b/runs/_data/aa/"), Grant("b/runs/mine/", write=True), Grant("b/runs/_summaries/mine.json")]


def is_sts(request):
    return b"Action=AssumeRole" in request.body


@pytest.mark.parametrize(
    "reply", [refusal(400, "InvalidRequest"), refusal(501, "NotImplemented"), Reply(200, {"content-length": 2}, b"ok")]
)
def test_least_privilege_where_nothing_narrows_only_a_dedicated_key_is_sent(s3_url, monkeypatch, reply):
    with proxied(monkeypatch) as proxy:
        proxy.fail(100, lambda _: reply, is_sts)
        spec = stored_run(open_store(s3_url), "mine")
        for ask in (worker_keys.describe_key, lambda *run: WorkerKeys(*run, ATTEMPT).env(), supervisor_keys.for_store):
            with pytest.raises(OrchError, match=r"(?s)does not leave this computer.*mc admin user add.*export ORCH_"):
                ask(open_store(s3_url), spec)

        s3.use_dedicated_key(monkeypatch)
        assert "dedicated key for the bucket, which opens" in worker_keys.describe_key(open_store(s3_url), spec)
        env = WorkerKeys(open_store(s3_url), spec, ATTEMPT).env()
        assert env["ORCH_STORE_SECRET_ACCESS_KEY"] == os.environ["ORCH_STORE_SECRET_ACCESS_KEY"]


@pytest.mark.slow
def test_least_privilege_a_server_that_ignores_a_keys_policy_counts_as_not_narrowing(tmp_path, monkeypatch):
    with s3.serving("moto", tmp_path) as server:
        store = open_store(s3.new_store(server, monkeypatch))
        with pytest.raises(OrchError, match="does not hold a minted key to its policy"):
            worker_keys.describe_key(store, stored_run(store, "mine"))


def test_least_privilege_an_outage_is_no_reason_to_send_the_wider_key(minio_url, monkeypatch):
    s3.use_dedicated_key(monkeypatch)
    with proxied(monkeypatch) as proxy:
        store = open_store(minio_url, 0)
        keys = WorkerKeys(store, stored_run(store, "mine"), ATTEMPT)
        proxy.fail(1, lambda _: refusal(503, "ServiceUnavailable"), is_sts)
        with pytest.raises(StoreUnavailable):
            keys.env()
        assert temporary_keys.KEYS_VARIABLE in keys.env()


def test_least_privilege_a_false_denial_is_no_reason_to_send_the_wider_key(minio_url, monkeypatch):
    s3.use_dedicated_key(monkeypatch)
    with proxied(monkeypatch) as proxy:
        store = open_store(minio_url, 0)
        keys = WorkerKeys(store, stored_run(store, "mine"), ATTEMPT)
        denied = proxy.fail(1, lambda _: refusal(403, "AccessDenied"), lambda request: "/inside/" in request.path)
        assert temporary_keys.KEYS_VARIABLE in keys.env()
        assert [request.method for request in denied] == ["PUT"]


def test_a_403_for_a_missing_object_is_told_from_a_denial(minio_url, monkeypatch):
    """S3 answers 403 for a missing object if the key may list only a part of the bucket."""
    with proxied(monkeypatch) as proxy:
        store = open_store(minio_url)
        with as_worker(store, stored_run(store, "mine")):
            proxy.fail(1, lambda _: refusal(403, "AccessDenied"), lambda request: request.method == "GET")
            with pytest.raises(Missing):
                open_store(minio_url).get("mine/cancel.json")
            proxy.fail(1, lambda _: refusal(403, "AccessDenied"), lambda request: request.method == "GET")
            assert open_store(minio_url).get("mine/run.json")
            with pytest.raises(StoreDenied):
                open_store(minio_url).get("other/cancel.json")


@pytest.fixture
def bucket_at(monkeypatch):
    """Returns a function that opens a bucket at an endpoint. The bucket's client is only built, and sends nothing."""

    def open_at(endpoint):
        monkeypatch.setenv("ORCH_STORE_ENDPOINT", endpoint)
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "parent")
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "p" * 64)
        monkeypatch.setattr(S3Store, "now", lambda _: 1000.0)
        return open_store("s3://b/runs", 0)

    return open_at


def test_least_privilege_r2_gets_one_signed_token_to_write_and_one_to_read(bucket_at):
    keys = minting.mint(bucket_at("https://acct.r2.cloudflarestorage.com"), SCOPE, 30 * 86400)
    claims = []
    for key in keys.keys:
        signed = base64.b64decode(key.token).removeprefix(b"jwt/")
        assert (key.access_key, key.secret_key) == ("parent", hashlib.sha256(signed).hexdigest())
        checks = {"audience": "acct.r2.cloudflarestorage.com", "issuer": "parent", "subject": "acct"}
        claims.append(jwt.decode(signed, "p" * 64, ["HS256"], options={"verify_exp": False}, **checks))
    assert [(claim["bucket"], claim["scope"], claim["paths"], claim["exp"]) for claim in claims] == [
        ("b", "object-read-write", {"prefixPaths": ["runs/mine/"], "objectPaths": []}, 1000 + 7 * 86400),
        (
            "b",
            "object-read-only",
            {"prefixPaths": ["runs/_data/aa/"], "objectPaths": ["runs/_summaries/mine.json"]},
            keys.expires_at,
        ),
    ]
    assert [keys.keys.index(keys.for_path(f"b/runs/{key}")) for key in ("mine/x", "_data/aa/x")] == [0, 1]


def test_least_privilege_b2_gets_a_key_for_each_prefix_if_the_parent_may_make_keys(bucket_at, monkeypatch):
    key_requests, capabilities = [], ["writeKeys"]

    def respond(request):
        call, body = request.path.removeprefix("/b2api/v4/"), json.loads(request.body)
        key_requests.extend([body] if call == "b2_create_key" else [])
        api = {"storageApi": {"apiUrl": minting.B2_API, "allowed": {"capabilities": capabilities}}}
        replies = {
            "b2_authorize_account": {"accountId": "a", "authorizationToken": "t", "apiInfo": api},
            "b2_list_buckets": {"buckets": [{"bucketName": "b", "bucketId": "id-of-b"}]},
            "b2_create_key": {"applicationKeyId": f"id-{len(key_requests)}", "applicationKey": "secret"},
        }
        return 200, {}, json.dumps(replies[call]).encode()

    with serve_http(0, respond, address="127.0.0.1") as server:
        monkeypatch.setattr(minting, "B2_API", f"http://127.0.0.1:{server.server_address[1]}")
        bucket = bucket_at("s3.us-west-004.backblazeb2.com")
        keys = minting.mint(bucket, SCOPE, 7200)
        capabilities.clear()
        with pytest.raises(OrchError, match="b2 key create --bucket b "):
            worker_keys.fallback_key(bucket)
        server.shutdown()
    assert [
        (key_request["namePrefix"], "writeFiles" in key_request["capabilities"]) for key_request in key_requests
    ] == [
        ("runs/mine/", True),
        ("runs/_data/aa/", False),
        ("runs/_summaries/mine.json", False),
    ]
    assert {(*key_request["bucketIds"], key_request["validDurationInSeconds"]) for key_request in key_requests} == {
        ("id-of-b", 7200)
    }
    assert keys.for_path("b/runs/_data/aa/shard").access_key == "id-2"


def test_least_privilege_gcs_is_refused_with_the_commands_that_make_a_key(bucket_at):
    with pytest.raises(OrchError, match=r"(?s)HMAC keys cannot be narrowed.*gs://b .*gcloud storage hmac create"):
        worker_keys.fallback_key(bucket_at("https://storage.googleapis.com"))


def test_the_policy_in_the_error_message_is_enough_for_a_whole_store_at_minio(minio_url):
    store = open_store(minio_url)
    policy = shlex.split(re.search(r"echo (.*) >", str(dedicated_key_error(store, "")))[1])[0]
    sts = minting.account_of(store).client("sts")
    credentials = sts.assume_role(RoleArn="arn:aws:iam:::role/any", RoleSessionName="any", Policy=policy)["Credentials"]
    with on_machine(
        key_env(
            temporary_keys.Key(credentials["AccessKeyId"], credentials["SecretAccessKey"], credentials["SessionToken"])
        )
    ):
        assert probe(open_store(minio_url)) == []
        assert rights(f"{minio_url}-other", "run/run.json") == ""  # It has no right in another store.
