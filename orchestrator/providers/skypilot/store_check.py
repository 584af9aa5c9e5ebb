"""Run on a machine before its job: exit with the reason if the store refuses its instance role."""

import sys
from contextlib import suppress

from orchestrator.runs.records import RunKeys
from orchestrator.runs.store import StoreDenied, StoreError, open_store

REFUSED = "The bucket refuses this machine's role"


def main(url: str, run: str) -> str | None:
    """An outage is let pass: the job waits that out."""
    store, key = open_store(url, 5.0), f"{RunKeys(run).root}machine-check"
    with suppress(StoreError):
        try:
            store.put(key, b"")
            store.delete([key])
        except StoreDenied as error:
            return (
                f"{REFUSED}. Let the role use the bucket, or give the bucket a key of its own in "
                f"ORCH_STORE_ACCESS_KEY_ID and ORCH_STORE_SECRET_ACCESS_KEY. {error}"
            )
    return None


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
