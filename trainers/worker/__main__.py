"""`python -m trainers.worker --store URL --run NAME --attempt ID`: what every node of a machine runs."""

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
from orchestrator.runs.records.identity import RunDeleted, find_spec, may_be_same
from orchestrator.runs.records.layout import AttemptKeys
from orchestrator.runs.records.messages import find_attempt_spec
from orchestrator.storage.open import open_store
from orchestrator.storage.retrying import with_retries
from trainers.runtime.fence import Fence, FencedStore
from trainers.worker import settings, store_keys
from trainers.worker.nodes import Nodes
from trainers.worker.preparation import Context
from trainers.worker.scratch import Scratch
from trainers.worker.worker import Worker

_FIRST_READ_PATIENCE_S = Checkpoint().max_unsaved_minutes * 60  # The recipe's own is yet to be read.
_HEARTBEAT_PATIENCE_S = 4.0


def read_context(url: str, run: str, attempt_id: str, scratch: Path) -> Context:
    store, keys = open_store(url), AttemptKeys(run, attempt_id)
    attempt = with_retries(lambda: find_attempt_spec(store, keys), _FIRST_READ_PATIENCE_S)
    spec = with_retries(lambda: find_spec(store, run), _FIRST_READ_PATIENCE_S)
    if spec is None or not may_be_same(attempt.run_uid, spec.run_uid):
        raise RunDeleted(run)
    spec.check_known()
    store_keys.follow_renewals(
        store, keys, scratch.resolve(), prepares_data=spec.job.result is ResultKind.PREPARED_DATA
    )
    return Context(
        FencedStore(store, Fence(spec, attempt)), spec, attempt, Nodes.from_env(), Scratch(scratch.resolve())
    )


def work(url: str, run: str, attempt_id: str, scratch: Path) -> bool:
    context = read_context(url, run, attempt_id, scratch)
    settings.adopt(context.spec.recipe.env)
    if context.spec.job.runs_command:
        # Earlier releases named the folder after the store's address, and a run's saves hold its path.
        identity = context.spec.run_uid if context.spec.stored_at else context.store.url
        context.scratch.claim_checkpoints(identity, run, owned=context.capabilities.owned)
    fence = Fence(context.spec, context.attempt)
    return Worker(context, FencedStore(open_store(url, _HEARTBEAT_PATIENCE_S), fence)).run()


def arguments(description: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m trainers.worker", description=description)
    for name in ("--store", "--run", "--attempt"):
        parser.add_argument(name, required=True)
    return parser.parse_args()


def main() -> int:
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # A shutdown sends it, and the job must still save.
    args = arguments("Run one attempt on this node.")
    given = os.environ.get("ORCH_SCRATCH")
    scratch = Path(given or tempfile.mkdtemp(prefix="orch-"))
    try:
        return 0 if work(args.store, args.run, args.attempt, scratch) else 1
    except OrchError as error:
        print(error, file=sys.stderr)
        return error.exit_code
    finally:
        if not given:
            shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    os._exit(main())  # A normal exit would wait for downloads that a stop has made pointless.
