"""The least-privilege policies that the user's accounts need for a set-up, as `orch doctor --policy` prints them."""

from typing import Any

from orchestrator.credentials.aws_roles import AwsAccount, store_role
from orchestrator.credentials.dedicated_key import find_dedicated_key
from orchestrator.credentials.minting import account_of
from orchestrator.credentials.policies import KMS_THROUGH_S3, Statement, allow, policy_document, store_statements
from orchestrator.credentials.scope import folder_path
from orchestrator.messages.errors import InputError
from orchestrator.providers.registry import Providers, limit_to_flag
from orchestrator.recipe.schema import Compute, Recipe
from orchestrator.runs.locate import DEFAULT_STORE, store_url
from orchestrator.storage.access import as_bucket, current_key
from orchestrator.storage.base import StoreError
from orchestrator.storage.open import open_store
from orchestrator.storage.s3 import S3Store


def least_policies(recipe: Recipe | None, store: str | None, provider: str | None) -> dict[str, dict[str, Any]]:
    """Returns the policies by account: `aws`, `gcp`, or `bucket` for a bucket at another service.

    This works before the user's keys have any permissions.
    """
    chosen = Providers().chosen(limit_to_flag(recipe.compute if recipe else Compute(), provider))
    policies = {name: policy for kind, names in chosen.items() for name, policy in kind.policies(names).items()}
    bucket = as_bucket(open_store(store_url(store, recipe) or DEFAULT_STORE))
    if bucket and bucket.service == "s3":
        policies["aws"] = policy_document([*_for_store_at_aws(bucket), *policies.get("aws", {}).get("Statement", [])])
    elif bucket:
        policies["bucket"] = policy_document(store_statements(folder_path(bucket.url)))
    if not policies:
        raise InputError("This set-up has no bucket, and no account at AWS or GCP. Set ORCH_STORE=s3://BUCKET/runs.")
    return policies


def _for_store_at_aws(bucket: S3Store) -> list[Statement]:
    """Returns the statements that allow using an S3 store, and minting narrower keys to it for machines."""
    try:
        account, is_temporary, dedicated_key = (
            account_of(bucket),
            bool(current_key(bucket).token),
            find_dedicated_key(bucket),
        )
    except StoreError:  # The user may create the key only after creating its policy.
        account, is_temporary, dedicated_key = AwsAccount.default(), False, None
    path = folder_path(bucket.url)
    return [
        *store_statements(path, account.partition),
        KMS_THROUGH_S3,
        *([] if is_temporary else [allow(["sts:GetFederationToken"])]),
        *([] if dedicated_key else account.statements_to_use([store_role(path, account.partition)])),
    ]
