"""Decides which secrets a rented machine gets, and says in the plan what they let it do."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from orchestrator.messages.errors import OrchError
from orchestrator.providers.base import ProviderError
from orchestrator.providers.secrets import from_environment, worker_env
from orchestrator.providers.skypilot import identities
from orchestrator.providers.skypilot.clouds import CLOUDS, gets_key_files
from orchestrator.recipe.schema import Recipe
from orchestrator.runs.records.spec import RunSpec
from orchestrator.storage.base import Store

if TYPE_CHECKING:
    from orchestrator.credentials.supervisor_keys import SupervisorKeys

# These are SkyPilot's own settings for a private or non-root Docker image.
_REGISTRY_VARIABLES = (
    "SKYPILOT_DOCKER_SERVER",
    "SKYPILOT_DOCKER_USERNAME",
    "SKYPILOT_DOCKER_PASSWORD",
    "SKYPILOT_RUNPOD_DOCKER_USERNAME",
)


@dataclass(frozen=True)
class Secrets:
    """The secrets to send to one machine."""

    env: dict[str, str] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)  # This maps a path under the machine's home folder to its text.


def rented_providers(spec: RunSpec) -> list[str]:
    """Returns the names of the clouds at which the run has candidates."""
    return sorted({candidate.offer.provider for candidate in spec.candidates if not candidate.offer.capabilities.owned})


def describe_secrets(spec: RunSpec, store: Store, detach: bool = False) -> list[str]:
    """Returns the plan's lines, which name secrets and never show one. Raises if a machine could get no safe key."""
    from orchestrator.credentials import worker_keys  # boto3 is slow to import.

    if not (providers := rented_providers(spec)):
        return []
    lines = [f"To each rented machine: {worker_keys.describe_key(store, spec)}"]
    if names := ", ".join(worker_env(spec) | registry_login(spec.recipe)):
        lines.append(f"To each machine, from your environment: {names}.")
    providers_by_access: dict[str, list[str]] = {}
    for name in providers:
        providers_by_access.setdefault(_describe_machine_access(name), []).append(name)
    lines += [f"A machine at {', '.join(clouds)} {access}." for access, clouds in providers_by_access.items()]
    return [*lines, *_supervisor_lines(spec, store)] if detach else lines


def for_supervisor(spec: RunSpec, store: Store) -> Secrets:
    """Returns a detached supervisor's secrets, which include those that it must pass on to its workers."""
    keys = _supervisor_keys(spec, store)
    return Secrets(
        keys.env | worker_env(spec) | _webhook_variable(spec.recipe) | registry_login(spec.recipe), keys.files
    )


def registry_login(recipe: Recipe) -> dict[str, str]:
    """Returns this shell's variables for logging in to a Docker registry, if the recipe names an image."""
    return from_environment(*_REGISTRY_VARIABLES) if recipe.compute.image else {}


def _describe_machine_access(provider: str) -> str:
    """Returns the end of the plan's sentence "A machine at PROVIDER ...", which says what it may do at that cloud."""
    if provider not in CLOUDS or not CLOUDS[provider].identity:
        return (
            "gets your key for that provider, in order to delete itself. There is no narrower one, so it could "
            "rent and delete other machines there"
        )
    if identity := identities.configured_identity(provider) if provider in ("aws", "azure") else None:
        return f"gets none of your keys for that provider. It can do whatever {identity}, your `remote_identity`, may"
    return f"gets none of your keys for that provider. {CLOUDS[provider].identity}"


def _supervisor_lines(spec: RunSpec, store: Store) -> Iterable[str]:
    providers = rented_providers(spec)
    descriptions = _supervisor_keys(spec, store).descriptions
    if with_files := [name for name in providers if name in CLOUDS and gets_key_files(name, supervisor=True)]:
        descriptions.append(f"your keys for {', '.join(with_files)}")
    if "gcp" in providers:
        descriptions.append("at GCP, a service account that rents and deletes machines in your project")
    if names := ", ".join(worker_env(spec) | registry_login(spec.recipe) | _webhook_variable(spec.recipe)):
        descriptions.append(names)
    yield f"To the supervisor's machine: {'; '.join(descriptions)}."
    if "gcp" in providers and len(providers) > 1:
        yield "The supervisor goes to GCP if it can, since it cannot rent there from anywhere else."


def _supervisor_keys(spec: RunSpec, store: Store) -> "SupervisorKeys":
    """Returns a supervisor's credentials for the store, and a role's session for renting if the run may use AWS."""
    from botocore.exceptions import BotoCoreError, ClientError  # boto3 is slow to import.

    from orchestrator.credentials import supervisor_keys
    from orchestrator.credentials.aws_roles import AwsAccount, RoleDenied
    from orchestrator.providers.skypilot import aws_identity

    keys = supervisor_keys.for_store(store, spec)
    if "aws" in rented_providers(spec):
        account, instance_role = AwsAccount.default(), identities.aws_instance_role()
        role = aws_identity.supervisor_role(instance_role)
        try:
            if instance_role == aws_identity.WORKER_ROLE.name:  # The supervisor may use that role, but not make it.
                aws_identity.make_worker_role(account)
            keys.add_session("default", account, role)
        except RoleDenied as error:
            raise OrchError(f"Your AWS key stays on this computer, so --detach needs a role. {error}") from error
        except (BotoCoreError, ClientError) as error:
            raise ProviderError(f"Could not get a session of the role {role.name} from AWS: {error}") from error
        keys.descriptions.append(f"the IAM role {role.name}, which rents and deletes orch's machines at AWS")
    return keys


def _webhook_variable(recipe: Recipe) -> dict[str, str]:
    """Returns the variable with the webhook's URL, if the recipe names a variable and not the URL itself."""
    webhook = recipe.notify.webhook
    return from_environment(webhook) if webhook and webhook.isidentifier() else {}
