"""The least policies that the user's accounts need for a set-up, as `orch doctor --policy` prints them."""

from typing import Any

from orchestrator.credentials.aws_roles import AwsAccount, store_role
from orchestrator.credentials.dedicated_key import set_aside_key
from orchestrator.credentials.minting import account_of
from orchestrator.credentials.policies import KMS_THROUGH_S3, Statement, allow, document, store_statements
from orchestrator.credentials.scope import folder_path
from orchestrator.messages.errors import InputError
from orchestrator.providers.registry import Providers, narrowed
from orchestrator.recipe.schema import Compute, Recipe
from orchestrator.runs.locate import DEFAULT_STORE, store_url
from orchestrator.storage.access import as_bucket, own_key
from orchestrator.storage.base import StoreError
from orchestrator.storage.open import open_store
from orchestrator.storage.s3 import S3Store


def least_policies(recipe: Recipe | None, store: str | None, provider: str | None) -> dict[str, dict[str, Any]]:
    """Returns them by account: `aws`, `gcp`, or `bucket` for one that is elsewhere. The keys need no right yet."""
    chosen = Providers().chosen(narrowed(recipe.compute if recipe else Compute(), provider))
    found = {name: policy for each, names in chosen.items() for name, policy in each.policies(names).items()}
    bucket = as_bucket(open_store(store_url(store, recipe) or DEFAULT_STORE))
    if bucket and bucket.service == "s3":
        found["aws"] = document([*_for_store_at_aws(bucket), *found.get("aws", {}).get("Statement", [])])
    elif bucket:
        found["bucket"] = document(store_statements(folder_path(bucket.url)))
    if not found:
        raise InputError("This set-up has no bucket, and no account at AWS or GCP. Set ORCH_STORE=s3://BUCKET/runs.")
    return found


def _for_store_at_aws(bucket: S3Store) -> list[Statement]:
    try:
        account, is_temporary, is_set_aside = account_of(bucket), bool(own_key(bucket).token), set_aside_key(bucket)
    except StoreError:  # The key may be made only after its policy is.
        account, is_temporary, is_set_aside = AwsAccount.default(), False, None
    path = folder_path(bucket.url)
    return [
        *store_statements(path, account.partition),
        KMS_THROUGH_S3,
        *([] if is_temporary else [allow(["sts:GetFederationToken"])]),
        *([] if is_set_aside else account.statements_to_use([store_role(path, account.partition)])),
    ]
