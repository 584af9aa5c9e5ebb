"""Provides buckets with versioning, and keys with few rights, on the test S3 servers."""

import json
import uuid

import boto3

from orchestrator.storage.open import open_store


def versioned_store(status="Enabled", **options):
    """Returns a store in a new bucket of the server that the environment names."""
    store = open_store(f"s3://versioned-{uuid.uuid4().hex}/runs")
    store.client.create_bucket(Bucket=store.bucket, **options)
    set_versioning(store, status)
    return store


def set_versioning(store, status):
    store.client.put_bucket_versioning(Bucket=store.bucket, VersioningConfiguration={"Status": status})


def version_keys(store):
    """Returns the key of every version and delete marker, as the server lists them."""
    pages = store.client.get_paginator("list_object_versions").paginate(Bucket=store.bucket)
    items = [item for page in pages for item in (*page.get("Versions", []), *page.get("DeleteMarkers", []))]
    return sorted(item["Key"].removeprefix(store.prefix) for item in items)


def key_with(*statements):
    """Returns the variables of a key that MinIO holds to a policy."""
    policy = json.dumps({"Version": "2012-10-17", "Statement": statements})
    store = open_store("s3://orch")
    credentials = store.credentials()
    session = boto3.Session(credentials.access_key, credentials.secret_key, region_name="us-east-1")
    sts = session.client("sts", endpoint_url=store.client.meta.endpoint_url)
    key = sts.assume_role(RoleArn="arn:minio:iam:::role/test", RoleSessionName="test", Policy=policy)["Credentials"]
    return {
        "ORCH_STORE_ACCESS_KEY_ID": key["AccessKeyId"],
        "ORCH_STORE_SECRET_ACCESS_KEY": key["SecretAccessKey"],
        "ORCH_STORE_SESSION_TOKEN": key["SessionToken"],
    }


def key_without(*actions):
    """Returns the variables of a key that may do everything except `actions`."""
    everywhere = {"Resource": ["arn:aws:s3:::*"]}
    return key_with(
        {"Effect": "Allow", "Action": ["s3:*"], **everywhere}, {"Effect": "Deny", "Action": actions, **everywhere}
    )


def set_env(env, monkeypatch):
    for name, value in env.items():
        monkeypatch.setenv(name, value)
