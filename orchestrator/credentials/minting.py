"""Mints short-lived keys with limited access from this computer's key, in the way that each storage service offers."""

import base64
import hashlib
import json
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlsplit

import boto3
import jwt
from botocore.config import Config
from botocore.exceptions import ClientError
from botocore.parsers import ResponseParserError

from orchestrator.credentials.aws_roles import AwsAccount, RoleDenied, error_code, is_denial, store_role
from orchestrator.credentials.policies import KMS_THROUGH_S3, policy_json, scope_statements
from orchestrator.credentials.scope import Grant, folder_path, other_buckets
from orchestrator.messages.errors import OrchError
from orchestrator.storage.access import current_key
from orchestrator.storage.s3 import S3Store
from orchestrator.storage.temporary_keys import Key, Keys

B2_API = "https://api.backblazeb2.com"
_SESSION_NAME = "orch-worker"
_MAX_POLICY_CHARS = 2048  # STS accepts no longer session policy.
_FEDERATION_S, _WEEK_S = 36 * 3600, 7 * 86400  # A key can last 36 hours at AWS, and a week at the other services.
_TIMEOUT_S = 20
_B2_READ, _B2_WRITE = ["listBuckets", "listFiles", "readFiles"], ["writeFiles", "deleteFiles"]

_MintedKeys = Iterator[tuple[Key, float]]  # A minter yields each key with the time at which it expires.


class CannotNarrow(OrchError):
    """The service, or this computer's key, cannot mint keys with less access. An outage raises a StoreError instead."""


def mint(bucket: S3Store, scope: Sequence[Grant], wanted_s: float) -> Keys:
    """Returns keys that give access to `scope` for `wanted_s`, or for as long as the service allows.

    Raises CannotNarrow or a StoreError.
    """
    if bucket.service not in _MINTERS:
        raise CannotNarrow("Google's HMAC keys cannot be narrowed.")
    minted_at, lifetime_s = bucket.now(), int(min(wanted_s, _WEEK_S))
    writable_first = sorted(scope, key=lambda grant: not grant.write)
    minted = bucket.call("", lambda: list(_MINTERS[bucket.service](bucket, writable_first, lifetime_s)))
    return Keys([key for key, _ in minted], minted_at, min(expires_at for _, expires_at in minted))


def account_of(bucket: S3Store) -> AwsAccount:
    """Returns the AWS account of the key with which this computer opens the bucket."""
    key = current_key(bucket)
    return AwsAccount(boto3.Session(key.access_key, key.secret_key, key.token, bucket.client.meta.region_name))


def _mint_at_aws(bucket: S3Store, scope: Sequence[Grant], lifetime_s: int) -> _MintedKeys:
    """Mints federation tokens with an IAM user's key. A temporary key cannot do so, and assumes the store's role."""
    account = account_of(bucket)
    role = store_role(folder_path(bucket.url), account.partition)

    def federate(policy: str) -> Any:
        request = {"Name": _SESSION_NAME, "Policy": policy, "DurationSeconds": min(lifetime_s, _FEDERATION_S)}
        return account.client("sts").get_federation_token(**request)["Credentials"]

    def policy_for(grants: Sequence[Grant]) -> str:
        return policy_json([*scope_statements(grants, account.partition), KMS_THROUGH_S3])

    try:
        if current_key(bucket).token:
            yield from _mint_with_policy(scope, policy_for, lambda policy: account.assume(role, _SESSION_NAME, policy))
            account.let_read(role, other_buckets(bucket, scope))
        else:
            yield from _mint_with_policy(scope, policy_for, federate)
    except RoleDenied as error:
        raise CannotNarrow(str(error)) from error
    except ClientError as error:
        if not is_denial(error):
            raise
        raise CannotNarrow("Your key may not call sts:GetFederationToken.") from error


def _mint_at_s3_endpoint(bucket: S3Store, scope: Sequence[Grant], lifetime_s: int) -> _MintedKeys:
    """Mints keys at a server such as MinIO, which answers STS's AssumeRole at its S3 endpoint and ignores the role."""
    key, meta = current_key(bucket), bucket.client.meta
    limits = Config(connect_timeout=_TIMEOUT_S, read_timeout=_TIMEOUT_S, retries={"total_max_attempts": 1})
    session = boto3.Session(key.access_key, key.secret_key, key.token, meta.region_name)
    sts = session.client("sts", endpoint_url=meta.endpoint_url, config=limits)

    def assume(policy: str) -> Any:
        names = {"RoleArn": "arn:aws:iam:::role/orch", "RoleSessionName": _SESSION_NAME}
        return sts.assume_role(**names, Policy=policy, DurationSeconds=lifetime_s)["Credentials"]

    try:
        yield from _mint_with_policy(scope, lambda grants: policy_json(scope_statements(grants)), assume)
    except (ResponseParserError, KeyError) as error:
        raise CannotNarrow("The service does not answer STS's AssumeRole.") from error
    except ClientError as error:
        if _is_outage(error.response["ResponseMetadata"]["HTTPStatusCode"]):
            raise
        raise CannotNarrow(f"The service refuses STS's AssumeRole to this key ({error_code(error)}).") from error


def _mint_with_policy(
    scope: Sequence[Grant], policy_for: Callable[[Sequence[Grant]], str], ask_sts: Callable[[str], Any]
) -> _MintedKeys:
    """Mints an STS session whose policy covers the scope. A scope too long for one policy is split among several."""
    if len(policy := policy_for(scope)) <= _MAX_POLICY_CHARS:
        credentials = ask_sts(policy)
        key = Key(
            credentials["AccessKeyId"],
            credentials["SecretAccessKey"],
            credentials["SessionToken"],
            [grant.path for grant in scope],
        )
        yield key, credentials["Expiration"].timestamp()
    elif len(scope) == 1:
        raise OrchError(f"s3://{scope[0].path:.300} is too long to be named in a key's policy. Use a shorter prefix.")
    else:
        yield from _mint_with_policy(scope[: len(scope) // 2], policy_for, ask_sts)
        yield from _mint_with_policy(scope[len(scope) // 2 :], policy_for, ask_sts)


def _mint_at_r2(bucket: S3Store, scope: Sequence[Grant], lifetime_s: int) -> _MintedKeys:
    """Mints R2's temporary keys, which are JWTs signed by the parent key.

    Each has one bucket and one level of access.
    """
    parent, host, now = current_key(bucket), urlsplit(bucket.client.meta.endpoint_url).hostname or "", int(bucket.now())
    if parent.token:
        raise CannotNarrow("A temporary key of R2 cannot sign another.")
    for name, write in dict.fromkeys((grant.bucket, grant.write) for grant in scope):
        grants = [grant for grant in scope if (grant.bucket, grant.write) == (name, write)]
        claims = {
            "bucket": name,
            "scope": "object-read-write" if write else "object-read-only",
            "paths": {
                "prefixPaths": [grant.key for grant in grants if grant.is_folder],
                "objectPaths": [grant.key for grant in grants if not grant.is_folder],
            },
            "sub": host.partition(".")[0],
            "iss": parent.access_key,
            "aud": host,
            "iat": now,
            "exp": now + lifetime_s,
        }
        signed = jwt.encode(claims, parent.secret_key, "HS256").encode()
        secret, token = hashlib.sha256(signed).hexdigest(), base64.b64encode(b"jwt/" + signed).decode()
        yield Key(parent.access_key, secret, token, [grant.path for grant in grants]), now + lifetime_s


def _mint_at_b2(bucket: S3Store, scope: Sequence[Grant], lifetime_s: int) -> _MintedKeys:
    """Mints a B2 application key for each grant, since such a key has only one prefix. B2 removes expired keys."""
    parent, expires_at = current_key(bucket), bucket.now() + lifetime_s
    login = "Basic " + base64.b64encode(f"{parent.access_key}:{parent.secret_key}".encode()).decode()
    account = _call_b2(B2_API, "b2_authorize_account", login)
    api = account["apiInfo"]["storageApi"]
    if "writeKeys" not in api["allowed"]["capabilities"]:
        raise CannotNarrow("This B2 key lacks the capability writeKeys.")

    def ask(call: str, **request: object) -> Any:
        return _call_b2(api["apiUrl"], call, account["authorizationToken"], accountId=account["accountId"], **request)

    bucket_ids = {
        listed_bucket["bucketName"]: listed_bucket["bucketId"] for listed_bucket in ask("b2_list_buckets")["buckets"]
    }
    for grant in scope:
        if grant.bucket not in bucket_ids:
            raise CannotNarrow(f"The bucket {grant.bucket} belongs to another B2 account.")
        new_key = ask(
            "b2_create_key",
            keyName=_SESSION_NAME,
            capabilities=_B2_READ + _B2_WRITE * grant.write,
            bucketIds=[bucket_ids[grant.bucket]],
            namePrefix=grant.key or None,
            validDurationInSeconds=lifetime_s,
        )
        yield Key(new_key["applicationKeyId"], new_key["applicationKey"], None, [grant.path]), expires_at


def _call_b2(api: str, call: str, authorization: str, **request: object) -> Any:
    http_request = urllib.request.Request(
        f"{api}/b2api/v4/{call}", json.dumps(request).encode(), {"Authorization": authorization}
    )
    try:
        with urllib.request.urlopen(http_request, timeout=_TIMEOUT_S) as reply:
            return json.load(reply)
    except HTTPError as error:
        if _is_outage(error.code):
            raise
        raise CannotNarrow(f"B2 answered {error.code} to {call}.") from error


def _is_outage(status: int) -> bool:
    return status in (408, 429) or (status >= 500 and status != 501)


_MINTERS = {"s3": _mint_at_aws, "other": _mint_at_s3_endpoint, "r2": _mint_at_r2, "b2": _mint_at_b2}
