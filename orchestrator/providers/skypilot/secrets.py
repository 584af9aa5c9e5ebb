"""Decide which secrets a rented machine gets."""

from typing import Any
from urllib.parse import urlsplit

from orchestrator.providers.base import ProviderError
from orchestrator.providers.secrets import named_by, present, refuse_expiring
from orchestrator.providers.skypilot.clouds import CLOUDS
from orchestrator.recipe import Recipe
from orchestrator.runs.records import RunSpec
from orchestrator.runs.store import Store
from orchestrator.runs.store.access import SECRET_NAMES, credentials_expire_at, describe, worker_env

# SkyPilot's own settings for a private or non-root image.
_REGISTRY_VARIABLES = (
    "SKYPILOT_DOCKER_SERVER",
    "SKYPILOT_DOCKER_USERNAME",
    "SKYPILOT_DOCKER_PASSWORD",
    "SKYPILOT_RUNPOD_DOCKER_USERNAME",
)
_AWS_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")


def what_is_sent(spec: RunSpec, store: Store, detach: bool = False) -> list[str]:
    """Lines for the plan. They name secrets and never show one."""
    providers = sorted({option.offer.provider for option in spec.options if not option.offer.traits.owned})
    by_role = "aws" in providers and _role_opens(store)
    if detach or providers != ["aws"] or not by_role:
        refuse_expiring(spec, store, "The bucket's credentials", credentials_expire_at(store))
    names = ", ".join(named_by(spec) | registry_login(spec.recipe))
    by_what: dict[str, list[str]] = {}
    for name in providers:
        by_what.setdefault(_keys_at(name, by_role), []).append(name)
    lines = [
        *(f"To a machine at {', '.join(at)}: {what}." for what, at in by_what.items()),
        *([f"To each machine, from your environment: {names}."] if names else []),
    ]
    if detach:
        aws = _aws_credentials(spec)
        expiry = getattr(aws, "_expiry_time", None)  # botocore has no public way to ask.
        refuse_expiring(spec, store, "Your AWS credentials", expiry and expiry.timestamp())
        keys = ", ".join(name for name, cloud in CLOUDS.items() if cloud.has_key_files() or (aws and name == "aws"))
        extra = "".join(f", and {name}" for name in _webhook(spec.recipe))
        lines.append(
            f"To the supervisor's machine: all of these, the bucket's and every provider's keys ({keys}){extra}."
        )
        if "gcp" in providers and len(providers) > 1:
            lines.append("A supervisor outside GCP has no `gcloud`, and so cannot rent there.")
    if "ORCH_STORE_SESSION_TOKEN" in worker_env(store) and credentials_expire_at(store) is None:
        lines.append("The bucket's credentials are temporary and do not say when they expire. Saves fail once they do.")
    return lines


def _keys_at(provider: str, bucket_by_role: bool) -> str:
    if provider not in CLOUDS or not CLOUDS[provider].role:
        return "the bucket's credentials, and that provider's key so that it can delete itself"
    if provider == "aws" and bucket_by_role:
        return "none of your AWS keys. It opens the bucket, and deletes itself, by its instance role"
    return "the bucket's credentials. It deletes itself by its instance role"


def _role_opens(store: Store) -> bool:
    """Whether the bucket is the AWS account's own, and has no key but the one that rents."""
    import boto3  # Slow to import.
    from botocore.exceptions import BotoCoreError, ClientError

    if describe(store).kind != "s3":
        return False
    try:
        session = boto3.Session()
        own = session.get_credentials()
        if own is None or own.get_frozen_credentials().access_key != worker_env(store)[SECRET_NAMES[0]]:
            return False
        account = session.client("sts", region_name=describe(store).region).get_caller_identity()["Account"]
        session.client("s3").head_bucket(Bucket=urlsplit(store.url).netloc, ExpectedBucketOwner=account)
    except (BotoCoreError, ClientError) as error:
        if isinstance(error, ClientError) and error.response["ResponseMetadata"]["HTTPStatusCode"] == 403:
            return False
        # A guess could send keys that the plan said would stay here.
        raise ProviderError(f"Could not ask AWS whose bucket {store.url} is: {error}") from error
    return True


def machine_env(spec: RunSpec, store: Store, provider: str, *, supervisor: bool) -> dict[str, str]:
    """A supervisor also gets what it must pass on to workers."""
    env = worker_env(store) | named_by(spec)
    if not supervisor:
        kept_home = SECRET_NAMES if provider == "aws" and _role_opens(store) else ()
        return {name: value for name, value in env.items() if name not in kept_home}
    if aws := _aws_credentials(spec):  # SkyPilot copies key files, but not variables or a single sign-on.
        env |= {name: key for name, key in zip(_AWS_VARIABLES, aws.get_frozen_credentials(), strict=False) if key}
    return env | _webhook(spec.recipe) | registry_login(spec.recipe)


def registry_login(recipe: Recipe) -> dict[str, str]:
    return present(*_REGISTRY_VARIABLES) if recipe.compute.image else {}


def _webhook(recipe: Recipe) -> dict[str, str]:
    webhook = recipe.notify.webhook
    return present(webhook) if webhook and webhook.isidentifier() else {}


def _aws_credentials(spec: RunSpec) -> Any:
    if all(option.offer.provider != "aws" for option in spec.options):
        return None
    import boto3  # Slow to import.

    return boto3.Session().get_credentials()
