"""Checkpoints as the store holds them: committing, finding, checking and removing them. Needs no torch."""

from orchestrator.runs.checkpoints.catalog import Found, latest_step, list_checkpoints, survey
from orchestrator.runs.checkpoints.cleanup import Leftover, leftovers, remove
from orchestrator.runs.checkpoints.integrity import verify
from orchestrator.runs.checkpoints.manifest import Damaged, Manifest
from orchestrator.runs.checkpoints.own_files import commit_folder, download_folder, restore_folder
from orchestrator.runs.checkpoints.recovery import NoUsableCheckpoint

__all__ = [
    "Damaged",
    "Found",
    "Leftover",
    "Manifest",
    "NoUsableCheckpoint",
    "commit_folder",
    "download_folder",
    "latest_step",
    "leftovers",
    "list_checkpoints",
    "remove",
    "restore_folder",
    "retain",
    "survey",
    "verify",
]
