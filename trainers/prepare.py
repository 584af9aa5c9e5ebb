"""`python -m trainers.prepare`: the command of a run that prepares data. Each data file counts as one step."""

import os
import sys
import tempfile
import time
from pathlib import Path

from orchestrator.data.remote import inputs_from_uploads, prepare_and_store
from orchestrator.messages.errors import OrchError
from orchestrator.storage.open import open_store
from orchestrator.storage.retrying import RetryingStore
from trainers.session.failures import store_wait_warning
from trainers.session.link import LINK_VARIABLE, FileLink, Report

_PRINT_EVERY_S = 30.0


class _Reporter:
    """Reports the preparation's progress to the worker."""

    def __init__(self, link: FileLink, files: int) -> None:
        self._link, self._steps = link, files + 1  # The last step packs and stores the data.
        self._files_done: int | None = None
        self._last_first_word, self._printed_at = "", -_PRINT_EVERY_S

    def print_progress(self, text: str) -> None:
        """Prints a progress line if its first word has changed, or if no line has been printed for a while."""
        if time.monotonic() - self._printed_at >= _PRINT_EVERY_S or text.split()[0] != self._last_first_word:
            self._last_first_word, self._printed_at = text.split()[0], time.monotonic()
            print(text)
            self._link.send(Report())

    def report_transfer(self, files_done: int, uploaded_bytes: int, downloaded_bytes: int) -> None:
        """Reports how many files are finished and stored, and the bytes transferred since the last call."""
        report = Report(uploaded_bytes=uploaded_bytes, downloaded_bytes=downloaded_bytes)
        if self._files_done is None:
            print(f"{files_done:,} of {self._steps - 1:,} files are finished already.")
            status = {
                "from_step": files_done,
                "step": files_done,
                "checkpoint_step": files_done,
                "total_steps": self._steps,
            }
            report = report.replace(status=status)
        elif files_done > self._files_done:
            report = report.replace(step=files_done, at=time.time(), status={"checkpoint_step": files_done})
        self._files_done = files_done
        self._link.send(report)

    def report_finished(self) -> None:
        self.report_transfer(self._steps, 0, 0)


def main() -> None:
    link = FileLink(Path(os.environ[LINK_VARIABLE]))
    assignment = link.assignment()
    retry_timeout_s = assignment.spec.recipe.checkpoint.max_unsaved_minutes * 60
    store = RetryingStore(
        open_store(assignment.store_url),
        retry_timeout_s,
        lambda error: link.send(Report(warning=store_wait_warning(error))),
    )
    try:
        inputs = inputs_from_uploads(assignment.uploads)
        reporter = _Reporter(link, sum(len(feed.train) + len(feed.held_out) for feed in inputs.feeds))
        with tempfile.TemporaryDirectory(dir=assignment.scratch) as folder:
            summary = prepare_and_store(
                inputs, store, assignment.spec.name, Path(folder), reporter.print_progress, reporter.report_transfer
            )
    except OrchError as error:
        sys.exit(str(error))
    reporter.report_finished()
    print(f"Prepared {summary.info.tokens:,} tokens, with the fingerprint {summary.info.fingerprint}.")


if __name__ == "__main__":
    main()
