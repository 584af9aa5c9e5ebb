"""Samples the GPUs through NVML or rocm-smi, and notices when they are mostly idle."""

import json
import os
import re
import shutil
import subprocess
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from statistics import fmean
from typing import Any, Protocol

# The keys are the names of GpuSamples' columns. A value that a GPU does not report is left out.
Sample = dict[str, float]

_IDLE_WINDOW_SAMPLES = 180
_IDLE_PERCENT = 40.0
_ROCM_FIELDS = {
    "utilization_percent": (r"GPU use \(%\)", 1.0),
    "memory_gib": (r"VRAM Total Used Memory \(B\)", 2**-30),
    "temperature_c": (r"Temperature \(Sensor (junction|edge)\)", 1.0),
    "power_w": (r"(Average|Current Socket) Graphics Package Power", 1.0),
}


class Gpus(Protocol):
    cuda_version: tuple[int, int] | None  # This is the newest CUDA version that the driver supports.
    names: list[str]  # The list is empty if the names are not known.

    def sample(self) -> list[Sample]:
        """Returns a sample for each GPU that answers."""


class _Nvidia:
    def __init__(self, nvml: Any) -> None:
        nvml.nvmlInit()
        self._nvml = nvml
        version = nvml.nvmlSystemGetCudaDriverVersion()
        self.cuda_version: tuple[int, int] | None = (version // 1000, version % 1000 // 10)
        self._handles, self.names = [], list[str]()
        for index in _visible_indices() or range(nvml.nvmlDeviceGetCount()):
            with suppress(nvml.NVMLError):  # Such a GPU has fallen off the bus, or belongs to another tenant.
                self._handles.append(nvml.nvmlDeviceGetHandleByIndex(index))
                self.names.append(str(nvml.nvmlDeviceGetName(self._handles[-1])))

    def sample(self) -> list[Sample]:
        nvml = self._nvml
        readers: dict[str, Callable[[Any], float]] = {
            "utilization_percent": lambda gpu: nvml.nvmlDeviceGetUtilizationRates(gpu).gpu,
            "memory_gib": lambda gpu: nvml.nvmlDeviceGetMemoryInfo(gpu).used / 2**30,
            "temperature_c": lambda gpu: nvml.nvmlDeviceGetTemperature(gpu, nvml.NVML_TEMPERATURE_GPU),
            "power_w": lambda gpu: nvml.nvmlDeviceGetPowerUsage(gpu) / 1000,
        }
        samples: list[Sample] = [{} for _ in self._handles]
        for sample, handle in zip(samples, self._handles, strict=True):
            for name, read in readers.items():
                with suppress(nvml.NVMLError):
                    sample[name] = float(read(handle))
        return samples


def _visible_indices() -> list[int]:
    """Returns NVML's indices of the GPUs in CUDA_VISIBLE_DEVICES, or an empty list if they cannot be known.

    NVML sees every GPU, and numbers the GPUs as CUDA does only if CUDA_DEVICE_ORDER is PCI_BUS_ID.
    """
    parts = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    same_numbering = os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID" and all(map(str.isdecimal, parts))
    return list(map(int, parts)) if same_numbering else []


class _Amd:
    cuda_version: tuple[int, int] | None = None
    names: list[str] = []

    def sample(self) -> list[Sample]:
        command = ["rocm-smi", "--showuse", "--showmeminfo", "vram", "--showtemp", "--showpower", "--json"]
        with suppress(OSError, subprocess.SubprocessError, ValueError):
            text = subprocess.run(command, capture_output=True, text=True, timeout=20).stdout
            # rocm-smi may print warnings before the JSON.
            cards, _ = json.JSONDecoder().raw_decode(text, text.index("{"))
            return [_rocm_sample(fields) for name, fields in cards.items() if name.startswith("card")]
        return []


def _rocm_sample(fields: Mapping[str, str]) -> Sample:
    sample: Sample = {}
    for name, (pattern, scale) in _ROCM_FIELDS.items():
        for label, value in fields.items():
            with suppress(ValueError):  # rocm-smi gives "N/A" for a value that it lacks.
                if re.match(pattern, label):
                    sample.setdefault(name, float(value) * scale)
    return sample


def find_gpus() -> Gpus | None:
    with suppress(ImportError):
        import pynvml

        with suppress(pynvml.NVMLError):
            return _Nvidia(pynvml)
    return _Amd() if shutil.which("rocm-smi") else None


class IdleGpuDetector:
    """Averages the GPUs' utilisation over the last few minutes, to warn when they are mostly idle."""

    def __init__(self) -> None:
        self._percents: deque[float] = deque(maxlen=_IDLE_WINDOW_SAMPLES)

    def add(self, samples: Sequence[Sample], in_use: int) -> str | None:
        """Adds one sample of each GPU for a job that trains on `in_use` of them. Returns a warning if one is due."""
        percents = sorted(sample["utilization_percent"] for sample in samples if "utilization_percent" in sample)
        # Samples count only from the first use of a GPU, since a script may download for long before it computes.
        if percents and (self._percents or percents[-1]):
            self._percents.append(fmean(percents[-in_use:]))
        if len(self._percents) < _IDLE_WINDOW_SAMPLES or fmean(self._percents) >= _IDLE_PERCENT:
            return None
        return (
            f"The GPUs were busy only {fmean(self._percents):.0f}% of the last {_IDLE_WINDOW_SAMPLES // 60} minutes: "
            "they mostly wait for data or for the CPU. Faster loading, a larger batch or a cheaper GPU would cost less."
        )
