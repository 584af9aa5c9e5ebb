"""`python -m trainers.export`: turns a checkpoint into a model folder, on a CPU.

`orch export` starts it, on the same computer or as the job of a rented machine.
"""

import argparse
import errno
import os
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import transformers

from orchestrator.checkpoints.catalog import choose_checkpoint
from orchestrator.checkpoints.manifest import Damaged
from orchestrator.files.hub import DownloadDiskFull
from orchestrator.messages.errors import OrchError
from orchestrator.runs.journal import load_spec
from orchestrator.storage.open import open_store
from orchestrator.storage.retrying import RetryingStore
from orchestrator.system.threads import start_thread
from trainers.export.run_folders import export_checkpoint
from trainers.session.link import current_attempt

_STORE_RETRY_TIMEOUT_S = 600.0


def _full_disk_errno(error: BaseException | None) -> int | None:
    """Returns the errno if the error, or one of its causes, means that the export's disk is full.

    The text is searched because safetensors gives no errno, and the causes because the export's check wraps errors.
    """
    # A failed download filled the disk of the hub's cache, which need not be the export's disk.
    while error and not isinstance(error, DownloadDiskFull):
        for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            if os.strerror(code) in str(error):
                return code
        error = error.__cause__
    return None


def _exit_with_parent(parent_pid: int) -> None:
    """Ends this process once its parent is gone, so that it cannot write into the folder of a later export."""
    while os.getppid() == parent_pid:
        time.sleep(0.2)
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            child.kill()
    os._exit(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--store", required=True)
    parser.add_argument("--run", required=True)
    parser.add_argument("--step", required=True, type=int)
    parser.add_argument("--into", type=Path, default=os.environ.get("ORCH_OUTPUT_DIR"))
    parser.add_argument("--format", required=True, help="A name in EXPORT_FORMATS.")
    parser.add_argument("--parent", type=int, default=os.getppid(), help="The process with which this one ends.")
    args = parser.parse_args()
    start_thread(_exit_with_parent, args.parent)
    transformers.logging.disable_progress_bar()
    try:
        store = open_store(args.store)
        if current_attempt():  # A rented machine waits for its store, since nobody is there to try again.
            store = RetryingStore(store, _STORE_RETRY_TIMEOUT_S, lambda error: print(error, flush=True))
        manifest = choose_checkpoint(store, args.run, args.step)
        spec = load_spec(store, args.run)
        print(export_checkpoint(store, spec, manifest, args.into, format_name=args.format))
    except Damaged as error:
        sys.exit(f"The checkpoint of step {args.step} is damaged: {error}. See: orch checkpoints {args.run} --verify")
    except Exception as error:
        if code := _full_disk_errno(error):
            sys.exit(code)  # `orch export` reads this exit status as an errno.
        if not isinstance(error, OrchError | OSError):
            raise
        sys.exit(" ".join(str(error).split()))  # `orch export` shows only the last line of stderr.


if __name__ == "__main__":
    main()
