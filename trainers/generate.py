"""`python -m trainers.generate`: answers the uploaded prompts, from the first row that has no stored answer.

Rows are answered in parts that are the same after a restart, so a preemption changes no answer. Each row is a step.
"""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from itertools import islice
from pathlib import Path

import transformers

from orchestrator.evaluation.generation import (
    PROMPTS_FILE,
    REQUEST_FILE,
    Answer,
    GenerationRequest,
    parse_prompt_line,
    put_part,
    stored_parts,
)
from orchestrator.messages.errors import OrchError
from orchestrator.models.config import token_ids
from orchestrator.runs.journal import load_spec
from orchestrator.runs.records import codec
from orchestrator.storage.base import Store
from orchestrator.storage.open import open_store
from orchestrator.storage.retrying import RetryingStore
from trainers.export.run_folders import RunFolders
from trainers.inference import vllm
from trainers.inference.batching import TransformersEngine
from trainers.inference.engine import Question
from trainers.inference.loading import ModelFiles, load
from trainers.session.failures import store_wait_warning
from trainers.session.link import LINK_VARIABLE, Assignment, FileLink, Report, report_download

_MAX_PART_TOKENS = 4_000_000  # A part's prompts have about this many tokens at most, which bounds its memory.


class _Reporter:
    """Tells the worker how many rows are answered, and how many of those are stored."""

    def __init__(self, link: FileLink, stored_rows: int, rows: int) -> None:
        self._link, self._step = link, stored_rows
        print(f"{stored_rows:,} of {rows:,} rows are answered already.")
        counts = dict.fromkeys(("from_step", "step", "checkpoint_step"), stored_rows)
        link.send(Report(status=counts | {"total_steps": rows}))

    def answered(self, first_row: int, count: int) -> None:
        is_new, self._step = first_row + count > self._step, max(self._step, first_row + count)
        # A report without a step still shows that the job is not hung.
        self._link.send(Report(step=self._step, at=time.time()) if is_new else Report())

    def stored(self, rows: range, n_bytes: int) -> None:
        self.answered(rows.start, len(rows))
        self._link.send(Report(status={"checkpoint_step": rows.stop}, uploaded_bytes=n_bytes))

    def warn(self, text: str) -> None:
        self._link.send(Report(warning=text))


def generate(store: Store, assignment: Assignment, link: FileLink) -> None:
    run, folder = assignment.spec.name, assignment.uploads["workdir"]
    request = codec.decode(GenerationRequest, (folder / REQUEST_FILE).read_bytes(), REQUEST_FILE)
    start = max((part.stop for part in stored_parts(store, run)), default=0)
    reporter = _Reporter(link, start, request.rows)
    if start == request.rows:
        return
    files = _model_files(store, assignment, for_vllm=vllm.is_wanted() and not request.image_processor)
    sampling = request.sampling.replace(stops=tuple(token_ids(request.sampling.stops, files.stops)))
    images = request.image_processor
    fast = None if images else vllm.start_engine(files, request.context_tokens, assignment.scratch, reporter.warn)
    engine = fast or TransformersEngine(load(files)[0], images=images)
    with closing(engine), (folder / PROMPTS_FILE).open("rb") as lines:
        prompts = enumerate(map(parse_prompt_line, islice(lines, start, None)), start)
        questions = (Question(row, tokens, [folder / name for name in names]) for row, (tokens, names) in prompts)
        while part := _next_part(questions, engine.part_rows):
            rows, asked = range(part[0].number, part[-1].number + 1), [one for one in part if one.tokens]
            answers = iter(engine.answer(asked, sampling, partial(reporter.answered, rows.start)))
            in_order = [next(answers) if question.tokens else Answer([], False) for question in part]
            reporter.stored(rows, put_part(store.restricted(request.closed_bits), run, rows, in_order))


def _model_files(store: Store, assignment: Assignment, *, for_vllm: bool) -> ModelFiles:
    """Returns the result of the job's source, or the base model that its own recipe names."""
    if not (source := assignment.spec.job.source):
        return ModelFiles(
            assignment.spec, RunFolders(store, assignment.spec, assignment.scratch, report_download).base()
        )
    folders = RunFolders(store, load_spec(store, source.run), assignment.scratch / "source", report_download)
    files = ModelFiles.of_result(folders, folders.result(source.step))
    if for_vllm and not vllm.takes(files):
        return ModelFiles(folders.spec, str(folders.result(source.step, whole=True)))
    return files


def _next_part(questions: Iterator[Question], most_rows: int) -> list[Question]:
    part, tokens = [], 0
    for question in islice(questions, most_rows):
        part.append(question)
        if (tokens := tokens + len(question.tokens)) > _MAX_PART_TOKENS:
            break
    return part


def main() -> None:
    transformers.logging.disable_progress_bar()
    link = FileLink(Path(os.environ[LINK_VARIABLE]))
    assignment = link.assignment()
    store = RetryingStore(
        open_store(assignment.store_url),
        assignment.spec.recipe.checkpoint.max_unsaved_minutes * 60,
        lambda error: link.send(Report(warning=store_wait_warning(error))),
    )
    try:
        generate(store, assignment, link)
    except OrchError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
