"""Finds out where a store is, and which environment variables another machine needs in order to reach it."""

from contextlib import suppress
from typing import TYPE_CHECKING

from orchestrator.storage.base import Store, StoreDenied
from orchestrator.storage.site import StoreSite, store_setting
from orchestrator.storage.temporary_keys import Key

if TYPE_CHECKING:
    from orchestrator.storage.s3 import S3Store

_KEY_VARIABLES = ("ORCH_STORE_ACCESS_KEY_ID", "ORCH_STORE_SECRET_ACCESS_KEY", "ORCH_STORE_SESSION_TOKEN")


def locate_store(store: Store) -> StoreSite:
    """Returns the store's service, region and endpoint.

    At AWS this makes one request for the bucket's region. The region is None if that request gets no answer.
    """
    bucket = as_bucket(store)
    if bucket is None:
        return StoreSite("folder")
    kind, meta = bucket.service, bucket.client.meta
    region = meta.region_name if kind == "b2" else _region_on_aws(bucket) if kind == "s3" else None
    return StoreSite(kind, region, meta.endpoint_url)


def address_env(bucket: "S3Store") -> dict[str, str]:
    """Returns the variables with which `open_store` finds this bucket on another machine. None of them is secret."""
    site = locate_store(bucket)
    env = {"ORCH_STORE_REGION": site.region or bucket.client.meta.region_name}
    return env if site.kind == "s3" or not site.endpoint else env | {"ORCH_STORE_ENDPOINT": site.endpoint}


def key_env(key: Key) -> dict[str, str]:
    """Returns the variables with which `open_store` uses this key on another machine."""
    values = key.access_key, key.secret_key, key.token
    return {name: value for name, value in zip(_KEY_VARIABLES, values, strict=True) if value}


def current_key(bucket: "S3Store") -> Key:
    """Returns the key with which this computer opens the bucket at present."""
    if (credentials := bucket.credentials()) is None:
        raise StoreDenied(f"No credentials for {bucket.url}. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.")
    frozen = bucket.call("", credentials.get_frozen_credentials)
    return Key(frozen.access_key or "", frozen.secret_key or "", frozen.token)


def as_bucket(store: Store) -> "S3Store | None":
    """Returns the store as an S3Store, or None if it is another kind of store."""
    if not store.url.startswith("s3://"):
        return None
    from orchestrator.storage.s3 import S3Store  # boto3 is slow to import.

    return store if isinstance(store, S3Store) else None


def _region_on_aws(bucket: "S3Store") -> str | None:
    from botocore.exceptions import BotoCoreError, ClientError

    if region := store_setting("REGION"):
        return region
    headers: dict[str, str] = {}
    with suppress(BotoCoreError):
        try:
            reply = bucket.with_retry_timeout(0).client.head_bucket(Bucket=bucket.bucket)
            headers = reply["ResponseMetadata"]["HTTPHeaders"]
        except ClientError as error:  # An error response names the region too.
            headers = error.response.get("ResponseMetadata", {}).get("HTTPHeaders", {})
    return headers.get("x-amz-bucket-region")
