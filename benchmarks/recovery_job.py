"""Runs orch's trainer on a stored run with no worker and no supervisor, as the managed job of recovery.py.

Usage: recovery_job.py STORE RUN SCRATCH
"""

import os
import sys
import time
from pathlib import Path

from orchestrator.runs.records import codec
from orchestrator.runs.records.layout import AttemptKeys, RunKeys, attempt_id, attempt_ids
from orchestrator.runs.records.messages import AttemptSpec
from orchestrator.runs.records.spec import RunSpec
from orchestrator.storage.open import open_store
from trainers.session.link import LINK_VARIABLE, Assignment, FileLink
from trainers.train.__main__ import main

if __name__ == "__main__":
    url, run, scratch = sys.argv[1:]
    store, link = open_store(url), FileLink(Path(scratch, "link"))
    spec = codec.read(store, RunKeys(run).spec, RunSpec)
    first = codec.read(store, AttemptKeys(run, attempt_ids(store, run)[0]).spec, AttemptSpec)
    attempt = first.replace(id=attempt_id(int(time.time()), "peer"))  # Its checkpoints outrank all earlier ones.
    link.folder.mkdir(parents=True)
    link.write_assignment(Assignment(store_url=url, spec=spec, attempt=attempt, scratch=Path(scratch)))
    os.environ[LINK_VARIABLE] = str(link.folder)
    main()
