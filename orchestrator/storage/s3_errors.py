"""Turns what boto3 raises into the store's errors, which decide whether to retry and what to tell the user."""

from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPException

from botocore import exceptions as boto
from botocore.parsers import ResponseParserError
from urllib3.exceptions import HTTPError

from orchestrator.storage.base import Missing, StoreDenied, StoreError, StoreFull, StoreUnavailable

_MISSING = {"NoSuchKey", "NoSuchUpload", "NoSuchVersion"}
_FULL = {"QuotaExceeded", "XMinioStorageFull", "XMinioAdminBucketQuotaExceeded", "InsufficientStorage"}
_TRANSIENT = {"RequestTimeout", "IncompleteBody", "SlowDown", "OperationAborted", "InternalError"}
_EXPIRED = "The credentials have expired. Renew them."
_REGION = "The bucket is in another region. Set ORCH_STORE_REGION."
_ADVICE = {
    "NoSuchBucket": "There is no such bucket. Create it, or check its name and ORCH_STORE_ENDPOINT.",
    "InvalidBucketName": "That cannot be a bucket's name.",
    "InvalidAccessKeyId": "The access key is unknown there. For R2, GCS, B2 or MinIO, set ORCH_STORE_ENDPOINT.",
    "SignatureDoesNotMatch": "The secret key is wrong.",
    "ExpiredToken": _EXPIRED,
    "TokenRefreshRequired": _EXPIRED,
    "InvalidToken": "The session token is wrong.",
    "RequestTimeTooSkewed": "This computer's clock is wrong. Set it.",
    "AuthorizationHeaderMalformed": _REGION,
    "PermanentRedirect": _REGION,
}
_PERMISSIONS = "The credentials must be allowed to list the bucket, and to read, write and delete its objects."
_CONNECTION_ERRORS = (boto.ConnectionError, boto.HTTPClientError, boto.IncompleteReadError, ResponseParserError)


class RangePastEnd(StoreError):
    """The requested range starts at or after the end of the object."""


def _error_from_reply(where: str, status: int, code: str, message: str) -> StoreError:
    detail = f"{code or status}: {message:.200}" if message else code or str(status)
    if code in _MISSING:
        return Missing(f"{where} does not exist.")
    if status == 416:
        return RangePastEnd(f"{where} is shorter than expected.")
    if code in _FULL or status == 507 or "cap exceeded" in message.lower():  # B2 answers 403 at a spending cap.
        return StoreFull(f"The store is full: cannot use {where} ({detail}). Free some space or raise its quota.")
    if code in _ADVICE or status in (401, 403, 404):
        return StoreDenied(f"Access denied to {where} ({code or status}). {_ADVICE.get(code, _PERMISSIONS)}")
    if code in _TRANSIENT or status in (408, 409, 429) or (status >= 500 and status != 501):
        return StoreUnavailable(f"The store is unavailable: it answered {status} for {where} ({detail}).")
    return StoreError(f"The store refused the request for {where} ({detail}).")


def is_unexplained_denial(error: BaseException) -> bool:
    """Returns whether the server answered a plain AccessDenied. A wrong or expired key gets a code of its own."""
    cause = error.__cause__
    details = cause.response.get("Error", {}) if isinstance(cause, boto.ClientError) else {}
    return isinstance(error, StoreDenied) and details.get("Code") == "AccessDenied"


@contextmanager
def as_store_errors(where: str) -> Iterator[None]:
    """Turns the errors of boto3 and of the network into StoreErrors. `where` is the URL that their messages name."""
    try:
        yield
    except boto.ClientError as error:
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        details = error.response.get("Error", {})
        raise _error_from_reply(where, status, details.get("Code") or "", details.get("Message") or "") from error
    except boto.NoCredentialsError as error:
        raise StoreDenied(f"No credentials for {where}. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.") from error
    except (boto.SSOError, boto.TokenRetrievalError) as error:
        raise StoreDenied(f"No credentials for {where}: {error}") from error
    except (*_CONNECTION_ERRORS, boto.CredentialRetrievalError, HTTPError, HTTPException, OSError) as error:
        raise StoreUnavailable(f"Cannot reach the store for {where}: {error}") from error
    except boto.BotoCoreError as error:
        raise StoreError(f"Cannot use {where}: {error}") from error
    except RuntimeError as error:
        if "credentials are still expired" not in str(error):  # botocore has no exception class for this.
            raise
        raise StoreDenied(f"Access denied to {where}. {_EXPIRED}") from error
