"""`python -m trainers.export`: turn a checkpoint into a model folder, on a CPU. `orch export` starts it."""

import argparse
import errno
import os
import sys
import time
from pathlib import Path

import transformers

from orchestrator.checkpoints.catalog import choose_checkpoint
from orchestrator.checkpoints.manifest import Damaged
from orchestrator.messages.errors import OrchError
from orchestrator.runs.journal import load_spec
from orchestrator.storage.open import open_store
from orchestrator.system.threads import start_thread
from trainers.export.convert import export_checkpoint


def _lack_of_room(error: BaseException | None) -> int | None:
    """Returns the errno if the export's disk is full. safetensors gives only its text, and checks wrap their causes."""
    while error and not str(error).startswith("The disk is too full to download"):  # That is the hub's cache.
        for number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            if os.strerror(number) in str(error):
                return number
        error = error.__cause__
    return None


def _end_with(parent: int) -> None:
    """If `orch export` is killed, this process must not go on writing in the folder of the next export."""
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--store", required=True)
    parser.add_argument("--run", required=True)
    parser.add_argument("--step", required=True, type=int)
    parser.add_argument("--into", required=True, type=Path)
    parser.add_argument("--merge", action="store_true")
    parser.add_argument("--format", help="A name in EXPORT_FORMATS. It overrides --merge.")
    parser.add_argument("--parent", type=int, default=os.getppid(), help="The process with which this one ends.")
    args = parser.parse_args()
    start_thread(_end_with, args.parent)
    transformers.logging.disable_progress_bar()
    try:
        store = open_store(args.store)
        manifest = choose_checkpoint(store, args.run, args.step)
        spec = load_spec(store, args.run)
        print(export_checkpoint(store, spec, manifest, args.into, merge=args.merge, format_name=args.format))
    except Damaged as error:
        sys.exit(f"The checkpoint of step {args.step} is damaged: {error}. See: orch checkpoints {args.run} --verify")
    except Exception as error:
        if number := _lack_of_room(error):
            sys.exit(number)
        if not isinstance(error, OrchError | OSError):
            raise
        sys.exit(" ".join(str(error).split()))  # The last line is what `orch export` shows.


if __name__ == "__main__":
    main()
