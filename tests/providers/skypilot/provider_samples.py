"""Holds a sample of each provider: one machine as its catalog spells it, its key files, and errors in its own words."""

import importlib
import json
import logging
from dataclasses import dataclass, field, replace

from botocore.exceptions import ClientError

from tests.cloud.catalog import Listing, catalog_files


@dataclass(frozen=True)
class Sample:
    listing: Listing
    keys: dict[str, str]
    # This maps a kind of failure to a function that makes an exception of that kind.
    errors: dict = field(default_factory=dict)


def _error_maker(path, *arguments):
    """Returns a function that makes the exception whose class has the dotted name `path`."""
    module, _, name = path.rpartition(".")
    return lambda: getattr(importlib.import_module(module), name)(*arguments)


def _aws(code, message):
    def make():
        error = RuntimeError("Failed to launch instances. Max attempts exceeded.")
        error.__cause__ = ClientError({"Error": {"Code": code, "Message": message}}, "RunInstances")
        return error

    return make


def _gcp(code, message):
    def make():
        error = _error_maker("sky.provision.common.ProvisionerError", "Failed to launch instances.")()
        error.errors = [{"code": code, "domain": None, "message": message}]
        # SkyPilot's GCP provisioner logs the codes before it raises.
        logging.getLogger("sky.provision.gcp").warning(f"Got return code {code!r} in zone: {message!r}")
        return error

    return make


def _verda(code, message):
    def make():
        error = _error_maker(
            "sky.exceptions.ResourcesUnavailableError", "Resources are currently unavailable on Verda."
        )()
        error.__cause__ = _error_maker("sky.adaptors.verda.VerdaException", code, message)()
        return error

    return make


def _runtime_errors(**messages):
    return {kind: _error_maker("builtins.RuntimeError", message) for kind, message in messages.items()}


def _sample(name, instance_type, region, zone="", keys=None, errors=None, gpu="A100"):
    common = _runtime_errors(
        capacity="No capacity for this type.", quota="Insufficient funds.", credentials="401 Unauthorized"
    )
    return Sample(Listing(name, instance_type, gpu, region, zone, 2.0, 1.0), keys or {}, errors or common)


_LAMBDA = "sky.provision.lambda_cloud.lambda_utils.LambdaCloudError"
_RUNPOD = "orchestrator.providers.bootstrap.runpod_rest.RunPodError"
_MITHRIL = json.dumps({"current_profile": "p", "profiles": {"p": {"api_key": "key", "project_id": "project"}}})
_API_KEY = json.dumps({"api_key": "key", "apiKey": "key"})
_SAMPLES = [
    _sample(
        "runpod",
        "1x_A100_SECURE",
        "US",
        "US-TX-3",
        {".runpod/config.toml": '[default]\napi_key = "key"\n'},
        {
            "capacity": _error_maker(_RUNPOD, 400, "Bad Request. There are no longer any instances available."),
            "quota": _error_maker(_RUNPOD, 402, "Payment Required. Your account balance is too low to rent a pod."),
            "credentials": _error_maker(_RUNPOD, 401, "Unauthorized. missing bearer token"),
        },
    ),
    _sample(
        "lambda",
        "gpu_1x_a100",
        "us-east-1",
        keys={".lambda_cloud/lambda_keys": "api_key = key\n"},
        errors={
            "capacity": _error_maker(_LAMBDA, "instance-operations/launch/insufficient-capacity: Not enough capacity."),
            "quota": _error_maker(_LAMBDA, "global/quota-exceeded: Quota exceeded."),
            "denied": _error_maker(_LAMBDA, "global/account-inactive: Your account is currently inactive."),
            "unknown": _error_maker(_LAMBDA, "Your API requests are being rate limited."),
        },
    ),
    _sample(
        "aws",
        "g6e.xlarge",
        "us-east-1",
        "us-east-1a",
        errors={
            "capacity": _aws("InsufficientInstanceCapacity", "There is no Spot capacity available."),
            "quota": _aws("MaxSpotInstanceCountExceeded", "Max spot instance count exceeded"),
            "denied": _aws("UnauthorizedOperation", "You are not authorized to perform this operation."),
            "credentials": _error_maker("sky.exceptions.InvalidCloudCredentials", "Error code: ExpiredToken"),
        },
        gpu="L40S",
    ),
    _sample(
        "verda",
        "1A100.22V",
        "FIN-03",
        keys={".verda/config.json": json.dumps({"client_id": "id", "client_secret": "secret"})},
        errors={
            "capacity": _verda("service_unavailable", "Not enough resources to deploy this instance"),
            "quota": _verda("insufficient_funds", "Top up your account"),
            "credentials": _verda("unauthorized_request", "Access token is missing or invalid"),
        },
    ),
    _sample(
        "gcp",
        "a2-highgpu-1g",
        "us-central1",
        "us-central1-a",
        errors={
            "capacity": _gcp("ZONE_RESOURCE_POOL_EXHAUSTED", "The zone does not have enough resources available."),
            "quota": _gcp("QUOTA_EXCEEDED", "Quota 'NVIDIA_A100_GPUS' exceeded. Limit: 0.0 in region us-central1."),
            "denied": _gcp("IAM_PERMISSION_DENIED", "Required 'compute.instances.create' permission."),
        },
    ),
    _sample(
        "azure",
        "Standard_NC24ads_A100_v4",
        "eastus",
        errors=_runtime_errors(
            capacity="(SkuNotAvailable) The requested VM size is currently not available in location 'eastus'.",
            quota="(OperationNotAllowed) It results in exceeding approved StandardNCADSA100v4Family Cores quota.",
            denied="(AuthorizationFailed) The client does not have authorization to perform this action.",
        ),
    ),
    _sample(
        "nebius", "gpu-h100-sxm_1gpu-16vcpu-200gb", "eu-north1", keys={".nebius/credentials.json": "{}"}, gpu="H100"
    ),
    _sample("cudo", "epyc-milan-a100_1x16v64gb", "no-luster-1"),
    _sample("do", "gpu-h100x1-80gb", "tor1", gpu="H100"),
    _sample("fluidstack", "A100_PCIE_80GB::1", "norway_2_eu", keys={".fluidstack/api_key": "key"}),
    _sample("hyperbolic", "1x-A100-16-64", "default", keys={".hyperbolic/api_key": "key"}),
    _sample("mithril", "a100-80gb.sxm.1x", "us-central1-a", keys={".config/mithril/config.yaml": _MITHRIL}),
    _sample("oci", "VM.GPU.A100.1", "us-ashburn-1", "AD-1"),
    _sample("paperspace", "A100", "East Coast (NY2)", keys={".paperspace/config.json": _API_KEY}),
    _sample("primeintellect", "lambda__1xA100__16__64", "US", "us-east", {".prime/config.json": _API_KEY}),
    _sample(
        "scp", "g1v16m64", "KR-WEST-1", keys={".scp/scp_credential": "access_key = a\nsecret_key = b\nproject_id = c"}
    ),
    _sample("seeweb", "ECS1GPU3", "it-fr2", keys={".seeweb_cloud/seeweb_keys": "[DEFAULT]\napi_key = key\n"}),
    _sample("shadeform", "lambda_A100", "us-east-1", keys={".shadeform/api_key": "key"}),
    _sample("yotta", "1x_A100_SECURE", "us-east-1", keys={".yotta/credentials": "orgId=org\napikey=key\n"}),
]
# The catalogs of these providers list only what is in stock.
STOCK_CATALOGS = ("verda", "runpod", "seeweb", "hyperbolic", "primeintellect", "fluidstack")
PROVIDERS = {sample.listing.provider: sample for sample in _SAMPLES}


def prepare_home(home):
    """Writes every provider's catalog and key files under `home`."""
    gcp = PROVIDERS["gcp"].listing  # GCP prices GPUs apart from their hosts.
    listings = [sample.listing for name, sample in PROVIDERS.items() if name != "gcp"]
    verda = PROVIDERS["verda"].listing
    listings.append(replace(verda, instance_type="2A100.44V", region="FIN-01", spot_usd_per_hour=None))
    catalogs = catalog_files([*listings, replace(gcp, gpu=""), replace(gcp, instance_type="")])
    catalogs |= {f"{name}/images.csv": catalogs["aws/images.csv"] for name in ("azure", "gcp", "oci", "scp")}
    header, row = catalogs["azure/vms.csv"].splitlines()
    catalogs["azure/vms.csv"] = f"{header},Generation\n{row},V2\n"
    files = {f".sky/catalogs/v8/{path}": text for path, text in catalogs.items()} | {"wheel/file": ""}
    for path, text in [*files.items(), *(key_file for sample in _SAMPLES for key_file in sample.keys.items())]:
        (home / path).parent.mkdir(parents=True, exist_ok=True)
        (home / path).write_text(text)
