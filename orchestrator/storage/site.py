"""Which service a bucket is at, as far as an endpoint or the user's settings tell. Needs no boto3."""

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
    kind: Service | Literal["folder"] = "folder"
    region: str | None = None  # None where the service has none, or does not say.
    endpoint: str | None = None


def service_at(endpoint: str) -> Service:
    host = urlsplit(endpoint).hostname or ""
    return next((service for domain, service in _DOMAINS.items() if host.endswith(domain)), "other")


def setting(name: str, *fallbacks: str) -> str | None:
    return next(filter(None, (os.environ.get(each, "").strip() for each in (f"ORCH_STORE_{name}", *fallbacks))), None)


def has_keys() -> bool:
    keys = setting("ACCESS_KEY_ID", "AWS_ACCESS_KEY_ID") or setting("PROFILE", "AWS_PROFILE")
    return bool(keys) or (Path.home() / ".aws").exists()


def guess_site() -> StoreSite:
    endpoint = setting("ENDPOINT", "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL")
    kind = service_at(endpoint if "://" in endpoint else f"https://{endpoint}") if endpoint else "s3"
    return StoreSite(kind, setting("REGION", "AWS_REGION", "AWS_DEFAULT_REGION") if kind == "s3" else None)
