"""Lists the clouds that SkyPilot rents from, with where each keeps its keys and how to set it up."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlparse

from orchestrator.messages.errors import InputError, did_you_mean
from orchestrator.providers.base import Terms
from orchestrator.runs.records.offers import HOST, KUBERNETES, LOCAL, SLURM

GUIDE = "https://docs.skypilot.co/en/latest/getting-started/installation.html"


@dataclass(frozen=True)
class Cloud:
    """What orch knows about one cloud."""

    key_paths: tuple[str, ...]  # The cloud's keys are at these paths under the home folder, here and on a machine.
    setup: str = f"follow {GUIDE}"  # This completes the sentence "To set it up, ...".
    variables: tuple[str, ...] = ()  # Any of these environment variables can stand in for the key files.
    terms: Terms = field(default_factory=Terms)
    autodown: bool = True  # SkyPilot can delete an idle machine there. Otherwise only orch's watchdog does.
    # This is set if a machine has its own identity at the cloud, and so needs none of the user's keys. The plan shows
    # it, to say what that identity may do.
    identity: str | None = None
    supervises_by_role: bool = False  # A detached supervisor can also rent there without the user's keys.

    def has_key_files(self) -> bool:
        return any((Path.home() / path).exists() for path in self.key_paths)


_ONE_ON_DEMAND_NODE = Terms(spot=False, multi_node=False)
_ONE_ON_DEMAND_NODE_NO_IMAGE = Terms(spot=False, multi_node=False, images=False)
_VAST = Terms(
    multi_node=False,
    exclusion_reason="SkyPilot's query for offers does not reach its API intact, "
    "so it would rent an arbitrary machine at any price.",
)
_SHADEFORM = Terms(
    exclusion_reason="SkyPilot fails on any launch there that names a region, and takes an outage for no machines."
)
_MITHRIL = Terms(
    multi_node=False,
    exclusion_reason="SkyPilot bids up to $32/h in its auction whatever the listed price, so a budget would not hold.",
)
# Kubernetes and Slurm have providers of their own. SSH and vSphere have no prices to plan with. IBM is left out because
# SkyPilot has no listing there that could confirm a deletion.
CLOUDS = {
    "runpod": Cloud(
        (".runpod",),
        "create a key at https://console.runpod.io/user/settings, then run `runpod config`",
        terms=_ONE_ON_DEMAND_NODE,  # RunPod's catalog still has spot prices, but it has stopped selling spot.
        autodown=False,  # SkyPilot's autodown needs the account's key. bootstrap/pod_backstop.sh takes its place.
        identity="RunPod gives it a key that can read and delete that one pod",
    ),
    "lambda": Cloud(
        (".lambda_cloud",),
        "create a key at https://cloud.lambda.ai/api-keys, then put `api_key = KEY` in ~/.lambda_cloud/lambda_keys",
        terms=Terms(spot=False),
    ),
    "aws": Cloud(
        (".aws",),
        "run `aws configure`",
        ("AWS_PROFILE", "AWS_ACCESS_KEY_ID"),
        identity="Its IAM role can delete that one machine, and list machines and networks",
        supervises_by_role=True,
    ),
    "verda": Cloud(
        (".verda",),
        'create Cloud API credentials, then put {"client_id": "ID", "client_secret": "SECRET"} in ~/.verda/config.json',
        terms=Terms(multi_node=False, images=False),
        autodown=False,
    ),
    "gcp": Cloud(
        (".config/gcloud",),
        'run `pip install "skypilot[gcp]"`, `gcloud init` and `gcloud auth application-default login`',
        ("GOOGLE_APPLICATION_CREDENTIALS",),
        identity="Its service account can list the project's machines, and delete those that orch has rented",
        supervises_by_role=True,
    ),
    "azure": Cloud(
        (".azure",),
        'run `pip install "skypilot[azure]"`, then `az login`',
        identity="Its managed identity can change the machine's resource group",
    ),
    "nebius": Cloud((".nebius",), f"save a service account's key as ~/.nebius/credentials.json, as in {GUIDE}"),
    "vast": Cloud((".config/vastai",), terms=_VAST),
    "cudo": Cloud((".config/cudo",), terms=_ONE_ON_DEMAND_NODE_NO_IMAGE),
    "do": Cloud((".config/doctl",), terms=_ONE_ON_DEMAND_NODE),
    "fluidstack": Cloud((".fluidstack",), terms=_ONE_ON_DEMAND_NODE),
    "hyperbolic": Cloud((".hyperbolic",), terms=_ONE_ON_DEMAND_NODE_NO_IMAGE, autodown=False),
    "mithril": Cloud((".config/mithril",), terms=_MITHRIL),
    "oci": Cloud((".oci",), terms=Terms(multi_node=False, images=False)),
    "paperspace": Cloud((".paperspace",), terms=_ONE_ON_DEMAND_NODE),
    "primeintellect": Cloud((".prime",), terms=Terms(multi_node=False, images=False), autodown=False),
    "scp": Cloud((".scp",), terms=_ONE_ON_DEMAND_NODE_NO_IMAGE),
    "seeweb": Cloud((".seeweb_cloud",), terms=_ONE_ON_DEMAND_NODE),
    "shadeform": Cloud((".shadeform",), terms=_SHADEFORM),
    "yotta": Cloud((".yotta",), terms=_ONE_ON_DEMAND_NODE, autodown=False),
}
# This file holds a token that lasts only 12 hours. SkyPilot would prefer it to the service account's key.
NEBIUS_TOKEN = ".nebius/NEBIUS_IAM_TOKEN.txt"
AWS_WORKER_ROLE = "orch-worker"
WELL_KNOWN = ("runpod", "lambda", "aws", "verda", "gcp")


def validate_names(providers: Sequence[str]) -> list[str]:
    """Returns the names without duplicates. Raises InputError for a name that is not a known cloud."""
    for name in providers:
        if name not in CLOUDS:
            known = [*sorted(CLOUDS), SLURM, KUBERNETES, HOST, LOCAL]
            raise InputError(f"{name} is not a provider.{did_you_mean(name, known)} Choose from {', '.join(known)}.")
    return list(dict.fromkeys(providers))


def has_keys(name: str) -> bool:
    """Returns whether this computer seems to have keys for the cloud. They are not tried."""
    endpoint = urlparse(os.environ.get("AWS_ENDPOINT_URL", "")).hostname
    if name == "aws" and endpoint and not endpoint.endswith(".amazonaws.com"):
        return False  # The AWS variables are for another company's S3 service, and every call would go there.
    return CLOUDS[name].has_key_files() or any(os.environ.get(variable) for variable in CLOUDS[name].variables)


def gets_key_files(provider: str, *, supervisor: bool) -> bool:
    """Returns whether a worker's or a supervisor's machine needs the user's key files for this cloud."""
    return not (CLOUDS[provider].supervises_by_role if supervisor else CLOUDS[provider].identity)
