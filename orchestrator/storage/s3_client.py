"""Make boto3 clients that S3, R2, GCS, B2 and MinIO all accept, from the user's settings."""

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
from orchestrator.storage.clock_skew import Skew
from orchestrator.storage.site import service_at, setting
from orchestrator.storage.temporary_keys import Keys, held_keys

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client


def region_at(endpoint: str) -> str | None:
    """The region that an endpoint demands in signatures, whatever the user's AWS default is."""
    service = service_at(endpoint)
    if service in ("r2", "gcs"):
        return "auto"
    named = re.fullmatch(r"s3\.([a-z0-9-]+)\.backblazeb2\.com", urlsplit(endpoint).hostname or "")
    return named[1] if named else None


class Clients:
    """One session's clients, by time-out, each made on first use.

    The ORCH_STORE_* variables come before boto3's own settings, so that the bucket can be at one company
    while the AWS_* variables, or a machine's role, rent machines from another. Where `minted` gives keys,
    they sign the requests instead.
    """

    def __init__(self, minted: Callable[[], Keys | None] = held_keys) -> None:
        self._minted = minted
        self._lock = threading.Lock()  # A session is not safe in threads; its clients are.
        self._session: boto3.Session | None = None
        self._clients: dict[float, S3Client] = {}
        self.skew = Skew()

    def get(self, timeout_s: float) -> "S3Client":
        with self._opened() as session:
            if timeout_s not in self._clients:
                client = self._clients[timeout_s] = _client(session, timeout_s)
                client.meta.events.register("before-call.s3", self._asking)
                client.meta.events.register("after-call.s3", self._answered)
                client.meta.events.register("before-parameter-build.s3", self._choose_key)
                client.meta.events.register("after-call.s3.GetObject", partial(_tell_missing_from_denied, client))
            return self._clients[timeout_s]

    def _choose_key(self, params: dict[str, Any], context: dict[str, Any], **_: object) -> None:
        """Runs for each request, so a transfer of any length goes on with renewed keys."""
        if keys := self._minted():
            named = params["Delete"]["Objects"][0] if "Delete" in params else params
            key = keys.for_path(f"{params.get('Bucket')}/{named.get('Key', named.get('Prefix', ''))}")
            signing = context.setdefault("signing", {})
            signing["request_credentials"] = Credentials(key.access_key, key.secret_key, key.token)
            context["minted_for"] = params.get("Bucket"), params.get("Key")

    def _asking(self, context: dict[str, Any], **_: object) -> None:
        context["asked_at"] = time.time()

    def _answered(self, http_response: Any, context: dict[str, Any], **_: object) -> None:
        self.skew.saw_http_date(http_response.headers.get("Date"), context["asked_at"])

    def forget(self) -> None:
        """A client keeps the credentials that it was made with, even if there were none."""
        with self._lock:
            self._clients.clear()

    def credentials(self) -> Credentials | None:
        with self._opened() as session:
            return session.get_credentials()

    @contextmanager
    def _opened(self) -> Iterator[boto3.Session]:
        with self._lock:
            try:
                self._session = self._session or _session()
                yield self._session
            except (ConfigParseError, PartialCredentialsError, ProfileNotFound, ValueError) as error:
                raise InputError(f"The bucket's settings are wrong: {error}") from error


def _tell_missing_from_denied(client: "S3Client", parsed: dict[str, Any], context: dict[str, Any], **_: object) -> None:
    """S3 may answer 403 for a missing object if the key cannot list the whole bucket. A listing settles which it is."""
    if "minted_for" in context and parsed.get("Error", {}).get("Code") == "AccessDenied":
        bucket, key = context["minted_for"]
        with suppress(ClientError):
            listed = client.list_objects_v2(Bucket=bucket, Prefix=key, MaxKeys=1).get("Contents", [])
            if all(each["Key"] != key for each in listed):
                parsed["Error"]["Code"] = "NoSuchKey"
            else:  # It may have been written between the two requests.
                parsed["Error"]["Code"], parsed["ResponseMetadata"]["HTTPStatusCode"] = "OperationAborted", 409


def _session() -> boto3.Session:
    key, secret = setting("ACCESS_KEY_ID"), setting("SECRET_ACCESS_KEY")
    if bool(key) != bool(secret):
        raise ValueError("set both ORCH_STORE_ACCESS_KEY_ID and ORCH_STORE_SECRET_ACCESS_KEY, or neither.")
    return boto3.Session(key, secret, setting("SESSION_TOKEN"), profile_name=setting("PROFILE"))


def _client(session: boto3.Session, timeout_s: float) -> "S3Client":
    config = Config(
        signature_version="s3v4",
        retries={"total_max_attempts": 1},  # The store retries, in one place.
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
    endpoint, region = setting("ENDPOINT"), setting("REGION")
    if endpoint and "://" not in endpoint:  # As the providers' consoles show it.
        endpoint = f"https://{endpoint}"
    client = session.client("s3", region, endpoint_url=endpoint, config=config)
    demanded = region or region_at(client.meta.endpoint_url)
    if demanded in (None, client.meta.region_name):
        return client
    return session.client("s3", demanded, endpoint_url=client.meta.endpoint_url, config=config)
