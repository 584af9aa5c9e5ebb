"""Make a run's start, or its result, a folder on this machine. That may take converting a checkpoint, or a merge."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from safetensors.torch import load_file

from orchestrator.checkpoints.catalog import choose_checkpoint
from orchestrator.checkpoints.manifest import Manifest
from orchestrator.data.reader import Packed, PackedData
from orchestrator.files import bucket_models, hub
from orchestrator.lineage import adapters
from orchestrator.lineage.dependants import Dependency, parent_of
from orchestrator.lineage.export_formats import ExportFormat, default_format
from orchestrator.lineage.results import check_bucket_base_unchanged, check_local_base_unchanged, find_result, is_result
from orchestrator.messages.errors import OrchError
from orchestrator.models.config import parse_settings, read_config
from orchestrator.recipe.values import named_run
from orchestrator.runs.records.spec import RunSpec
from orchestrator.storage.base import Store
from orchestrator.storage.folder_sync import CHECKSUMS, checksums_match, folder_bytes, get_folder
from orchestrator.storage.open import open_store
from orchestrator.system.threads import in_parallel
from trainers.checkpoint.reader import read_extra, read_tensors
from trainers.export.blueprint import Blueprint, Origin
from trainers.export.folder import write_checked, write_in_format
from trainers.export.formats.model import needs_base
from trainers.runtime.store_cache import filled_once
from trainers.train.adapters import own_tensors
from trainers.train.base import base_of, with_files
from trainers.train.engine import WEIGHTS

_SAMPLE_SEQUENCES = 64


@dataclass(frozen=True)
class RunFolders:
    """Each is made once in `scratch`, however many processes ask. `downloaded` is told the bytes."""

    store: Store
    spec: RunSpec
    scratch: Path
    downloaded: Callable[[int], None] = lambda n_bytes: None

    def base(self) -> str:
        """The whole model that the run trains, or adapts. A hub's files are downloaded as they are read."""
        where = self._unmerged_base()
        if not self.spec.recipe.merges_adapter:
            return where
        return str(filled_once(self.scratch / "merged-base", lambda folder: self._merge(where, folder)))

    def first_adapter(self) -> Path | None:
        """The one that the run goes on from."""
        location = self.spec.recipe.start.adapter
        if "adapter" in self.spec.uploads:
            return self._upload("adapter")
        if location and (named := named_run(location)):
            return self._of(*named)
        return self._from_bucket(location, "first-adapter", [adapters.CONFIG, adapters.WEIGHTS]) if location else None

    def result(self, step: int | None, *, whole: bool = False) -> Path:
        """As `orch export` would write it."""
        found, training = find_result(self.store, self.spec.name, step), self.spec.recipe.training
        export_format = default_format(training, merge=whole)
        is_merged = export_format.needs_merge(training)

        def fill(folder: Path) -> None:
            if found.folder and export_format.can_copy_output(training):
                self.downloaded(get_folder(self.store, found.folder, folder))
                _check_sums(folder, f"The result of {self.spec.name}")
            else:
                self.convert(choose_checkpoint(self.store, self.spec.name, found.step), folder, export_format)
                self.downloaded(0 if is_merged else folder_bytes(folder))

        return filled_once(self.scratch / f"result-{found.step}{'-merged' * is_merged}", fill)

    def convert(self, manifest: Manifest, folder: Path, export_format: ExportFormat) -> str:
        """Returns what the export's check covered."""
        spec, recipe = self.spec, self.spec.recipe
        blueprint = Blueprint.from_json(read_extra(self.store, manifest)["blueprint"])
        weights = ((name.removeprefix(WEIGHTS), t) for name, t in read_tensors(self.store, manifest, WEIGHTS))
        # The first release did not decode the way that transformers writes infinity.
        base = base_of(parse_settings(json.dumps(blueprint.config).encode(), spec.name), recipe, spec.setup)
        is_random = spec.smoke or recipe.training.from_scratch
        assert spec.data
        origin = Origin(recipe, blueprint, base, self.tokenizer_files(), spec.data.stop_tokens, is_random)
        if needs_merge := export_format.needs_merge(recipe.training):
            origin = replace(origin, sample=self._first_sequences())
        if not is_random and (needs_merge if recipe.training.adapter else needs_base(origin)):
            check_local_base_unchanged(spec)
            origin = replace(origin, base=with_files(base, self.base(), recipe.revision))
        return write_in_format(folder, origin, weights, export_format)

    def tokenizer_files(self) -> dict[str, bytes]:
        assert self.spec.data
        return PackedData(self.store, self.spec.data, self.scratch / "data").tokenizer_files()

    def _first_sequences(self) -> list[Packed]:
        """Returns only sequences that were trained."""
        spec = self.spec
        assert spec.data
        count = min(_SAMPLE_SEQUENCES, spec.data.sequences, (spec.total_steps or 1) * spec.recipe.batch_size)
        return PackedData(self.store, spec.data, self.scratch / "data").batch(1, count, spec.recipe.train.seed)

    def _unmerged_base(self) -> str:
        recipe, model = self.spec.recipe, str(self.spec.recipe.model)
        if named := named_run(recipe.start.weights):
            return str(self._of(*named))
        if "model" in self.spec.uploads:
            return str(self._upload("model"))
        if not bucket_models.in_bucket(model):
            return model
        check_bucket_base_unchanged(self.store, self.spec)
        names = hub.needed_files(model, weights=not recipe.training.from_scratch)
        return str(self._from_bucket(model, "base", names))

    def _of(self, run: str, step: int | None) -> Path:
        spec, parent = find_result(self.store, run, step).spec, parent_of(self.spec)
        if not (parent if parent and parent.run == run else Dependency(run, None)).is_of(spec, self.spec):
            raise OrchError(f"{self.spec.name} starts from {run}, which was deleted. The run of that name is another.")
        return replace(self, spec=spec, scratch=self.scratch / f"run-{run}").result(step)

    def _upload(self, kind: str) -> Path:
        prefix = self.spec.uploads[kind]
        return filled_once(
            self.scratch / "uploads" / kind, lambda to: self.downloaded(get_folder(self.store, prefix, to))
        )

    def _from_bucket(self, location: str, name: str, files: list[str]) -> Path:
        def fill(folder: Path) -> None:
            is_ours = is_result(self.store, location)
            source = open_store(location, self.spec.recipe.checkpoint.max_unsaved_minutes * 60)
            in_parallel(
                lambda file: source.get_file(file, folder / file), bucket_models.entries(location) if is_ours else files
            )
            self.downloaded(folder_bytes(folder))
            if is_ours:
                _check_sums(folder, location)

        return filled_once(self.scratch / name, fill)

    def _merge(self, where: str, folder: Path) -> None:
        recipe, adapter = self.spec.recipe.model_copy(update={"method": "lora"}), self.first_adapter()
        assert adapter
        base = with_files(base_of(read_config(where, recipe.revision), recipe, self.spec.setup), where, recipe.revision)
        size, tokens = base.config().get_text_config().vocab_size, sorted(recipe.start.tokens)
        rows, vocabulary = tuple(token for token in tokens if token < size), max(tokens, default=0) + 1
        setup = base.setup.replace(rows=rows, fresh_rows=(), vocabulary=vocabulary if vocabulary > size else 0)
        base = replace(base, setup=setup)
        origin = Origin(recipe, Blueprint.of(base, base.saved_precision()), base, self.tokenizer_files())
        weights = own_tensors(load_file(adapter / adapters.WEIGHTS), base, recipe)
        write_checked(folder, origin, weights.items(), merge=True)


def _check_sums(folder: Path, name: str) -> None:
    if not checksums_match(folder):
        raise OrchError(f"{name} is damaged in the store: its files do not match their {CHECKSUMS}.")
