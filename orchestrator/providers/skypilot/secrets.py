"""Decide which secrets a rented machine gets, and say in the plan what they let it do."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from orchestrator.messages.errors import OrchError
from orchestrator.providers.base import ProviderError
from orchestrator.providers.secrets import named_by, present
from orchestrator.providers.skypilot import identities
from orchestrator.providers.skypilot.clouds import CLOUDS, gets_key_files
from orchestrator.recipe.schema import Recipe
from orchestrator.runs.records.spec import RunSpec
from orchestrator.storage.base import Store

if TYPE_CHECKING:
    from orchestrator.credentials.supervisor_keys import SupervisorKeys

# SkyPilot's own settings for a private or non-root image.
_REGISTRY_VARIABLES = (
    "SKYPILOT_DOCKER_SERVER",
    "SKYPILOT_DOCKER_USERNAME",
    "SKYPILOT_DOCKER_PASSWORD",
    "SKYPILOT_RUNPOD_DOCKER_USERNAME",
)


@dataclass(frozen=True)
class Secrets:
    env: dict[str, str] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)  # By path under the machine's home folder.


def rented_providers(spec: RunSpec) -> list[str]:
    return sorted({candidate.offer.provider for candidate in spec.candidates if not candidate.offer.capabilities.owned})


def what_is_sent(spec: RunSpec, store: Store, detach: bool = False) -> list[str]:
    """Returns the plan's lines, which name secrets and never show one. Raises if a machine could get no safe key."""
    from orchestrator.credentials import worker_keys  # boto3 is slow to import.

    if not (providers := rented_providers(spec)):
        return []
    lines = [f"To each rented machine: {worker_keys.describe(store, spec)}"]
    if names := ", ".join(named_by(spec) | registry_login(spec.recipe)):
        lines.append(f"To each machine, from your environment: {names}.")
    by_rights: dict[str, list[str]] = {}
    for name in providers:
        by_rights.setdefault(_own_rights(name), []).append(name)
    lines += [f"A machine at {', '.join(at)} {rights}." for rights, at in by_rights.items()]
    return [*lines, *_supervisor_lines(spec, store)] if detach else lines


def for_supervisor(spec: RunSpec, store: Store) -> Secrets:
    """A supervisor also gets what it must pass on to workers."""
    keys = _supervisor_keys(spec, store)
    return Secrets(keys.env | named_by(spec) | _webhook(spec.recipe) | registry_login(spec.recipe), keys.files)


def registry_login(recipe: Recipe) -> dict[str, str]:
    return present(*_REGISTRY_VARIABLES) if recipe.compute.image else {}


def _own_rights(provider: str) -> str:
    if provider not in CLOUDS or not CLOUDS[provider].identity:
        return (
            "gets your key for that provider, in order to delete itself. There is no narrower one, so it could "
            "rent and delete other machines there"
        )
    if own := identities.configured(provider) if provider in ("aws", "azure") else None:
        return f"gets none of your keys for that provider. It can do whatever {own}, your `remote_identity`, may"
    return f"gets none of your keys for that provider. {CLOUDS[provider].identity}"


def _supervisor_lines(spec: RunSpec, store: Store) -> Iterable[str]:
    providers = rented_providers(spec)
    given = _supervisor_keys(spec, store).descriptions
    if with_files := [name for name in providers if name in CLOUDS and gets_key_files(name, supervisor=True)]:
        given.append(f"your keys for {', '.join(with_files)}")
    if "gcp" in providers:
        given.append("at GCP, a service account that rents and deletes machines in your project")
    if names := ", ".join(named_by(spec) | registry_login(spec.recipe) | _webhook(spec.recipe)):
        given.append(names)
    yield f"To the supervisor's machine: {'; '.join(given)}."
    if "gcp" in providers and len(providers) > 1:
        yield "The supervisor goes to GCP if it can, since it cannot rent there from anywhere else."


def _supervisor_keys(spec: RunSpec, store: Store) -> "SupervisorKeys":
    from botocore.exceptions import BotoCoreError, ClientError  # boto3 is slow to import.

    from orchestrator.credentials import supervisor_keys
    from orchestrator.credentials.aws_roles import AwsAccount, RoleDenied
    from orchestrator.providers.skypilot import aws_identity

    keys = supervisor_keys.for_store(store, spec)
    if "aws" in rented_providers(spec):
        account, instance_role = AwsAccount.default(), identities.aws_instance_role()
        role = aws_identity.supervisor_role(instance_role)
        try:
            if instance_role == aws_identity.WORKER.name:  # The supervisor may use that role, but not make it.
                aws_identity.make_worker_role(account)
            keys.add_session("default", account, role)
        except RoleDenied as error:
            raise OrchError(f"Your AWS key stays on this computer, so --detach needs a role. {error}") from error
        except (BotoCoreError, ClientError) as error:
            raise ProviderError(f"Could not get a session of the role {role.name} from AWS: {error}") from error
        keys.descriptions.append(f"the IAM role {role.name}, which rents and deletes orch's machines at AWS")
    return keys


def _webhook(recipe: Recipe) -> dict[str, str]:
    webhook = recipe.notify.webhook
    return present(webhook) if webhook and webhook.isidentifier() else {}
