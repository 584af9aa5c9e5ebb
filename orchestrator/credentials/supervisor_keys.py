"""Gives a detached supervisor credentials that last as long as its run, and that are not the user's own.

At AWS these are sessions of roles that may assume themselves. Each session is kept in a file that boto3 and the AWS CLI
read through `credential_process`, and the supervisor replaces it well before it expires.
"""

import json
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

import boto3
from botocore.exceptions import BotoCoreError, ClientError

from orchestrator.credentials.aws_roles import SESSION_S, AwsAccount, Role, RoleDenied, store_role
from orchestrator.credentials.dedicated_key import dedicated_key_error, find_dedicated_key
from orchestrator.credentials.minting import account_of
from orchestrator.credentials.scope import folder_path, other_buckets, worker_scope
from orchestrator.credentials.worker_keys import bucket_of
from orchestrator.messages.errors import OrchError
from orchestrator.runs.records.spec import RunSpec
from orchestrator.storage.access import address_env, key_env
from orchestrator.storage.base import Store
from orchestrator.system.cache import replacing

_SESSIONS_FOLDER = ".aws/orch-sessions"  # This folder is in the machine's home folder.
_SESSION_NAME = "orch-supervisor"
_STORE_PROFILE = "orch-store"
_CHECK_EVERY_S = 20.0


@dataclass
class SupervisorKeys:
    """The credentials to send to a detached supervisor's machine."""

    env: dict[str, str] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)  # This maps a path under the machine's home folder to its text.
    descriptions: list[str] = field(default_factory=list)  # The plan shows these, to say what the credentials allow.

    def add_session(self, profile: str, account: AwsAccount, role: Role) -> None:
        """Assumes the role, and adds the files that offer its session as this AWS profile."""
        path = f"{_SESSIONS_FOLDER}/{role.name}.json"
        self.files[path] = _session_file(account.assume(role, _SESSION_NAME), account.region)
        section = "default" if profile == "default" else f"profile {profile}"
        settings = f"[{section}]\nregion = {account.region}\ncredential_process = sh -c 'cat \"$HOME/{path}\"'\n"
        self.files[".aws/config"] = self.files.get(".aws/config", "") + settings


def for_store(store: Store, spec: RunSpec | None) -> SupervisorKeys:
    """Returns a supervisor's credentials for the whole store, since it reads other runs and mints its workers' keys."""
    bucket = bucket_of(store)
    keys = SupervisorKeys(address_env(bucket))
    if key := find_dedicated_key(bucket):
        keys.env |= key_env(key)
        keys.descriptions.append("your dedicated key for the bucket")
        return keys
    why = "A detached supervisor needs a key to the store that outlasts this computer."
    if bucket.service != "s3":
        raise dedicated_key_error(bucket, why)
    account, input_buckets = account_of(bucket), other_buckets(bucket, worker_scope(bucket, spec) if spec else [])
    role = store_role(folder_path(bucket.url), account.partition)
    try:
        bucket.call("", lambda: keys.add_session(_STORE_PROFILE, account, role))
        bucket.call("", lambda: account.let_read(role, input_buckets))
    except RoleDenied as error:
        raise dedicated_key_error(bucket, f"{why} {error}") from error
    keys.env["ORCH_STORE_PROFILE"] = _STORE_PROFILE
    keys.descriptions.append(f"the IAM role {role.name}, which opens this store and the buckets that its runs read")
    return keys


def keep_sessions_alive(warn: Callable[[str], None]) -> None:
    """Renews the sessions on a supervisor's machine when they are due. It never returns."""
    while True:
        for path in (Path.home() / _SESSIONS_FOLDER).glob("*.json"):
            try:
                renew_session(path)
            except (BotoCoreError, ClientError, OrchError, OSError) as error:
                warn(f"The session of {path.stem} was not renewed: {error}")
        time.sleep(_CHECK_EVERY_S)


def renew_session(path: Path) -> None:
    """Replaces the session in this file with a new one, once a third of its lifetime has passed."""
    current = json.loads(path.read_text())
    if datetime.fromisoformat(current["Expiration"]).timestamp() - time.time() > SESSION_S * 2 / 3:
        return
    session = boto3.Session(
        current["AccessKeyId"], current["SecretAccessKey"], current["SessionToken"], current["Region"]
    )
    renewed = AwsAccount(session).assume_existing(path.stem, _SESSION_NAME)
    with replacing(path) as partial:
        partial.touch(mode=0o600)
        partial.write_text(_session_file(renewed, current["Region"]))


def _session_file(credentials: dict[str, Any], region: str) -> str:
    keys = {name: credentials[name] for name in ("AccessKeyId", "SecretAccessKey", "SessionToken")}
    return json.dumps({"Version": 1, **keys, "Expiration": credentials["Expiration"].isoformat(), "Region": region})
