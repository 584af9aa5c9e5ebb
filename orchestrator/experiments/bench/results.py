"""The results of a bench: each machine's speed, how it scales, what the whole job would cost, and GPU samples."""

import csv
import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from orchestrator.messages.errors import OrchError
from orchestrator.planning.history.measurements import machine_kind
from orchestrator.runs.records.offers import Offer
from orchestrator.runs.streams.metrics import GpuSamples


@dataclass(frozen=True)
class BenchResult:
    """What one trial measured."""

    gpu: str  # The name is empty on this computer.
    gpu_count: int
    run: str | None = None
    problem: str = ""  # This says why no speed was measured.
    offer: Offer | None = None  # This is the machine that was measured.
    spent_usd: float = 0.0
    tokens_per_second: float | None = None
    # This is the speed per GPU, relative to the trial with the fewest GPUs of the same type.
    scaling_efficiency: float | None = None
    job_offer: Offer | None = None  # This is the best offer of the same kind of machine for the whole job.
    job_hours: float | None = None
    job_usd: float | None = None
    samples: GpuSamples | None = None
    warm_at: float = 0.0  # Samples before this time belong to the set-up and the warm-up.

    @property
    def usd_per_hour(self) -> float:
        offer = self.job_offer or self.offer
        return offer.usd_per_hour if offer else 0.0

    @property
    def tokens_per_usd(self) -> float | None:
        speed, price = self.tokens_per_second, self.usd_per_hour
        return speed * 3600 / price if speed and price else None

    @property
    def gpu_figures(self) -> dict[str, float | None]:
        """The mean utilisation and power, and the highest memory and temperature, over all GPUs after the warm-up."""
        figures: dict[str, float | None] = {}
        for name in ("utilization_percent", "memory_gib", "temperature_c", "power_w"):
            is_averaged = name in ("utilization_percent", "power_w")
            values = getattr(self.samples, name)[self.samples.at >= self.warm_at] if self.samples else np.empty(0)
            values = values[np.isfinite(values)]
            figures[name] = float(values.mean() if is_averaged else values.max()) if len(values) else None
        return figures

    def to_json(self) -> dict[str, Any]:
        offer = self.job_offer or self.offer
        return {
            "gpu": self.gpu or None,
            "gpu_count": self.gpu_count,
            "run": self.run,
            "error": self.problem or None,
            "provider": offer.provider if offer else None,
            "spot": offer.spot if offer else None,
            "usd_per_hour": self.usd_per_hour if offer else None,
            "tokens_per_second": self.tokens_per_second,
            "scaling_efficiency": self.scaling_efficiency,
            "tokens_per_usd": self.tokens_per_usd,
            "job_hours": self.job_hours,
            "job_usd": self.job_usd,
            "spent_usd": self.spent_usd,
        } | self.gpu_figures


def with_scaling(results: Sequence[BenchResult]) -> list[BenchResult]:
    """Returns the results with their `scaling_efficiency` filled in."""

    def gpu_type(result: BenchResult) -> str:
        return machine_kind(result.offer)[0] if result.offer else result.gpu

    base_speed_per_gpu: dict[str, float] = {}
    for result in sorted(results, key=lambda result: result.gpu_count):
        if result.tokens_per_second:
            base_speed_per_gpu.setdefault(gpu_type(result), result.tokens_per_second / result.gpu_count)
    return [
        replace(
            result,
            scaling_efficiency=result.tokens_per_second / result.gpu_count / base_speed_per_gpu[gpu_type(result)],
        )
        if result.tokens_per_second
        else result
        for result in results
    ]


def write_samples(path: Path, results: Sequence[BenchResult]) -> None:
    """Writes a CSV file with a row for each GPU and second.

    Nothing needs escaping for spreadsheets: the only text is the run's name, which cannot start a formula.
    """
    try:
        with path.open("w", encoding="utf-8", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(["run", *(field.name for field in fields(GpuSamples))])
            for result in results:
                for row in zip(*astuple(result.samples), strict=True) if result.samples else ():
                    writer.writerow([result.run, *("" if math.isnan(value) else f"{value:.13g}" for value in row)])
    except OSError as error:
        raise OrchError(
            f"Cannot write the GPU samples to {path}: {error.strerror}. They are still in the store."
        ) from error
