"""Provides small checkpoints of script files, and ways to damage any checkpoint."""

import tempfile
from pathlib import Path

from orchestrator.checkpoints.catalog import inspect_checkpoints
from orchestrator.checkpoints.retention import Retention
from orchestrator.checkpoints.script_files import commit_folder
from orchestrator.runs.records.layout import attempt_id, attempt_number

RUN = "run"
FIRST, SECOND, THIRD = (attempt_id(number, "abcdef") for number in (1, 2, 3))


def content(step):
    """Returns the files of the checkpoint of `step`, by name."""
    return {"weights.bin": f"weights of step {step}".encode() * 100, "state/manifest.json": b"{}", "empty": b""}


def save(store, attempt, step, keep=9, keep_every_steps=None, retention=None, **options):
    """Commits a checkpoint that holds `content(step)`, and returns its manifest."""
    retention = retention or Retention(store, RUN, attempt, keep, keep_every_steps)
    with tempfile.TemporaryDirectory() as folder:
        for name, data in content(step).items():
            Path(folder, name).parent.mkdir(exist_ok=True)
            Path(folder, name).write_bytes(data)
        return commit_folder(store, RUN, attempt, step, Path(folder), retention, **options)


def files_in(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def attempts_and_steps(store):
    """Returns the attempt number and the step of every checkpoint in the store."""
    return [
        (attempt_number(checkpoint.location.attempt), checkpoint.location.step)
        for checkpoint in inspect_checkpoints(store, RUN)
    ]


def flip_bit(store, key):
    """Flips one bit in the middle of the stored object."""
    data = bytearray(store.get(key))
    data[len(data) // 2] ^= 1
    store.put(key, bytes(data))


def truncate(store, key):
    store.put(key, store.get(key)[:-1])


def lose(store, key):
    store.delete([key])


DAMAGE = [flip_bit, truncate, lose]


def largest_file_key(manifest):
    """Returns the store key of the checkpoint's largest file."""
    return manifest.key(max(manifest.files, key=lambda file: file.size).name)
