"""Lists what the fake providers rent out, and writes the catalog files that tell SkyPilot so."""

import csv
import io
from dataclasses import dataclass


@dataclass(frozen=True)
class Listing:
    """One row of a catalog, which is a kind of machine in one place, with its prices."""

    provider: str
    instance_type: str
    gpu: str
    region: str
    zone: str
    usd_per_hour: float
    spot_usd_per_hour: float | None = None
    vcpus: int = 16
    memory_gib: int = 64


LISTINGS = (
    # As in the real catalog, RunPod's rows have spot prices although it sells no spot.
    Listing("runpod", "1x_L40S_SECURE", "L40S", "US", "US-TX-3", 0.86, 0.26),
    Listing("runpod", "1x_L40S_SECURE", "L40S", "NO", "EUR-NO-1", 0.91, 0.31),
    Listing("runpod", "cpu3g-4-16", "", "US", "US-TX-3", 0.16, vcpus=4, memory_gib=16),
    Listing("lambda", "gpu_1x_a100_sxm4", "A100", "us-east-1", "", 1.29),
    Listing("lambda", "cpu_4x_general", "", "us-east-1", "", 0.2, vcpus=4, memory_gib=16),
    # The account has not opted in to this region.
    Listing("aws", "g6e.xlarge", "L40S", "ap-east-1", "ape1-az1", 1.86, 0.2, 4, 32),
    Listing("aws", "g6e.xlarge", "L40S", "us-east-1", "use1-az6", 1.86, 0.4, 4, 32),
    Listing("aws", "g6e.xlarge", "L40S", "us-east-2", "use2-az1", 1.86, 0.42, 4, 32),
    Listing("aws", "g6e.xlarge", "L40S", "us-west-2", "usw2-az2", 1.86, 0.44, 4, 32),
    Listing("aws", "m6i.large", "", "us-east-1", "use1-az6", 0.096, 0.04, 2, 8),
    Listing("verda", "1L40S.20V", "L40S", "FIN-03", "", 0.91, 0.75, 20, 60),
)
CLOUD_NAMES = {"runpod": "RunPod", "lambda": "Lambda", "aws": "AWS", "verda": "Verda"}
GPU_MEMORY_GB = {"L40S": 48, "A100": 40}
DRIVER_NAMES = {"L40S": "NVIDIA L40S", "A100": "NVIDIA A100-SXM4-40GB"}
AWS_IMAGE = "ami-0123456789abcdef0"
AWS_QUOTA_CODES = {  # Each pair has the code of the spot quota, and then that of the on-demand quota.
    "g6e.xlarge": ("L-3819A6DF", "L-DB2E81BA"),
    "m6i.large": ("L-34B43A08", "L-1216C47A"),
}


def catalog_files(listings=LISTINGS):
    """Returns the text of each catalog file, by its path under ~/.sky/catalogs/v8."""
    providers = {listing.provider for listing in listings}
    files = {
        f"{name}/vms.csv": [_row(listing) for listing in listings if listing.provider == name] for name in providers
    }
    files["common/accelerators.csv"] = [
        {"AcceleratorName": gpu, "Clouds": str(list(CLOUD_NAMES.values()))} for gpu in GPU_MEMORY_GB
    ]
    files["common/metadata.csv"] = [
        {"GPU": gpu, "MemoryGB": gb, "Manufacturer": "NVIDIA"} for gpu, gb in GPU_MEMORY_GB.items()
    ]
    files["aws/images.csv"] = [
        {"Tag": f"skypilot:custom-{kind}", "Region": region, "ImageId": AWS_IMAGE}
        for kind in ("gpu-ubuntu-cuda13", "cpu-ubuntu")
        for region in sorted({listing.region for listing in LISTINGS if listing.provider == "aws"})
    ]
    files["aws/instance_quota_mapping.csv"] = [
        {"InstanceType": kind, "SpotInstanceCode": spot, "OnDemandInstanceCode": on_demand}
        for kind, (spot, on_demand) in AWS_QUOTA_CODES.items()
    ]
    return {path: _csv(rows) for path, rows in files.items()}


def _row(listing):
    memory = {"SizeInMiB": GPU_MEMORY_GB.get(listing.gpu, 0) * 1024}
    info = {"Gpus": [{"Name": listing.gpu, "Count": 1, "MemoryInfo": memory}]}
    return {
        "InstanceType": listing.instance_type,
        "AcceleratorName": listing.gpu,
        "AcceleratorCount": 1 if listing.gpu else "",
        "vCPUs": listing.vcpus,
        "MemoryGiB": listing.memory_gib,
        "GpuInfo": str(info) if listing.gpu else "",
        "Price": listing.usd_per_hour,
        "SpotPrice": listing.spot_usd_per_hour,
        "Region": listing.region,
        "Arch": "x86_64",
    } | ({"AvailabilityZone": listing.zone} if listing.zone else {})


def _csv(rows):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()
