"""Turns a checkpoint into a checked model folder."""

import tempfile
from pathlib import Path

from orchestrator.checkpoints.manifest import Manifest
from orchestrator.lineage.export_formats import default_format, format_named
from orchestrator.runs.records.spec import RunSpec
from orchestrator.storage.base import Store
from trainers.export.run_folders import RunFolders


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
        return RunFolders(store, spec, Path(scratch)).convert(manifest, folder, export_format)
