"""Build an evaluation's prompts: read its rows as training would, and cut each where its last answer begins."""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from orchestrator.data.formats.row import Row
from orchestrator.data.hold_out import eval_rows, eval_source
from orchestrator.data.images.folders import closed_bits_of_images
from orchestrator.data.images.loading import LoadedImage, image_file_name
from orchestrator.data.prepared import shards
from orchestrator.data.prepared.reader import PackedSequence
from orchestrator.data.rows.parse import Skipped, parse_row
from orchestrator.data.rows.prompts import parse_prompt, prompt_shape, reference_in
from orchestrator.data.rows.shapes import is_named_for_messages, shape_of
from orchestrator.data.rows.turns import Conversation, Turn
from orchestrator.data.tokenizing.encoder import Encoder
from orchestrator.data.tokenizing.tokenizer import ModelTokenizer
from orchestrator.evaluation.records import REQUEST_FILE, EvalRequest, Prompt, ThoughtMarks
from orchestrator.messages.errors import InputError
from orchestrator.recipe.schema import DataSource, Eval
from orchestrator.recipe.training import SFT, Objective
from orchestrator.runs.records import codec
from orchestrator.storage.base import disk_errors
from orchestrator.storage.permissions import closed_bits_of_files
from orchestrator.system.cache import cache_dir, replacing
from orchestrator.text.json_line import as_json_line

MAX_TOKENS = 32_768  # A prompt and its reference together may have this many tokens.
_MARK_TOKENS = 32  # This many of a prompt's last tokens are searched for the mark that opens reasoning.
# This stands in for the answer of a row that has none, so that the row can be rendered.
_UNANSWERED = "<no answer>"


def build_request(settings: Eval, tokenizer: ModelTokenizer, objective: Objective = SFT) -> EvalRequest:
    """Returns the request for the recipe's `eval` section, with the rows of `eval.path` as tokenized prompts."""
    request = EvalRequest(**settings.model_dump(include={"metric", "max_new_tokens", "tasks", "max_rows"}))
    if not settings.path:
        return request
    source, encoder, prompts, skipped = eval_source(settings), Encoder(tokenizer, MAX_TOKENS), [], []
    folders: set[str] = set()
    read = _prompt_with_reference if objective.samples_answers else _conversation
    for row in eval_rows(source, settings.max_rows):
        try:
            prompt, images = encode_prompt(row.where, read(row, source.model_copy(update={"split": "all"})), encoder)
            for image in images:
                _write_private(_image_path(image.file_name), image.content, 0o077)
                folders.add(image.folder)
            prompt = prompt.replace(columns=json.loads(as_json_line(row.fields))) if objective.keeps_columns else prompt
            choice = row.choice._asdict() if row.choice else {}
            prompts.append(prompt.replace(**choice, begins_thought=_begins_thought(prompt, tokenizer) or None))
        except Skipped as reason:
            skipped.append(f"{row.where}: {reason}")
    if not prompts:
        raise InputError(f"eval.path: {settings.path} has no prompt that can be used. {''.join(skipped[:1])}".strip())
    notes = (f"Rows that are not evaluated: {len(skipped):,}, like {skipped[0]}.",) if skipped else ()
    closed_bits = closed_bits_of_files(settings.path) | closed_bits_of_images(folders)
    request = request.replace(closed_bits=closed_bits or None, thought_marks=thought_marks(tokenizer))
    if any(prompt.images for prompt in prompts):
        request = request.replace(image_processor=encoder.images.processor)
    return request.replace(source=Path(settings.path).name, prompts=tuple(prompts), notes=notes)


def without_trained(
    request: EvalRequest, trained: Iterable[PackedSequence], *, with_answers: bool = True
) -> EvalRequest:
    """Returns the request without the prompts that the run has trained on.

    This is for prompts that were named only after the run's data was prepared. If the run has trained on all of them,
    they are all kept with a warning, since the user must have meant that.
    """
    keys = [
        _key(np.array([*prompt.tokens, *prompt.reference_tokens * with_answers], np.int64), prompt.images or ())
        for prompt in request.prompts
    ]
    prompt_keys, trained_keys = set(keys), set[str]()
    for sequence in trained:
        bounds = pairwise([*np.flatnonzero(sequence.positions == 0), len(sequence.tokens)])
        for number, (start, end) in enumerate(bounds):
            end = start + np.flatnonzero(sequence.trained[start:end]).max(initial=0) + 1 if with_answers else end
            images = [image_file_name(image.hash) for image in sequence.images.get(number, ())]
            trained_keys |= prompt_keys & {_key(sequence.tokens[start:end], images)}
    unseen = tuple(prompt for prompt, key in zip(request.prompts, keys, strict=True) if key not in trained_keys)
    if len(unseen) == len(keys):
        return request
    note = f"Rows that are not evaluated, as the run has trained on them: {len(keys) - len(unseen):,}."
    note = note if unseen else "The run has trained on all of these rows, so they say nothing about new ones."
    return request.replace(prompts=unseen or request.prompts, notes=(*request.notes, note))


def _key(tokens: NDArray[np.int64], images: Sequence[str]) -> str:
    return shards.digest(tokens.tobytes()) + "".join(images)


def write_request(request: EvalRequest, stored: Callable[[str], bytes] | None = None) -> tuple[Path, list[Path]]:
    """Writes the request to the cache, and returns the folder and the files to upload.

    `stored` reads the images of a request that was built on another computer.
    """
    content, closed_bits = codec.encode(request), request.closed_bits or 0
    folder = cache_dir(f"evaluations/{shards.digest(content)}")
    _write_private(folder / REQUEST_FILE, content, closed_bits)
    names = sorted({Path(name).name for prompt in request.prompts for name in prompt.images or ()})
    for name, path in zip(names, map(_image_path, names), strict=True):
        _write_private(folder / name, stored(name) if stored and not path.exists() else path.read_bytes(), closed_bits)
    return folder, [folder / name for name in (REQUEST_FILE, *names)]


def _image_path(name: str) -> Path:
    return cache_dir("evaluations/images") / name


def _write_private(path: Path, content: bytes, closed_bits: int) -> None:
    with disk_errors(path), replacing(path) as partial:
        partial.touch(0o666 & ~closed_bits)
        partial.write_bytes(content)


def attached_prompt(sequence: PackedSequence, tokenizer: ModelTokenizer) -> Prompt:
    """Returns a prepared prompt, with what its answers are judged by."""
    prompt = Prompt(tokens=tuple(sequence.tokens[-_MARK_TOKENS:].tolist()), **sequence.attachment)
    return prompt.replace(begins_thought=_begins_thought(prompt, tokenizer))


def thought_marks(tokenizer: ModelTokenizer) -> ThoughtMarks | None:
    marks = tokenizer.renderer(tools=False).dialect.written_thought_marks
    return ThoughtMarks(start=marks[0], end=marks[1]) if marks else None


def _begins_thought(prompt: Prompt, tokenizer: ModelTokenizer) -> bool:
    """Returns whether the prompt ends with the mark that opens reasoning."""
    marks = thought_marks(tokenizer)
    end: str = tokenizer.backend.decode(list(prompt.tokens[-_MARK_TOKENS:]), skip_special_tokens=False)
    return end.rstrip().endswith(("<think>", *([marks.start] if marks else [])))


def encode_prompt(where: str, conversation: Conversation, encoder: Encoder) -> tuple[Prompt, Sequence[LoadedImage]]:
    """Returns the tokens and images before the conversation's last answer, which it need not have, as in training."""
    *context, last = conversation.turns
    if last.role != "assistant":
        context, last = [*context, last], Turn("assistant", _UNANSWERED)
    turns = [*(turn._replace(trained=False) for turn in context), last._replace(trained=True)]
    example, images = encoder.whole_example(where, replace(conversation, turns=turns))
    trained, tokens = np.flatnonzero(example >= shards.TRAINED_FLAG), (example & shards.TOKEN_MASK).tolist()
    prompt = Prompt(
        text=context[-1].shown_text if context else "",
        tokens=tuple(tokens[: trained[0]]),
        images=tuple(image.file_name for image in images) or None,
    )
    if last.text != _UNANSWERED:
        reference_tokens = tuple(tokens[trained[0] : trained[-1] + 1])
        prompt = prompt.replace(reference=last.text or None, reference_tokens=reference_tokens)
    return prompt, images


def _prompt_with_reference(row: Row, source: DataSource) -> Conversation:
    """Returns the row as a run that samples its answers reads it, with any reference as the last turn."""
    prompt, last_answer = parse_prompt(row, source, prompt_shape(row, source, "eval.prompt"), lambda remark: None)
    reference = reference_in(row, source) or last_answer
    return replace(prompt, turns=[*prompt.turns, *([Turn("assistant", reference)] if reference else [])])


def _conversation(row: Row, source: DataSource) -> Conversation:
    """Returns the row as a conversation. A row of plain text is a user's message."""
    try:
        content = parse_row(row, shape_of(row, source), lambda remark: None)
    except (InputError, Skipped) as first_error:
        row = _with_an_answer(row, source)
        try:
            content = parse_row(row, shape_of(row, source), lambda remark: None)
        except (InputError, Skipped):
            raise first_error from None
    if isinstance(content, str):
        return Conversation([Turn("user", content)])
    if not isinstance(content, Conversation):
        raise InputError(f"{row.where}: an evaluation needs prompts as text, and this row has token ids.")
    return content


def _with_an_answer(row: Row, source: DataSource) -> Row:
    """Returns the row with a stand-in answer, since the parser for training rows skips a row that has none."""
    for name, cell in row.fields.items():
        if is_named_for_messages(name) and isinstance(cell, list):
            return row._replace(fields={**row.fields, name: [*cell, {"role": "assistant", "content": _UNANSWERED}]})
    if source.completion and source.completion not in row.fields:
        return row
    return row._replace(fields={**row.fields, source.completion or "completion": _UNANSWERED})
