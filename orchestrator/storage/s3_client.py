"""Makes boto3 clients that S3, R2, GCS, B2 and MinIO all accept, from the user's settings."""

import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import boto3
from botocore.config import Config
from botocore.credentials import Credentials
from botocore.exceptions import ClientError, ConfigParseError, PartialCredentialsError, ProfileNotFound

from orchestrator.messages.errors import InputError
from orchestrator.storage.clock_skew import ClockSkew
from orchestrator.storage.site import service_at, store_setting
from orchestrator.storage.temporary_keys import Keys, held_keys

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client


def region_at(endpoint: str) -> str | None:
    """Returns the region that an endpoint demands in signatures, or None if the user's AWS default will do."""
    service = service_at(endpoint)
    if service in ("r2", "gcs"):
        return "auto"
    match = re.fullmatch(r"s3\.([a-z0-9-]+)\.backblazeb2\.com", urlsplit(endpoint).hostname or "")
    return match[1] if match else None


class Clients:
    """Holds one boto3 session and a client for each timeout, each made on first use.

    The ORCH_STORE_* variables take precedence over boto3's own settings. The bucket can thus be at one company while
    the AWS_* variables, or a machine's role, rent machines from another. If `minted_keys` returns short-lived keys,
    those sign the requests instead.
    """

    def __init__(self, minted_keys: Callable[[], Keys | None] = held_keys) -> None:
        self._minted_keys = minted_keys
        self._lock = threading.Lock()  # A boto3 session is not thread-safe, though its clients are.
        self._session: boto3.Session | None = None
        self._clients: dict[float, S3Client] = {}
        self.skew = ClockSkew()

    def get(self, timeout_s: float) -> "S3Client":
        with self._locked_session() as session:
            if timeout_s not in self._clients:
                client = self._clients[timeout_s] = _client(session, timeout_s)
                client.meta.events.register("before-call.s3", self._note_request_time)
                client.meta.events.register("after-call.s3", self._update_skew)
                client.meta.events.register("before-parameter-build.s3", self._choose_key)
                client.meta.events.register("after-call.s3.GetObject", partial(_tell_missing_from_denied, client))
            return self._clients[timeout_s]

    def _choose_key(self, params: dict[str, Any], context: dict[str, Any], **_: object) -> None:
        """Picks the minted key that signs a request. It runs for each request, so a long transfer gets renewed keys."""
        if keys := self._minted_keys():
            target = params["Delete"]["Objects"][0] if "Delete" in params else params
            key = keys.for_path(f"{params.get('Bucket')}/{target.get('Key', target.get('Prefix', ''))}")
            signing = context.setdefault("signing", {})
            signing["request_credentials"] = Credentials(key.access_key, key.secret_key, key.token)
            context["minted_for"] = params.get("Bucket"), params.get("Key")

    def _note_request_time(self, context: dict[str, Any], **_: object) -> None:
        context["asked_at"] = time.time()

    def _update_skew(self, http_response: Any, context: dict[str, Any], **_: object) -> None:
        self.skew.observe_http_date(http_response.headers.get("Date"), context["asked_at"])

    def forget(self) -> None:
        """Drops the clients, since each keeps the credentials that it was made with, even if there were none."""
        with self._lock:
            self._clients.clear()

    def credentials(self) -> Credentials | None:
        with self._locked_session() as session:
            return session.get_credentials()

    @contextmanager
    def _locked_session(self) -> Iterator[boto3.Session]:
        with self._lock:
            try:
                self._session = self._session or _session()
                yield self._session
            except (ConfigParseError, PartialCredentialsError, ProfileNotFound, ValueError) as error:
                raise InputError(f"The bucket's settings are wrong: {error}") from error


def _tell_missing_from_denied(client: "S3Client", parsed: dict[str, Any], context: dict[str, Any], **_: object) -> None:
    """Corrects the error of a denied download, by listing the object to see whether it exists.

    S3 may answer 403 for a missing object if the credentials cannot list the whole bucket.
    """
    if "minted_for" in context and parsed.get("Error", {}).get("Code") == "AccessDenied":
        bucket, key = context["minted_for"]
        with suppress(ClientError):
            listed = client.list_objects_v2(Bucket=bucket, Prefix=key, MaxKeys=1).get("Contents", [])
            if all(item["Key"] != key for item in listed):
                parsed["Error"]["Code"] = "NoSuchKey"
            else:  # The object may have been written between the two requests, so this error makes the store retry.
                parsed["Error"]["Code"], parsed["ResponseMetadata"]["HTTPStatusCode"] = "OperationAborted", 409


def _session() -> boto3.Session:
    key, secret = store_setting("ACCESS_KEY_ID"), store_setting("SECRET_ACCESS_KEY")
    if bool(key) != bool(secret):
        raise ValueError("set both ORCH_STORE_ACCESS_KEY_ID and ORCH_STORE_SECRET_ACCESS_KEY, or neither.")
    return boto3.Session(key, secret, store_setting("SESSION_TOKEN"), profile_name=store_setting("PROFILE"))


def _client(session: boto3.Session, timeout_s: float) -> "S3Client":
    config = Config(
        signature_version="s3v4",
        retries={"total_max_attempts": 1},  # `S3Store.call` does all the retrying.
        connect_timeout=timeout_s,
        read_timeout=timeout_s,
        max_pool_connections=32,
        tcp_keepalive=True,
        # boto3's checksum trailers break uploads to R2, GCS and B2, and signing a body costs more CPU than
        # sending it. TLS guards the wire, and checkpoints carry hashes of their own.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
        s3={"payload_signing_enabled": False},
    )
    endpoint, region = store_setting("ENDPOINT"), store_setting("REGION")
    if endpoint and "://" not in endpoint:  # The providers' consoles show an endpoint without its scheme.
        endpoint = f"https://{endpoint}"
    client = session.client("s3", region, endpoint_url=endpoint, config=config)
    required_region = region or region_at(client.meta.endpoint_url)
    if required_region in (None, client.meta.region_name):
        return client
    return session.client("s3", required_region, endpoint_url=client.meta.endpoint_url, config=config)
