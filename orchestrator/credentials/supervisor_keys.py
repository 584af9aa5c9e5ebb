"""Give a detached supervisor credentials that last as long as its run, and that are not the user's own.

At AWS these are sessions of roles that may assume themselves. Each lies in a file that boto3 and the AWS CLI read
through `credential_process`, and the supervisor replaces it well before it expires.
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
from orchestrator.credentials.dedicated_key import needs_one, set_aside_key
from orchestrator.credentials.minting import account_of
from orchestrator.credentials.scope import folder_path, other_buckets, worker_scope
from orchestrator.credentials.worker_keys import bucket_of
from orchestrator.messages.errors import OrchError
from orchestrator.runs.records.spec import RunSpec
from orchestrator.storage.access import address_env, key_env
from orchestrator.storage.base import Store
from orchestrator.system.cache import replacing

_SESSIONS = ".aws/orch-sessions"  # In the machine's home folder.
_SESSION_NAME = "orch-supervisor"
_STORE_PROFILE = "orch-store"
_LOOK_S = 20.0


@dataclass
class SupervisorKeys:
    env: dict[str, str] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)  # By path under the machine's home folder.
    descriptions: list[str] = field(default_factory=list)  # What they open, for the plan.

    def add_session(self, profile: str, account: AwsAccount, role: Role) -> None:
        path = f"{_SESSIONS}/{role.name}.json"
        self.files[path] = _session_file(account.assume(role, _SESSION_NAME), account.region)
        section = "default" if profile == "default" else f"profile {profile}"
        settings = f"[{section}]\nregion = {account.region}\ncredential_process = sh -c 'cat \"$HOME/{path}\"'\n"
        self.files[".aws/config"] = self.files.get(".aws/config", "") + settings


def for_store(store: Store, spec: RunSpec | None) -> SupervisorKeys:
    """A supervisor reads other runs and mints its workers' keys, so it needs the whole store."""
    bucket = bucket_of(store)
    keys = SupervisorKeys(address_env(bucket))
    if key := set_aside_key(bucket):
        keys.env |= key_env(key)
        keys.descriptions.append("the key that you set aside for the bucket")
        return keys
    why = "A detached supervisor needs a key to the store that outlasts this computer."
    if bucket.service != "s3":
        raise needs_one(bucket, why)
    account, others = account_of(bucket), other_buckets(bucket, worker_scope(bucket, spec) if spec else [])
    role = store_role(folder_path(bucket.url), account.partition)
    try:
        bucket.call("", lambda: keys.add_session(_STORE_PROFILE, account, role))
        bucket.call("", lambda: account.let_read(role, others))
    except RoleDenied as error:
        raise needs_one(bucket, f"{why} {error}") from error
    keys.env["ORCH_STORE_PROFILE"] = _STORE_PROFILE
    keys.descriptions.append(f"the IAM role {role.name}, which opens this store and the buckets that its runs read")
    return keys


def keep_sessions_alive(warn: Callable[[str], None]) -> None:
    """Runs for as long as the supervisor does, on its machine."""
    while True:
        for path in (Path.home() / _SESSIONS).glob("*.json"):
            try:
                renew_session(path)
            except (BotoCoreError, ClientError, OrchError, OSError) as error:
                warn(f"The session of {path.stem} was not renewed: {error}")
        time.sleep(_LOOK_S)


def renew_session(path: Path) -> None:
    """Does nothing during the first third of a session's life."""
    held = json.loads(path.read_text())
    if datetime.fromisoformat(held["Expiration"]).timestamp() - time.time() > SESSION_S * 2 / 3:
        return
    session = boto3.Session(held["AccessKeyId"], held["SecretAccessKey"], held["SessionToken"], held["Region"])
    renewed = AwsAccount(session).assume_existing(path.stem, _SESSION_NAME)
    with replacing(path) as partial:
        partial.touch(mode=0o600)
        partial.write_text(_session_file(renewed, held["Region"]))


def _session_file(credentials: dict[str, Any], region: str) -> str:
    keys = {name: credentials[name] for name in ("AccessKeyId", "SecretAccessKey", "SessionToken")}
    return json.dumps({"Version": 1, **keys, "Expiration": credentials["Expiration"].isoformat(), "Region": region})
