"""The settings of `compute.slurm` and `compute.kubernetes`. The manual's reference is generated from these."""

import re
from typing import Annotated

from pydantic import AfterValidator, Field

from orchestrator.recipe.tags import LIVE, MACHINE, SHARED
from orchestrator.recipe.values import Address, CommaSeparated, Count, Gpu, Positive, Rate, Section, Text

_TAGS = MACHINE | LIVE | SHARED


def _check_option(text: str) -> str:
    if not re.fullmatch(r"--[a-z][a-z-]*(=.*)?", text):
        raise ValueError("must be long options with `=` before any value, like --constraint=a100")
    return text


def _check_absolute(path: str) -> str:
    if not path.startswith("/") or path == "/":
        raise ValueError("must be a whole path, like /shared")
    return path


_Price = Annotated[Rate, Field(le=10_000)]
_Option = Annotated[Text, AfterValidator(_check_option)]
_AbsolutePath = Annotated[Text, AfterValidator(_check_absolute)]


class Slurm(Section):
    host: Annotated[Address | None, _TAGS] = None
    """The login node, as `ssh` names it. Default: this computer if it has `sbatch`, or else your ssh host `slurm`."""
    partition: Annotated[tuple[Text, ...], CommaSeparated, _TAGS] = ()
    """Partitions to use. Default: for each GPU model, the default partition, or else the one of lowest priority."""
    account: Annotated[Text | None, _TAGS] = None
    """The account to charge. Default: your own default."""
    qos: Annotated[Text | None, _TAGS] = None
    """The quality of service. Default: your own default."""
    max_hours: Annotated[Positive | None, _TAGS] = None
    """The longest allocation to ask for. Default: what the partition and the QOS allow."""
    folder: Annotated[Text, _TAGS] = "~"
    """A folder on a shared disk, in which orch keeps its one folder, `.orch-guest`."""
    usd_per_gpu_hour: Annotated[_Price, _TAGS] = 0.0
    """What an allocated GPU costs you."""
    gpu: Annotated[Gpu | None, _TAGS] = None
    """The model of the GPUs that neither their GRES nor their node's features name."""
    driver: Annotated[Count | None, _TAGS] = None
    """The major version of the nodes' NVIDIA driver. Default: torch is installed for the oldest that the GPUs allow."""
    options: Annotated[tuple[_Option, ...], Field(max_length=64), _TAGS] = ()
    """More options for `sbatch`, like `--reservation=lab` or `--mem=200G`."""


class Kubernetes(Section):
    context: Annotated[Text | None, _TAGS] = None
    """The context in your kubeconfig. Default: the current one."""
    namespace: Annotated[Text | None, _TAGS] = None
    """The namespace. Default: the context's."""
    queue: Annotated[Text | None, _TAGS] = None
    """The LocalQueue of Kueue that admits the job."""
    image: Annotated[Text | None, _TAGS] = None
    """The pods' image. Default: `compute.image`, or else `python:3.11-bookworm`, into which each pod installs."""
    image_pull_secrets: Annotated[tuple[Text, ...], CommaSeparated, _TAGS] = ()
    """The Secrets that open the image's registry."""
    node_selector: Annotated[dict[str, str], _TAGS] = {}
    """Labels that the nodes must have."""
    tolerations: Annotated[tuple[Text, ...], CommaSeparated, _TAGS] = ()
    """The keys of taints that the pods may ignore, beside the GPUs' own."""
    volumes: Annotated[dict[_AbsolutePath, Text], _TAGS] = {}
    """PersistentVolumeClaims to mount, by their path in the pod, like `{/shared: lab-data}`."""
    folder: Annotated[_AbsolutePath | None, _TAGS] = None
    """A folder in one of `volumes`, where packages and models stay between pods."""
    usd_per_gpu_hour: Annotated[_Price, _TAGS] = 0.0
    """What an allocated GPU costs you."""
    gpu: Annotated[Gpu | None, _TAGS] = None
    """A node's GPUs, like `H100:8`, where you may not list the nodes, or they have no label or are made on demand."""
