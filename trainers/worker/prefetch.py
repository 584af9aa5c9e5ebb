"""Fetches a job's weights, checkpoint and data while torch is being installed.

It runs as `python -m trainers.worker.prefetch`, with the worker's arguments. It only saves time: the worker and the
trainer fetch whatever it fails to get.
"""

import os
import shutil
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate
from pathlib import Path

import psutil

from orchestrator.checkpoints.catalog import latest_step
from orchestrator.checkpoints.cooldowns import read_cooldown
from orchestrator.checkpoints.manifest import File, Manifest
from orchestrator.checkpoints.recovery import Recovery
from orchestrator.data.prepared.reader import PackedData
from orchestrator.files import hub
from orchestrator.messages.errors import OrchError
from orchestrator.models.download import download_model
from orchestrator.recipe.secrets import job_env
from orchestrator.storage.access import locate_store
from orchestrator.storage.open import open_store
from orchestrator.system.threads import start_thread
from trainers.runtime.store_cache import PrefetchedFiles, download_cache
from trainers.worker import weights_cache
from trainers.worker.__main__ import argument_parser, read_context
from trainers.worker.preparation import WorkerContext, fetch_upload

# Checkpoint files may take this share of the free disk and of the free RAM. What the page cache cannot hold is quicker
# to read from the store.
_MAX_SHARE_OF_FREE = 0.25


def fetch_all(context: WorkerContext) -> None:
    os.environ.update({name: value for name, value in job_env(context.spec.recipe).items() if name.startswith("HF_")})
    threads = [start_thread(fetch_upload, context.store, context, kind) for kind in context.spec.uploads]
    threads += [start_thread(_fetch_weights, context), start_thread(_fetch_checkpoint_and_data, context)]
    parent = os.getppid()
    # The parent process becomes the worker, so this process ends when the worker does.
    while any(thread.is_alive() for thread in threads) and os.getppid() == parent:
        time.sleep(0.1)


def files_for_ranks(manifest: Manifest, ranks: Sequence[int], world_size: int, limit_bytes: float) -> list[File]:
    """Returns the checkpoint files that these ranks are known to read, up to `limit_bytes`.

    A single node reads every file. With several nodes and an unchanged rank count, each rank reads the files that it
    wrote.
    """
    if len(ranks) == world_size:
        files = list(manifest.files)
    else:
        own_prefixes = tuple(f"rank{rank}-" for rank in ranks if manifest.ranks == world_size)
        files = [file for file in manifest.files if file.name.startswith(own_prefixes)]
    return [
        file for file, end in zip(files, accumulate(file.size for file in files), strict=True) if end <= limit_bytes
    ]


def _fetch_weights(context: WorkerContext) -> None:
    spec, store, candidate = context.spec, context.store, context.attempt.candidate
    model, revision, training = spec.recipe.model, spec.recipe.revision, spec.recipe.training
    if not model or "model" in spec.uploads or spec.recipe.start.weights or not hub.is_hub_id(model):
        return
    # A checkpoint of a whole model replaces every weight.
    if spec.smoke or training.from_scratch or (not training.adapter and latest_step(store, spec.name) is not None):
        download_model(model, revision, weights=False)
        return
    near = bool(training.adapter) and weights_cache.is_store_in_region(
        locate_store(open_store(store.url)).kind, candidate
    )
    if near and weights_cache.download_weights(store, spec.name, model, revision):
        return
    download_model(model, revision)
    if near and candidate.offer.spot and not context.nodes.rank:
        weights_cache.upload_weights(store, context.keys, model, revision)


def _fetch_checkpoint_and_data(context: WorkerContext) -> None:
    spec, scratch, per_node = context.spec, context.scratch.root, context.attempt.ranks
    ranks = range(context.nodes.rank * per_node, (context.nodes.rank + 1) * per_node)
    find_cooldown = partial(read_cooldown, context.store, spec)
    manifest = Recovery(context.store, spec.name, None, lambda text: None, find_cooldown).choose()
    step = manifest.step if manifest else 0
    data_threads = [start_thread(_fetch_batch, context, download_cache(scratch, rank), step + 1) for rank in ranks]
    # A standby would pay for a checkpoint that is about to be replaced.
    if manifest and not context.attempt.standby:
        free_bytes = min(shutil.disk_usage(scratch).free, psutil.virtual_memory().available)
        files = files_for_ranks(manifest, ranks, per_node * context.nodes.count, _MAX_SHARE_OF_FREE * free_bytes)
        # The restore has already finished, and has removed the folder of the copies.
        with suppress(FileNotFoundError):
            PrefetchedFiles(scratch).fetch(context.store, manifest, files)
    for thread in data_threads:
        thread.join()


def _fetch_batch(context: WorkerContext, cache: Path, step: int) -> None:
    if info := context.spec.data:
        recipe = context.spec.recipe
        PackedData(context.store, info, cache).batch(step, recipe.batch_size, recipe.train.seed)


if __name__ == "__main__":
    args = argument_parser("Fetch what an attempt will need.").parse_args()
    with suppress(OrchError):  # The worker will meet the same error, and report it.
        fetch_all(read_context(args.store, args.run, args.attempt, Path(os.environ["ORCH_SCRATCH"])))
