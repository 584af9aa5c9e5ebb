"""Turns a checkpoint into a checked model folder."""

import tempfile
from pathlib import Path

from orchestrator.checkpoints.manifest import Manifest
from orchestrator.runs.records.spec import RunSpec
from orchestrator.storage.base import Store
from trainers.export.run_folders import RunFolders


def export_checkpoint(store: Store, spec: RunSpec, manifest: Manifest, folder: Path, *, merge: bool) -> str:
    """Returns what the export's check covered."""
    # Beside the result: a base model can be larger than the system's temporary folder.
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        return RunFolders(store, spec, Path(scratch)).convert(manifest, folder, merge=merge)
