"""Puts a run's starting weights, its result or a checkpoint in a model folder, converting or merging as needed."""

import json
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from safetensors.torch import load_file

from orchestrator.checkpoints.catalog import choose_checkpoint
from orchestrator.checkpoints.manifest import Manifest
from orchestrator.data.prepared.reader import PackedData, PackedSequence
from orchestrator.evaluation.samples import learnt_sequences
from orchestrator.files import bucket
from orchestrator.lineage import adapters
from orchestrator.lineage.dependants import Dependency, parent_of
from orchestrator.lineage.results import check_bucket_base_unchanged, check_local_base_unchanged, find_result, is_result
from orchestrator.messages.errors import OrchError
from orchestrator.models.config import parse_settings, read_config
from orchestrator.models.export_formats import ExportFormat, MadeFrom, default_format, format_named
from orchestrator.models.files import needed_file_names
from orchestrator.models.parts import is_tower
from orchestrator.recipe.values import parse_run_location
from orchestrator.runs.records.spec import RunSpec
from orchestrator.storage.base import Store
from orchestrator.storage.folder_sync import CHECKSUMS, checksums_match, folder_bytes, get_folder
from orchestrator.storage.open import open_store
from orchestrator.system.threads import in_parallel
from trainers.checkpoint.reader import read_extra, read_tensors
from trainers.export.blueprint import Blueprint, Origin
from trainers.export.folder import Weights, write_checked, write_in_format
from trainers.export.formats.model import needs_base
from trainers.runtime.store_cache import fill_once
from trainers.session.link import report_download
from trainers.train.modeling.adapters import starting_adapter_tensors
from trainers.train.modeling.base import base_with_random_weights, with_saved_weights
from trainers.train.parallel.engine import WEIGHTS_PREFIX

_SAMPLE_SEQUENCES = 64


@dataclass(frozen=True)
class RunFolders:
    """Makes a run's model folders in `scratch`, each only once however many processes ask for it.

    `downloaded` is called with the bytes of each download from the store.
    """

    store: Store
    spec: RunSpec
    scratch: Path
    downloaded: Callable[[int], None] = lambda n_bytes: None

    def base(self) -> str:
        """Returns the location of the whole model that the run trains or adapts.

        This may be a hub id, whose files are downloaded only as they are read.
        """
        location = self._unmerged_base()
        if not self.spec.recipe.merges_adapter:
            return location
        return str(fill_once(self.scratch / "merged-base", lambda folder: self._merge_first_adapter(location, folder)))

    def first_adapter(self) -> Path | None:
        """Returns the folder of the adapter that the run starts from, if it has one."""
        location = self.spec.recipe.start.adapter
        if "adapter" in self.spec.uploads:
            return self._uploaded_folder("adapter")
        if location and (named := parse_run_location(location)):
            return self._result_of(*named)
        return self._from_bucket(location, "first-adapter", [adapters.CONFIG, adapters.WEIGHTS]) if location else None

    def result(self, step: int | None, *, whole: bool = False) -> Path:
        """Returns the run's result as `orch export` would write it.

        With `whole`, an adapter is merged into its base.
        """
        result, training = find_result(self.store, self.spec.name, step), self.spec.recipe.training
        export_format = default_format(training, merge=whole)
        is_merged = export_format.needs_merge(training)

        def fill(folder: Path) -> None:
            if result.folder and export_format.can_copy_output(training):
                self.downloaded(get_folder(self.store, result.folder, folder))
                _check_sums(folder, f"The result of {self.spec.name}")
            else:
                self.convert(choose_checkpoint(self.store, self.spec.name, result.step), folder, export_format)

        return fill_once(self.scratch / f"result-{result.step}{'-merged' * is_merged}", fill)

    def convert(self, manifest: Manifest, folder: Path, export_format: ExportFormat) -> str:
        """Writes a checkpoint as a model folder, and returns a sentence that says what the export's check covered."""
        spec, recipe = self.spec, self.spec.recipe
        blueprint = Blueprint.from_json(read_extra(self.store, manifest)["blueprint"])
        # The config is parsed again, since the first release stored infinity undecoded, as transformers writes it.
        base = base_with_random_weights(
            parse_settings(json.dumps(blueprint.config).encode(), spec.name), recipe, spec.setup
        )
        is_random = spec.smoke or recipe.training.from_scratch
        assert spec.data
        origin = Origin(recipe, blueprint, base, self.tokenizer_files(), spec.data.stop_tokens, is_random)
        if export_format.made_from is MadeFrom.WHOLE_MODEL:
            origin = replace(origin, sample=self.learnt_sample(manifest.step))
        is_quantised = bool(export_format.weight_type)  # Its loss is compared with the gain over the base.
        if is_quantised and not recipe.training.objective.samples_answers:  # Held-out prompts have no answers.
            held_out = self._data.eval(0, _SAMPLE_SEQUENCES)
            origin = replace(origin, held_out=learnt_sequences(self.store, spec, manifest.step, held_out))
        needs_merge = export_format.needs_merge(recipe.training)
        if not is_random and (needs_merge if recipe.training.adapter else is_quantised or needs_base(origin)):
            check_local_base_unchanged(spec)
            origin = replace(origin, base=with_saved_weights(base, self.base(), recipe.revision))
        return write_in_format(folder, origin, self._weights_in(manifest), export_format)

    def _weights_in(self, manifest: Manifest) -> Weights:
        for name, tensor in read_tensors(self.store, manifest, WEIGHTS_PREFIX):
            self.downloaded(tensor.nbytes)
            yield name.removeprefix(WEIGHTS_PREFIX), tensor

    def tokenizer_files(self) -> dict[str, bytes]:
        return self._data.tokenizer_files()

    def learnt_sample(self, step: int | None) -> list[PackedSequence]:
        """Returns sequences that the run made likelier, from the first that it trained on or from its own answers."""
        spec = self.spec
        assert spec.data
        count = min(_SAMPLE_SEQUENCES, spec.data.sequences, (spec.total_steps or 1) * spec.recipe.batch_size)
        return learnt_sequences(self.store, spec, step, self._data.batch(1, count, spec.recipe.train.seed))

    @cached_property
    def _data(self) -> PackedData:
        assert self.spec.data
        return PackedData(self.store, self.spec.data, self.scratch / "data")

    def _unmerged_base(self) -> str:
        recipe, model = self.spec.recipe, str(self.spec.recipe.model)
        if named := parse_run_location(recipe.start.weights):
            return str(self._result_of(*named))
        if "model" in self.spec.uploads:
            return str(self._uploaded_folder("model"))
        if not bucket.in_bucket(model):
            return model
        check_bucket_base_unchanged(self.store, self.spec)
        names = needed_file_names(model, weights=not recipe.training.from_scratch)
        return str(self._from_bucket(model, "base", names))

    def _result_of(self, run: str, step: int | None) -> Path:
        """Returns the result of another run, which this run starts from."""
        spec, parent = find_result(self.store, run, step).spec, parent_of(self.spec)
        if not (parent if parent and parent.run == run else Dependency(run, None)).refers_to(spec, self.spec):
            raise OrchError(f"{self.spec.name} starts from {run}, which was deleted. The run of that name is another.")
        return replace(self, spec=spec, scratch=self.scratch / f"run-{run}").result(step)

    def _uploaded_folder(self, kind: str) -> Path:
        """Downloads the folder of this kind that was uploaded at the launch."""
        prefix = self.spec.uploads[kind]
        return fill_once(
            self.scratch / "uploads" / kind, lambda folder: self.downloaded(get_folder(self.store, prefix, folder))
        )

    def _from_bucket(self, location: str, name: str, files: list[str]) -> Path:
        """Downloads the given files from a bucket.

        A run's output is downloaded whole, and its checksums are checked.
        """

        def fill(folder: Path) -> None:
            is_run_output = is_result(self.store, location)
            source = open_store(location, self.spec.recipe.checkpoint.max_unsaved_minutes * 60)
            in_parallel(
                lambda file: source.get_file(file, folder / file),
                bucket.model_entries(location) if is_run_output else files,
            )
            self.downloaded(folder_bytes(folder))
            if is_run_output:
                _check_sums(folder, location)

        return fill_once(self.scratch / name, fill)

    def _merge_first_adapter(self, base_location: str, folder: Path) -> None:
        """Writes the base with the run's starting adapter merged into it."""
        recipe, adapter = self.spec.recipe.model_copy(update={"method": "lora"}), self.first_adapter()
        assert adapter
        saved = load_file(adapter / adapters.WEIGHTS)
        recipe = recipe.changed("train", freeze_vision_tower=not any(map(is_tower, saved)))
        base = with_saved_weights(
            base_with_random_weights(read_config(base_location, recipe.revision), recipe, self.spec.setup),
            base_location,
            recipe.revision,
        )
        base_vocabulary, tokens = base.config().get_text_config().vocab_size, sorted(recipe.start.tokens)
        rows, vocabulary = tuple(token for token in tokens if token < base_vocabulary), max(tokens, default=0) + 1
        setup = base.setup.replace(
            rows=rows, fresh_rows=(), vocabulary=vocabulary if vocabulary > base_vocabulary else 0
        )
        base = replace(base, setup=setup)
        origin = Origin(recipe, Blueprint.of(base, base.saved_precision()), base, self.tokenizer_files())
        weights = starting_adapter_tensors(saved, base, recipe)
        write_checked(folder, origin, weights.items(), merge=True)


def _check_sums(folder: Path, name: str) -> None:
    if not checksums_match(folder):
        raise OrchError(f"{name} is damaged in the store: its files do not match their {CHECKSUMS}.")


def export_checkpoint(
    store: Store,
    spec: RunSpec,
    manifest: Manifest,
    folder: Path,
    *,
    merge: bool = False,
    format_name: str | None = None,
) -> str:
    """Writes the named format, or else the run's default, and returns a sentence that says what the check covered."""
    export_format = format_named(format_name) if format_name else default_format(spec.recipe.training, merge=merge)
    # The scratch folder is beside the result, since a base model can be too large for the system's temporary folder.
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        return RunFolders(store, spec, Path(scratch), report_download).convert(manifest, folder, export_format)
