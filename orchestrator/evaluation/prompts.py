"""Build an evaluation's prompts: read its rows as training would, and cut each where its last answer begins."""

import json
from collections.abc import Iterable
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np

from orchestrator.data.formats.row import Row
from orchestrator.data.hold_out import eval_rows, eval_source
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
from orchestrator.system.cache import cache_dir, replace_text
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
    read = _prompt_with_reference if objective.samples_answers else _conversation
    for row in eval_rows(source, settings.max_rows):
        try:
            prompt = encode_prompt(row.where, read(row, source.model_copy(update={"split": "all"})), encoder)
            prompt = prompt.replace(columns=json.loads(as_json_line(row.fields))) if objective.keeps_columns else prompt
            choice = row.choice._asdict() if row.choice else {}
            prompts.append(prompt.replace(**choice, begins_thought=_begins_thought(prompt, tokenizer) or None))
        except Skipped as reason:
            skipped.append(f"{row.where}: {reason}")
    if not prompts:
        raise InputError(f"eval.path: {settings.path} has no prompt that can be used. {''.join(skipped[:1])}".strip())
    notes = (f"Rows that are not evaluated: {len(skipped):,}, like {skipped[0]}.",) if skipped else ()
    request = request.replace(
        closed_bits=closed_bits_of_files(settings.path) or None, thought_marks=thought_marks(tokenizer)
    )
    return request.replace(source=Path(settings.path).name, prompts=tuple(prompts), notes=notes)


def without_trained(
    request: EvalRequest, trained: Iterable[PackedSequence], *, with_answers: bool = True
) -> EvalRequest:
    """Returns the request without the prompts that the run has trained on.

    This is for prompts that were named only after the run's data was prepared. If the run has trained on all of them,
    they are all kept with a warning, since the user must have meant that.
    """
    keys = [
        shards.digest(np.array([*prompt.tokens, *prompt.reference_tokens * with_answers], np.int64).tobytes())
        for prompt in request.prompts
    ]
    prompt_keys, trained_keys = set(keys), set[str]()
    for sequence in trained:
        for start, end in pairwise([*np.flatnonzero(sequence.positions == 0), len(sequence.tokens)]):
            end = start + np.flatnonzero(sequence.trained[start:end]).max(initial=0) + 1 if with_answers else end
            trained_keys |= prompt_keys & {shards.digest(sequence.tokens[start:end].tobytes())}
    unseen = tuple(prompt for prompt, key in zip(request.prompts, keys, strict=True) if key not in trained_keys)
    if len(unseen) == len(keys):
        return request
    note = f"Rows that are not evaluated, as the run has trained on them: {len(keys) - len(unseen):,}."
    note = note if unseen else "The run has trained on all of these rows, so they say nothing about new ones."
    return request.replace(prompts=unseen or request.prompts, notes=(*request.notes, note))


def write_request(request: EvalRequest) -> tuple[Path, list[Path]]:
    """Writes the request to the cache, and returns the folder and the file to upload."""
    content = codec.encode(request)
    path = cache_dir(f"evaluations/{shards.digest(content)}") / REQUEST_FILE
    with disk_errors(path):
        replace_text(path, content.decode())
        path.chmod(path.stat().st_mode & ~(request.closed_bits or 0))
    return path.parent, [path]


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


def encode_prompt(where: str, conversation: Conversation, encoder: Encoder) -> Prompt:
    """Returns the tokens before the conversation's last answer, which it need not have, as training makes them."""
    *context, last = conversation.turns
    if last.role != "assistant":
        context, last = [*context, last], Turn("assistant", _UNANSWERED)
    turns = [*(turn._replace(trained=False) for turn in context), last._replace(trained=True)]
    example, images = encoder.whole_example(where, replace(conversation, turns=turns))
    trained, tokens = np.flatnonzero(example >= shards.TRAINED_FLAG), (example & shards.TOKEN_MASK).tolist()
    prompt = Prompt(text=context[-1].text if context else "", tokens=tuple(tokens[: trained[0]]))
    if last.text == _UNANSWERED:
        return prompt
    return prompt.replace(reference=last.text or None, reference_tokens=tuple(tokens[trained[0] : trained[-1] + 1]))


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
