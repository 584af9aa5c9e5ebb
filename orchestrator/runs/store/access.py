"""Where a store is, and what another machine needs in order to reach it."""

from contextlib import suppress
from typing import TYPE_CHECKING

from orchestrator.runs.store.base import Store, StoreDenied
from orchestrator.runs.store.site import StoreSite, setting

if TYPE_CHECKING:
    from orchestrator.runs.store.s3 import S3Store

SECRET_NAMES = ("ORCH_STORE_ACCESS_KEY_ID", "ORCH_STORE_SECRET_ACCESS_KEY", "ORCH_STORE_SESSION_TOKEN")


def describe(store: Store) -> StoreSite:
    """Asks S3 for the bucket's region, once, and does without it when offline."""
    bucket = _bucket(store)
    if bucket is None:
        return StoreSite("folder")
    kind, meta = bucket.service, bucket.client.meta
    region = meta.region_name if kind == "b2" else _region_on_aws(bucket) if kind == "s3" else None
    return StoreSite(kind, region, meta.endpoint_url)


def worker_env(store: Store) -> dict[str, str]:
    """Variables with which `open_store` reaches this store elsewhere. Those in SECRET_NAMES are secret."""
    bucket = _bucket(store)
    if bucket is None:
        return {}
    credentials = bucket.credentials()
    if credentials is None:
        raise StoreDenied(f"No credentials for {store.url}. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.")
    keys = bucket.call("", credentials.get_frozen_credentials)
    site = describe(store)
    env = dict(zip(SECRET_NAMES, (keys.access_key, keys.secret_key, keys.token), strict=True))
    env["ORCH_STORE_REGION"] = site.region or bucket.client.meta.region_name
    env["ORCH_STORE_ENDPOINT"] = None if site.kind == "s3" else site.endpoint
    return {name: value for name, value in env.items() if value}


def credentials_expire_at(store: Store) -> float | None:
    """None for credentials that last, or that do not say."""
    bucket = _bucket(store)
    credentials = bucket.credentials() if bucket else None
    if bucket is None or credentials is None:
        return None
    bucket.call("", credentials.get_frozen_credentials)  # Roles and SSO fetch theirs on first use.
    expiry = getattr(credentials, "_expiry_time", None)  # botocore has no public way to ask.
    return float(expiry.timestamp()) if expiry else None


def _bucket(store: Store) -> "S3Store | None":
    if not store.url.startswith("s3://"):
        return None
    from orchestrator.runs.store.s3 import S3Store  # boto3 is slow to import.

    return store if isinstance(store, S3Store) else None


def _region_on_aws(bucket: "S3Store") -> str | None:
    from botocore.exceptions import BotoCoreError, ClientError

    if region := setting("REGION"):
        return region
    headers: dict[str, str] = {}
    with suppress(BotoCoreError):
        try:
            reply = bucket.with_patience(0).client.head_bucket(Bucket=bucket.bucket)
            headers = reply["ResponseMetadata"]["HTTPHeaders"]
        except ClientError as error:  # A refusal names the region too.
            headers = error.response.get("ResponseMetadata", {}).get("HTTPHeaders", {})
    return headers.get("x-amz-bucket-region")
