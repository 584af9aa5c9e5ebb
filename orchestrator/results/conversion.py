"""Works out what converting a checkpoint needs, whether this computer has it, and the run that does it elsewhere."""

import hashlib
import json
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orchestrator.checkpoints.integrity import read_file
from orchestrator.checkpoints.manifest import Manifest
from orchestrator.files import hub
from orchestrator.launch.inference import InferenceRequest, plan_inference, source_of
from orchestrator.launch.options import LaunchOptions
from orchestrator.launch.prepare import LaunchPlan
from orchestrator.lineage.results import RunResult
from orchestrator.messages.errors import OrchError
from orchestrator.messages.units import size
from orchestrator.models import footprint
from orchestrator.models.config import parse_settings
from orchestrator.models.download import cache_folder, received_bytes
from orchestrator.models.export_formats import GGUF_BITS, ExportFormat
from orchestrator.models.sizing import read_architecture
from orchestrator.runs.jobs.base import CpuWork
from orchestrator.runs.jobs.inference import ExportJob
from orchestrator.runs.records.spec import RunSpec
from orchestrator.storage.base import Store
from orchestrator.system import resources

_PROCESS_BYTES = 2**30
# One core takes about this long for a billion parameters: to merge and check them, and then to do so for GGUF.
_MERGE_CORE_S, _GGUF_CORE_S = 100.0, 500.0
_BUILD_CORE_S = 700.0  # This is for building llama.cpp.


def stored_blueprint(store: Store, manifest: Manifest) -> dict[str, Any]:
    """Returns what a checkpoint records of its model, such as its `config` and its `precision`."""
    (extra,) = (read_file(store, manifest, file) for file in manifest.files if file.name == "extra.json")
    blueprint: dict[str, Any] = json.loads(json.loads(extra)["blueprint"])
    # The config is parsed again, since the first release stored infinity undecoded.
    return blueprint | {"config": parse_settings(json.dumps(blueprint["config"]).encode(), "the checkpoint")}


@dataclass(frozen=True)
class Conversion:
    """The export of one checkpoint as a whole model."""

    spec: RunSpec
    step: int
    export_format: ExportFormat
    work: CpuWork
    base_bytes: int  # The conversion reads this much of the run's base model.

    @classmethod
    def of(cls, spec: RunSpec, step: int, export_format: ExportFormat, blueprint: dict[str, Any]) -> "Conversion":
        model, training = read_architecture(blueprint["config"], spec.name), spec.recipe.training
        whole_bytes = model.params * (4 if blueprint["precision"] == "fp32" else 2)
        bits = GGUF_BITS.get(export_format.weight_type, 0.0)
        output_bytes = round(model.params * bits / 8) or whole_bytes
        # The check holds the embeddings and some layers, both in 16 bits and in fp32. Writing holds a shard instead.
        checked_params = min(model.body_params, max(footprint.CHECKED_BYTES // 2, model.body_params // model.layers))
        ram_bytes = 6 * model.non_layer_params + max(6 * checked_params, min(whole_bytes, footprint.EXPORT_SHARD_BYTES))
        reads_base = training.adapter or (bits and not training.from_scratch)
        base_bytes, trained_bytes = 2 * model.params * bool(reads_base), 4 * model.params * (not training.adapter)
        work = CpuWork(
            core_s=model.params / 1e9 * (_MERGE_CORE_S + _GGUF_CORE_S * bool(bits)) + _BUILD_CORE_S * bool(bits),
            download_bytes=base_bytes + trained_bytes,
            stored_bytes=trained_bytes + base_bytes * (not _is_on_hub(spec)),
            ram_bytes=_PROCESS_BYTES + max(ram_bytes, output_bytes * bool(bits)),
            # A GGUF file is made from the whole model, by way of an unquantised file.
            scratch_bytes=whole_bytes + max(whole_bytes, output_bytes) * bool(bits),
            output_bytes=output_bytes,
        )
        return cls(spec, step, export_format, work, base_bytes)

    @property
    def run(self) -> str:
        """The name of the run that converts it elsewhere. A repeated command finds that run again."""
        identity = f"{self.spec.run_uid}/{self.step}/{self.export_format.full_name}"
        return f"{self.spec.name[:48]}-export-{hashlib.sha256(identity.encode()).hexdigest()[:6]}"

    def shortage(self, folder: Path) -> str:
        """Returns what this computer lacks to convert the model into `folder`, or "" if it lacks nothing."""
        if (ram_bytes := resources.total_bytes()) < self.work.ram_bytes:
            return f"about {size(self.work.ram_bytes)} of RAM, and this computer has {size(ram_bytes)}"
        model, needed = str(self.spec.recipe.model), {folder: self.work.scratch_bytes}
        if _is_on_hub(self.spec):
            needed[cache_folder(model)] = max(0, self.base_bytes - received_bytes(model))
        elif "model" in self.spec.uploads or not Path(model).is_dir():
            needed[folder] += self.base_bytes
        disks = {place: _nearest_existing(place) for place in needed}
        for place, existing in disks.items():
            n_bytes = sum(needed[other] for other in needed if disks[other].stat().st_dev == existing.stat().st_dev)
            if (free_bytes := shutil.disk_usage(existing).free) < n_bytes:
                return f"about {size(n_bytes)} on the disk of {place}, which has {size(free_bytes)} free"
        return ""

    def require_room_for_result(self, folder: Path) -> None:
        """Raises OrchError unless the disk of `folder` holds what a rented machine would make."""
        if (free_bytes := shutil.disk_usage(_nearest_existing(folder)).free) < self.work.output_bytes:
            raise OrchError(
                f"The export takes about {size(self.work.output_bytes)}, and the disk of {folder} has "
                f"{size(free_bytes)} free. The run is safely stored. Make room there, or name another folder."
            )

    def plan(self, store: Store, options: LaunchOptions, sets: Sequence[str]) -> LaunchPlan:
        result = RunResult(self.spec, self.step, None)
        job = ExportJob(model=source_of(result), format_name=self.export_format.full_name, work=self.work)
        request = InferenceRequest(
            job, 1.0, {"format": job.format_name}, name=self.run, needs_base=bool(self.base_bytes)
        )
        return plan_inference(store, result, request, options, sets)


def _is_on_hub(spec: RunSpec) -> bool:
    return "model" not in spec.uploads and not spec.recipe.start.weights and hub.is_hub_id(str(spec.recipe.model))


def _nearest_existing(path: Path) -> Path:
    return next(ancestor for ancestor in (path.absolute(), *path.absolute().parents) if ancestor.exists())
