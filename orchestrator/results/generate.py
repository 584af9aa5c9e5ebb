"""`orch generate`: turns a file's rows into prompts, plans the run that answers them, and writes rows with answers.

Only the prompts' tokens and images leave this computer. The rows wait in a scratch file for their answers.
"""

import hashlib
import json
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import repeat
from pathlib import Path
from typing import Any

from orchestrator.data.images.folders import closed_bits_of_images
from orchestrator.data.images.loading import LoadedImage
from orchestrator.data.prepared.reader import PackedData
from orchestrator.data.rows.parse import Skipped
from orchestrator.data.tokenizing.encoder import Encoder
from orchestrator.data.tokenizing.tokenizer import ModelTokenizer, load_tokenizer
from orchestrator.evaluation import generation
from orchestrator.evaluation.chat_format import ChatFormat
from orchestrator.evaluation.generation import Answer, GenerationRequest, Sampling
from orchestrator.evaluation.prompts import encode_prompt
from orchestrator.evaluation.rows import AskedRow, asked_rows, with_answer
from orchestrator.evaluation.samples import learnt_sequences
from orchestrator.launch.inference import (
    InferenceRequest,
    config_of,
    plan_base_inference,
    plan_inference,
    source_of,
    tokenizer_of,
)
from orchestrator.launch.options import LaunchOptions
from orchestrator.launch.prepare import LaunchPlan
from orchestrator.lineage import adapters
from orchestrator.lineage.results import RunResult, find_result, model_digest
from orchestrator.messages.errors import InputError, OrchError
from orchestrator.models.config import positions, read_config, token_ids
from orchestrator.models.files import model_file, needed_paths
from orchestrator.models.pinning import pin_revisions
from orchestrator.models.sizing import read_architecture
from orchestrator.models.support import text_settings
from orchestrator.planning.estimates.inference import generation_hours
from orchestrator.recipe.schema import DataSource, Recipe
from orchestrator.runs.jobs.inference import GenerateJob
from orchestrator.runs.records import codec
from orchestrator.storage.base import Store, disk_errors
from orchestrator.storage.folder_sync import content_digest
from orchestrator.storage.permissions import closed_bits_of_files
from orchestrator.system.cache import replacing
from orchestrator.text.json_line import as_json_line

MAX_PROMPT_TOKENS = 131_072
_SAMPLE_SEQUENCES = 64
_PROGRESS_EVERY_ROWS = 1000
_OPENING_TOKENS = 32  # This many of a prompt's last tokens are searched for the mark that opens reasoning.

Note = Callable[[str], None]


@dataclass(frozen=True)
class Answerer:
    """The model that answers: a run's `result`, or else the `base` that a recipe names."""

    result: RunResult | None
    base: Recipe | None
    tokenizer: ModelTokenizer
    chat: ChatFormat | None  # A model without a chat template continues each prompt as plain text.
    config: dict[str, Any]

    @classmethod
    def of_run(cls, store: Store, run: str, step: int | None, scratch: Path) -> "Answerer":
        result = find_result(store, run, step)
        assert result.spec.data
        data = PackedData(store, result.spec.data, scratch / "data")
        files, sample = data.tokenizer_files(), data.batch(1, min(_SAMPLE_SEQUENCES, data.info.sequences), 0)
        sample = learnt_sequences(store, result.spec, result.step, sample)
        return cls(
            result, None, tokenizer_of(store, result, files), ChatFormat.of(files, sample), config_of(store, result)
        )

    @classmethod
    def of_base(cls, location: str) -> "Answerer":
        """Takes a hub id, a folder or an `s3://` folder."""
        base = pin_revisions(Recipe(name="base", model=location))
        if model_file(str(base.model), base.revision, adapters.CONFIG):
            raise InputError(f"{location} is an adapter. Name the run that trained it, or a whole model.")
        tokenizer, config = load_tokenizer(base), read_config(str(base.model), base.revision)
        return cls(None, base, tokenizer, ChatFormat.of(tokenizer.files), config)

    @property
    def identity(self) -> str:
        """A text that changes whenever the model's weights do."""
        if self.result:
            return f"{self.result.spec.run_uid}@{self.result.step}"
        assert self.base
        folder = Path(str(self.base.model))
        return (
            model_digest(folder, needed_paths(folder, True))
            if folder.is_absolute()
            else f"{folder}@{self.base.revision}"
        )

    @property
    def stops(self) -> list[int]:
        """The tokens that end an answer. The machine adds those of the model's generation config."""
        trained = self.result.spec.data.stop_tokens if self.result and self.result.spec.data else ()
        return token_ids(trained, sorted(self.tokenizer.template_stops) if self.chat else (), self.tokenizer.eos_id)

    @cached_property
    def context_tokens(self) -> int:
        return positions(text_settings(self.config)) or 2 * MAX_PROMPT_TOKENS

    @cached_property
    def encoder(self) -> Encoder:
        return Encoder(self.tokenizer, MAX_PROMPT_TOKENS)

    def prompt(self, row: AskedRow) -> tuple[list[int], Sequence[LoadedImage]]:
        """Returns the tokens and images that the model reads for a row. Raises Skipped if it cannot be asked."""
        if not (conversation := row.conversation):
            raise Skipped(row.problem)
        images: Sequence[LoadedImage] = ()
        if self.chat or conversation.images:
            settings = (self.chat.settings if self.chat and self.chat.trained_reasoning else {}) | conversation.settings
            prompt, images = encode_prompt(row.where, replace(conversation, settings=settings), self.encoder)
            tokens = list(prompt.tokens)
        else:
            text = "\n\n".join(turn.text for turn in conversation.turns)
            tokens = [*self.tokenizer.text_prefix, *self.tokenizer.backend.encode(text).ids]
        if len(tokens) >= (limit := min(self.context_tokens - 1, MAX_PROMPT_TOKENS)):
            raise Skipped(f"its prompt has {len(tokens):,} tokens, and the limit is {limit - 1:,}")
        return tokens, images

    def read(self, prompt: Sequence[int], answer: Answer) -> tuple[str, str]:
        """Returns an answer's text without its reasoning, and that reasoning."""

        def decode(tokens: Sequence[int]) -> str:
            return str(self.tokenizer.backend.decode(list(tokens), skip_special_tokens=False))

        text = decode(answer.tokens).strip()
        if not self.chat:
            return text, ""
        (start, end), text = self.chat.thought_marks, text.removesuffix(self.chat.answer_closing)
        if text.startswith(start) or decode(prompt[-_OPENING_TOKENS:]).rstrip().endswith(start):
            reasoning, _, text = text.removeprefix(start).partition(end)
            return text.strip(), reasoning.strip()
        return text.removeprefix(self.chat.answer_opening).strip(), ""


class Generation:
    """One file's rows, made ready for one model. `scratch` must last until the output is written."""

    def __init__(
        self,
        answerer: Answerer,
        source: DataSource,
        sampling: Sampling,
        scratch: Path,
        progress: Note,
        warn: Note,
        out: Path = Path(),
    ) -> None:
        self._answerer, self._rows_file, self._folder = answerer, scratch / "rows.jsonl", scratch / "request"
        self._folder.mkdir()
        closed_bits, bits_of = closed_bits_of_files(source.path), cache(lambda folder: closed_bits_of_images([folder]))
        if source.images is None and answerer.result and (data := answerer.result.spec.recipe.data):
            source = source.model_copy(update={"images": data.image_columns})
        self._prompt_tokens, longest, rows = 0, 0, 0
        unasked, first_problem, has_images = 0, "", False
        with self._rows_file.open("wb") as rows_file, (self._folder / generation.PROMPTS_FILE).open("wb") as prompts:
            for rows, row in enumerate(asked_rows(source, warn, out), 1):
                try:
                    tokens, images = answerer.prompt(row)
                except Skipped as reason:
                    tokens, images = [], ()
                    unasked, first_problem = unasked + 1, first_problem or f"{row.where}: {reason}"
                for image in images:
                    closed_bits |= bits_of(image.folder)
                    (self._folder / image.file_name).touch(0o666 & ~closed_bits)
                    (self._folder / image.file_name).write_bytes(image.content)
                has_images |= bool(images)
                rows_file.write(as_json_line(row.fields))
                prompts.write(as_json_line([*tokens, *(image.file_name for image in images)]))
                self._prompt_tokens, longest = self._prompt_tokens + len(tokens), max(longest, len(tokens))
                if rows % _PROGRESS_EVERY_ROWS == 0:
                    progress(f"Read {rows:,} rows")
        if unasked == rows:
            raise InputError(f"{source.path} has no prompt that can be answered. {first_problem}".strip())
        if unasked:
            warn(f"Rows that get null for an answer: {unasked:,} of {rows:,}, like {first_problem}.")
        self.request = GenerationRequest(
            sampling=sampling.replace(stops=tuple(answerer.stops)),
            rows=rows,
            context_tokens=min(answerer.context_tokens, longest + sampling.max_new_tokens + 1),
            closed_bits=closed_bits,
            image_processor=answerer.encoder.images.processor if has_images else None,
        )
        (self._folder / generation.REQUEST_FILE).write_bytes(codec.encode(self.request))

    @cached_property
    def run(self) -> str:
        """The name of the run that answers. It follows from all that decides the answers, so a repeat finds it."""
        result, content = self._answerer.result, content_digest(self._folder, sorted(self._folder.iterdir()))
        digest = hashlib.sha256(f"{self._answerer.identity}/{content}".encode()).hexdigest()[:10]
        return f"{result.spec.name[:40] if result else 'base'}-generate-{digest}"

    def plan(self, store: Store, options: LaunchOptions, sets: Sequence[str]) -> LaunchPlan:
        answerer, request = self._answerer, self.request
        new_tokens = request.rows * request.sampling.max_new_tokens
        inference = InferenceRequest(
            GenerateJob(model=answerer.result and source_of(answerer.result)),
            generation_hours(
                read_architecture(answerer.config, self.run),
                self._prompt_tokens,
                new_tokens,
                with_images=bool(request.image_processor),
            ),
            name=self.run,
            is_resumable=True,
            context_tokens=request.context_tokens,
            folders={"workdir": (self._folder, sorted(self._folder.iterdir()))},
        )
        if answerer.result:
            return plan_inference(store, answerer.result, inference, options, sets)
        assert answerer.base
        return plan_base_inference(store, answerer.base, inference, options, sets)

    def write(self, store: Store, path: Path, warn: Note) -> None:
        """Writes every row with its answer. The file appears whole or not at all."""
        cut_off = 0
        with disk_errors(path), replacing(path) as partial:
            partial.touch(0o666 & ~self.request.closed_bits)
            prompts_path = self._folder / generation.PROMPTS_FILE
            with partial.open("wb") as out, self._rows_file.open("rb") as rows, prompts_path.open("rb") as prompts:
                for row, line, answer in zip(rows, prompts, self._answers(store, warn), strict=True):
                    fields, prompt = json.loads(row), generation.parse_prompt_line(line)[0]
                    if not (prompt and answer):
                        out.write(as_json_line(with_answer(fields, None)))
                        continue
                    text, reasoning = self._answerer.read(prompt, answer)
                    out.write(as_json_line(with_answer(fields, text, reasoning, cut_off=not answer.is_finished)))
                    cut_off += not answer.is_finished
        if cut_off:
            warn(
                f"Answers that were cut off: {cut_off:,} of {self.request.rows:,}. Their finish_reason is length, and "
                "training skips them. Raise --max-new-tokens."
            )

    def _answers(self, store: Store, warn: Note) -> Iterator[Answer | None]:
        parts = list(generation.stored_parts(store, self.run))
        if (answered := parts[-1].stop if parts else 0) != self.request.rows:
            raise OrchError(
                f"The store has the answers of only {answered:,} rows. Run `orch delete {self.run}`, then this again."
            )
        for part in parts:
            if (answers := generation.get_part(store, self.run, part)) is None:
                warn(f"The answers of rows {part.start + 1:,} to {part.stop:,} are damaged in the store, and are null.")
                yield from repeat(None, len(part))
            else:
                yield from answers


def check_output(path: Path) -> None:
    """Raises InputError unless a new file can be written at `path`."""
    if os.path.lexists(path):
        raise InputError(f"{path} exists, and orch overwrites nothing. Name a new file with --out.")
    if path.suffix.lower() not in (".jsonl", ".ndjson", ".jsonlines", ""):
        raise InputError(f"The output is JSON Lines, so name it like {path.with_suffix('.jsonl')}.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise InputError(f"Cannot write to {path}: {error.strerror}. Name another file with --out.") from error
