"""Every node of a machine runs this entry point: `python -m trainers.worker --store URL --run NAME --attempt ID`."""

import argparse
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

from orchestrator.messages.errors import OrchError
from orchestrator.recipe.schema import Checkpoint
from orchestrator.runs.jobs.base import ResultKind
from orchestrator.runs.records.identity import RunDeleted, find_spec, may_be_same_run
from orchestrator.runs.records.layout import AttemptKeys
from orchestrator.runs.records.messages import find_attempt_spec
from orchestrator.storage.open import open_store
from orchestrator.storage.retrying import with_retries
from trainers.runtime.fence import Fence, FencedStore
from trainers.worker import settings, store_keys
from trainers.worker.nodes import Nodes
from trainers.worker.preparation import WorkerContext
from trainers.worker.scratch import Scratch
from trainers.worker.worker import Worker

# The first reads use the default timeout, because the recipe has not been read yet.
_FIRST_READ_RETRY_TIMEOUT_S = Checkpoint().max_unsaved_minutes * 60
_HEARTBEAT_RETRY_TIMEOUT_S = 4.0


def read_context(url: str, run: str, attempt_id: str, scratch: Path) -> WorkerContext:
    """Reads the specs of the attempt and its run, and starts following renewals of the bucket keys."""
    store, keys = open_store(url), AttemptKeys(run, attempt_id)
    attempt = with_retries(lambda: find_attempt_spec(store, keys), _FIRST_READ_RETRY_TIMEOUT_S)
    spec = with_retries(lambda: find_spec(store, run), _FIRST_READ_RETRY_TIMEOUT_S)
    if spec is None or not may_be_same_run(attempt.run_uid, spec.run_uid):
        raise RunDeleted(run)
    spec.check_known()
    store_keys.follow_renewals(
        store,
        AttemptKeys(run, attempt.first_id or attempt_id),
        scratch.resolve(),
        prepares_data=spec.job.result is ResultKind.PREPARED_DATA,
    )
    return WorkerContext(
        FencedStore(store, Fence(spec, attempt)), spec, attempt, Nodes.from_env(), Scratch(scratch.resolve())
    )


def run_attempt(url: str, run: str, attempt_id: str, scratch: Path) -> bool:
    """Runs the attempt to its end, and returns whether its outcome was stored."""
    context = read_context(url, run, attempt_id, scratch)
    settings.adopt_recipe_settings(context.spec.recipe.env)
    # At a cluster, the scratch folder has the same path in every allocation, and other nodes may share its disk.
    if context.spec.job.runs_command and not context.capabilities.queued:
        # Runs from earlier releases name the folder after the store's URL, and their checkpoints contain its path.
        identity = context.spec.run_uid if context.spec.stored_at else context.store.url
        context.scratch.claim_checkpoints(identity, run, owned=context.capabilities.owned)
    fence = Fence(context.spec, context.attempt)
    return Worker(context, FencedStore(open_store(url, _HEARTBEAT_RETRY_TIMEOUT_S), fence)).run()


def argument_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m trainers.worker", description=description)
    for name in ("--store", "--run", "--attempt"):
        parser.add_argument(name, required=True)
    return parser


def main() -> int:
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # A shutdown sends SIGHUP, and the job must still save.
    args = argument_parser("Run one attempt on this node.").parse_args()
    given_scratch = os.environ.get("ORCH_SCRATCH")
    scratch = Path(given_scratch or tempfile.mkdtemp(prefix="orch-"))
    try:
        return 0 if run_attempt(args.store, args.run, args.attempt, scratch) else 1
    except OrchError as error:
        print(error, file=sys.stderr)
        return error.exit_code
    finally:
        if not given_scratch:
            shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    os._exit(main())  # A normal exit would wait for downloads that a stop has made pointless.
