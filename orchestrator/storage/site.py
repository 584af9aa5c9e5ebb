"""Tells which service hosts a bucket, from its endpoint or the user's settings. It does not import boto3."""

import os
from pathlib import Path
from typing import Literal, NamedTuple
from urllib.parse import urlsplit

Service = Literal["s3", "r2", "gcs", "b2", "other"]


_DOMAINS: dict[str, Service] = {
    ".amazonaws.com": "s3",
    ".amazonaws.com.cn": "s3",
    ".r2.cloudflarestorage.com": "r2",
    ".googleapis.com": "gcs",
    ".backblazeb2.com": "b2",
}


class StoreSite(NamedTuple):
    """Says where a store is."""

    kind: Service | Literal["folder"] = "folder"
    region: str | None = None  # This is None if the service has no regions, or does not name the bucket's.
    endpoint: str | None = None


def service_at(endpoint: str) -> Service:
    host = urlsplit(endpoint).hostname or ""
    return next((service for domain, service in _DOMAINS.items() if host.endswith(domain)), "other")


def store_setting(name: str, *fallbacks: str) -> str | None:
    """Returns the variable ORCH_STORE_<name>, or else the first of the `fallbacks` variables that is set."""
    return next(
        filter(None, (os.environ.get(variable, "").strip() for variable in (f"ORCH_STORE_{name}", *fallbacks))), None
    )


def has_keys() -> bool:
    """Returns whether this computer seems to have credentials for a bucket. They are not tried."""
    keys = store_setting("ACCESS_KEY_ID", "AWS_ACCESS_KEY_ID") or store_setting("PROFILE", "AWS_PROFILE")
    return bool(keys) or (Path.home() / ".aws").exists()


def guess_site() -> StoreSite:
    """Returns where a bucket probably is, judging only by environment variables."""
    endpoint = store_setting("ENDPOINT", "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL")
    kind = service_at(endpoint if "://" in endpoint else f"https://{endpoint}") if endpoint else "s3"
    return StoreSite(kind, store_setting("REGION", "AWS_REGION", "AWS_DEFAULT_REGION") if kind == "s3" else None)
