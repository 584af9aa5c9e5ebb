"""Finds the dedicated key, which the user has made for the bucket alone.

It is the only key to the bucket that may be sent to another machine as it is.
"""

import shlex
from contextlib import suppress

import boto3
from botocore.exceptions import BotoCoreError, ClientError

from orchestrator.credentials.policies import KMS_THROUGH_S3, allow, policy_json, store_statements
from orchestrator.credentials.scope import folder_path
from orchestrator.messages.errors import OrchError
from orchestrator.storage.access import current_key
from orchestrator.storage.s3 import S3Store
from orchestrator.storage.site import store_setting
from orchestrator.storage.temporary_keys import Key


def find_dedicated_key(bucket: S3Store) -> Key | None:
    """Returns the key from the ORCH_STORE_* variables, unless it is temporary or is also the user's main AWS key."""
    if not (store_setting("ACCESS_KEY_ID") or store_setting("PROFILE")) or (key := current_key(bucket)).token:
        return None
    with suppress(BotoCoreError, ClientError):
        main_credentials = boto3.Session().get_credentials() if bucket.service == "s3" else None
        if main_credentials and main_credentials.access_key == key.access_key:
            return None
    return key


def dedicated_key_error(bucket: S3Store, why: str) -> OrchError:
    """Returns the error that asks for a dedicated key, with the commands that create one at the bucket's service."""
    commands = [*_creation_commands(bucket), "export ORCH_STORE_ACCESS_KEY_ID=... ORCH_STORE_SECRET_ACCESS_KEY=..."]
    return OrchError(
        f"{why}\nYour own key does not leave this computer. Make a lasting one that opens only this bucket:\n"
        + "\n".join(f"  {command}" for command in commands)
    )


def _creation_commands(bucket: S3Store) -> list[str]:
    name, statements = bucket.bucket, store_statements(folder_path(bucket.url))
    match bucket.service:
        case "s3":
            policy = shlex.quote(policy_json([*statements, KMS_THROUGH_S3, allow(["sts:GetFederationToken"])]))
            return [
                "aws iam create-user --user-name orch-store",
                f"aws iam put-user-policy --user-name orch-store --policy-name orch --policy-document {policy}",
                "aws iam create-access-key --user-name orch-store",
            ]
        case "gcs":
            account = "orch-store@$(gcloud config get-value project).iam.gserviceaccount.com"
            return [
                "gcloud iam service-accounts create orch-store",
                f"gcloud storage buckets add-iam-policy-binding gs://{name} --role roles/storage.objectAdmin "
                f'--member "serviceAccount:{account}"',
                f'gcloud storage hmac create "{account}"',
            ]
        case "b2":
            rights = "listBuckets,listFiles,readFiles,writeFiles,deleteFiles"
            return [f"b2 key create --bucket {name} orch-store {rights}"]
        case "r2":
            return [f"# In Cloudflare's dashboard, create an R2 API token with Object Read & Write for {name} alone."]
        case _:
            return [
                "# For MinIO, where ALIAS is the server's name in `mc`:",
                f"echo {shlex.quote(policy_json(statements))} > orch-store.json",
                "mc admin policy create ALIAS orch-store orch-store.json",
                "mc admin user add ALIAS orch-store SECRET",
                "mc admin policy attach ALIAS orch-store --user orch-store",
            ]
