"""The detached supervisor's process."""

import argparse
import os
import signal
import time
from collections.abc import Sequence
from pathlib import Path

from tenacity import Retrying, retry_if_exception_type, stop_after_delay, wait_fixed

from orchestrator.messages.notices import Notice
from orchestrator.runs.lease import AlreadySupervised
from orchestrator.runs.status import Status
from orchestrator.storage.base import StoreError
from orchestrator.storage.open import open_store
from orchestrator.supervisor.control import supervise
from orchestrator.system.cache import replace_text
from orchestrator.system.job_shell import JobShell
from orchestrator.system.threads import start_thread

# The launching process holds the lease until it has recorded this machine, which may take this long.
_LEASE_WAIT_S = 300.0


def _log(line: str) -> None:
    print(time.strftime("%F %T"), line, flush=True)


def _observe(status: Status, notices: Sequence[Notice]) -> None:
    """Prints the notices. On a rented machine, also tells the watchdog that the supervisor lives, and its allowance."""
    for notice in notices:
        _log(str(notice))
    own_machine, watchdog = os.environ.get("ORCH_MACHINE"), os.environ.get("ORCH_WATCHDOG_FILE")
    if own_machine and watchdog:
        Path(f"{watchdog}.alive").touch()
        if own_machine in status.state.offers and (expires_at := status.state.machine(own_machine).expires_at):
            replace_text(Path(watchdog), str(int(expires_at)))


def main() -> None:
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # The session that started it may be closed.
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--store", required=True)
    parser.add_argument("--run", required=True)
    arguments = parser.parse_args()
    own_machine = os.environ.get("ORCH_MACHINE")
    job_shell = JobShell(own_machine or "")
    if own_machine:
        from orchestrator.credentials.supervisor_keys import keep_sessions_alive  # boto3 is slow to import.

        start_thread(keep_sessions_alive, _log)
        job_shell.set_job(os.environ, Path.cwd())  # `orch ssh` reaches a worker through the computer that rented it.
    retrying = Retrying(
        retry=retry_if_exception_type((AlreadySupervised, StoreError)),
        stop=stop_after_delay(_LEASE_WAIT_S if own_machine else 0),
        wait=wait_fixed(1),
        reraise=True,
    )
    retrying(supervise, open_store(arguments.store), arguments.run, observer=_observe, own_machine=own_machine)


if __name__ == "__main__":
    main()
