"""`python -m trainers.prepare`: the command of a run that prepares data. Its steps are files."""

import os
import sys
import tempfile
import time
from pathlib import Path

from orchestrator.data.remote import carry_out, ordered_inputs
from orchestrator.messages.errors import OrchError
from orchestrator.storage.open import open_store
from orchestrator.storage.retrying import RetryingStore
from trainers.session.failures import waiting_warning
from trainers.session.link import LINK_VARIABLE, FileLink, Report

_SAY_EVERY_S = 30.0


class _Reporter:
    def __init__(self, link: FileLink, files: int) -> None:
        self._link, self._steps = link, files + 1  # The last is to pack and store.
        self._kept: int | None = None
        self._said, self._said_at = "", -_SAY_EVERY_S

    def say(self, text: str) -> None:
        if time.monotonic() - self._said_at >= _SAY_EVERY_S or text.split()[0] != self._said:
            self._said, self._said_at = text.split()[0], time.monotonic()
            print(text)
            self._link.send(Report())

    def moved(self, kept: int, uploaded_bytes: int, downloaded_bytes: int) -> None:
        report = Report(uploaded_bytes=uploaded_bytes, downloaded_bytes=downloaded_bytes)
        if self._kept is None:
            print(f"{kept:,} of {self._steps - 1:,} files are finished already.")
            status = {"from_step": kept, "step": kept, "checkpoint_step": kept, "total_steps": self._steps}
            report = report.replace(status=status)
        elif kept > self._kept:
            report = report.replace(step=kept, at=time.time(), status={"checkpoint_step": kept})
        self._kept = kept
        self._link.send(report)

    def finished(self) -> None:
        self.moved(self._steps, 0, 0)


def main() -> None:
    link = FileLink(Path(os.environ[LINK_VARIABLE]))
    assignment = link.assignment()
    retry_timeout_s = assignment.spec.recipe.checkpoint.max_unsaved_minutes * 60
    store = RetryingStore(
        open_store(assignment.store_url),
        retry_timeout_s,
        lambda error: link.send(Report(warning=waiting_warning(error))),
    )
    try:
        inputs = ordered_inputs(assignment.uploads)
        reporter = _Reporter(link, sum(len(feed.train) + len(feed.held_out) for feed in inputs.feeds))
        with tempfile.TemporaryDirectory(dir=assignment.scratch) as folder:
            summary = carry_out(inputs, store, assignment.spec.name, Path(folder), reporter.say, reporter.moved)
    except OrchError as error:
        sys.exit(str(error))
    reporter.finished()
    print(f"Prepared {summary.info.tokens:,} tokens, with the fingerprint {summary.info.fingerprint}.")


if __name__ == "__main__":
    main()
