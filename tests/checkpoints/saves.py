"""Small checkpoints of files, and ways to damage any checkpoint."""

import tempfile
from pathlib import Path

from orchestrator.checkpoints.catalog import inspect_checkpoints
from orchestrator.checkpoints.retention import Retention
from orchestrator.checkpoints.script_files import commit_folder
from orchestrator.runs.records.layout import attempt_id, attempt_number

RUN = "run"
FIRST, SECOND, THIRD = (attempt_id(number, "abcdef") for number in (1, 2, 3))


def content(step):
    return {"weights.bin": f"weights of step {step}".encode() * 100, "state/manifest.json": b"{}", "empty": b""}


def save(store, attempt, step, keep=9, keep_every_steps=None, retention=None, **options):
    retention = retention or Retention(store, RUN, attempt, keep, keep_every_steps)
    with tempfile.TemporaryDirectory() as folder:
        for name, data in content(step).items():
            Path(folder, name).parent.mkdir(exist_ok=True)
            Path(folder, name).write_bytes(data)
        return commit_folder(store, RUN, attempt, step, Path(folder), retention, **options)


def files_in(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def held(store):
    return [(attempt_number(found.location.attempt), found.location.step) for found in inspect_checkpoints(store, RUN)]


def flip(store, key):
    data = bytearray(store.get(key))
    data[len(data) // 2] ^= 1
    store.put(key, bytes(data))


def truncate(store, key):
    store.put(key, store.get(key)[:-1])


def lose(store, key):
    store.delete([key])


DAMAGE = [flip, truncate, lose]


def largest(manifest):
    return manifest.key(max(manifest.files, key=lambda file: file.size).name)
