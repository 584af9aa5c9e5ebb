"""Find a row's shape: which of its columns plays which part, such as the prompt or the completion."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any

from orchestrator.data.formats.row import MAX_COLUMNS, Row
from orchestrator.data.rows.cells import is_blank, is_flag
from orchestrator.data.rows.images import ImageSettings, image_columns, set_aside
from orchestrator.data.rows.multiple_choice import has_options
from orchestrator.data.splits import split_of
from orchestrator.messages.errors import InputError, did_you_mean
from orchestrator.recipe.schema import DataSource

# These are the column names that each part is known by. They are compared in lower case, without spaces and separators.
COLUMN_NAMES = {
    "messages": ("messages", "conversations", "conversation", "chat"),
    "prompt": ("instruction", "prompt", "question", "query", "problem", "user", "human", "input"),
    "completion": ("completion", "output", "response", "answer", "solution", "assistant", "target"),
    "reference": ("answer", "finalanswer", "expectedanswer", "groundtruth", "reference"),
    "text": ("text", "content", "document"),
    "ids": ("inputids", "tokenids"),
    "input": ("input", "context"),
    "system": ("system", "systemprompt", "systemmessage"),
    "history": ("history",),
    "tools": ("tools", "functions"),
    "reasoning": ("reasoning", "reasoningcontent", "thinking"),
    "label": ("label", "ktotag"),
    "weight": ("weight", "lossweight"),
    "settings": ("chattemplatekwargs",),
    "enable_thinking": ("enablethinking",),
    "chosen": ("chosen", "chosenresponse", "chosenmessages"),
    "rejected": ("rejected", "rejectedresponse", "rejectedmessages"),
    "labels": ("labels",),
    "mask": ("completionmask", "lossmask"),
    "assistant_mask": ("assistantmasks",),
    "attention": ("attentionmask",),
    "positions": ("positionids",),
    "lengths": ("seqlengths",),
}
# `orch generate` adds this column where a row's other columns would not be read as the prompt of its `answer`.
ANSWER_TO = "answer_to"
# It adds this column, with the value "length", to a row whose answer was cut off. OpenAI's API has the same.
FINISH_REASON = "finish_reason"
# Any row that is a conversation may have these parts too.
_CHAT_PARTS = ("system", "tools", "label", "weight", "settings", "enable_thinking")
_TOKEN_PARTS = ("ids", "labels", "mask", "assistant_mask", "attention", "positions", "lengths")
# These columns say where a row is from or what it is about. Any other unused column is named in a warning.
_METADATA_COLUMN = re.compile(
    r"(.*_)?(id|ids|uid|uuid|idx|index|no|nr|hash|url|path|date|time|timestamp|at|count|length|source|lang|language)"
    r"|(unnamed|column)_\d+|_*index_level_\d+_*|language_score|score|int_score|dump|category|topic|domain|subject|tags?"
    r"|meta|metadata|licen[cs]e|author|dataset|model|notes?|comments?|difficulty|level|row|#"
    r"|finish_reason|original_.*"
)
_PRINTED_VALUE = re.compile(r"""\s*(-?[\d.]+|\[\s*(['"{].*)?\]|\{\s*['"].*\})\s*""", re.DOTALL)
_MAX_NAMES_CHARS = 500_000
_HOW_TO_NAME = "Name the columns with data.prompt and data.completion, or with data.text."
PAIRS_ADVICE = (
    "these are pairs of a chosen and a rejected answer. To train on the chosen ones alone, set "
    "data.completion=chosen. To learn from both, set `objective: dpo`."
)


class _NoShape(ValueError):
    """The columns do not fit any shape. The caller adds the row's file and line to the message."""


@dataclass(frozen=True)
class RowShape:
    columns: dict[str, str]  # This maps each part to the name of its column.
    unused: tuple[str, ...]
    ignored: tuple[str, ...]  # These unused columns hold something that could have changed what is trained.
    pairs: bool = False  # The row has a chosen and a rejected answer, and no completion was named.
    split_column: str | None = None  # This column may say that the row belongs to a held-out split.
    image_columns: tuple[str, ...] = ()
    image_settings: ImageSettings = field(default_factory=ImageSettings)

    @cached_property
    def name(self) -> str:
        """A description for the user, like "instruction + input -> output"."""
        return self._text_name + (f", with images in {' + '.join(self.image_columns)}" if self.image_columns else "")

    @property
    def _text_name(self) -> str:
        if "completion" not in self.columns:
            part = next(part for part in ("messages", "text", "ids") if part in self.columns)
            kind = {"messages": "conversations", "text": "plain text", "ids": "token ids"}[part]
            return f"{kind} in {self.columns[part]}"
        sides = ("system", "history", "prompt", "input"), ("reasoning", "completion")
        return " -> ".join(" + ".join(filter(None, map(self.columns.get, side))) or "its prompt" for side in sides)


def could_be_header(source: DataSource, names: Iterable[str]) -> bool:
    """Returns whether these names could be a table's header.

    An ambiguous header counts, and its first row then reports the ambiguity.
    """
    names = tuple(names)
    keys = {_normalise(name) for name in names}
    if named := [name for name in (source.prompt, source.completion, source.rejected, source.text) if name]:
        return all(_normalise(name.partition(".")[0]) in keys or _normalise(name) in keys for name in named)
    if has_options(names, source):
        return True
    parts = {part for part, names in COLUMN_NAMES.items() if not keys.isdisjoint(names)}
    return (
        bool(parts & {"messages", "text", "ids"})
        or parts >= {"prompt", "completion"}
        or parts >= {"chosen", "rejected"}
        or ANSWER_TO in names
    )


def shape_of(row: Row, source: DataSource, completion: str | None = None) -> RowShape:
    """Returns the row's shape, or raises InputError. `completion` overrides the source's column for the answer."""
    names = tuple(row.fields)
    if len(names) > MAX_COLUMNS or sum(map(len, names)) > _MAX_NAMES_CHARS:
        raise InputError(
            f"{row.where}: this row has over {MAX_COLUMNS:,} columns, or their names have over {_MAX_NAMES_CHARS:,} "
            "characters, which is the limit."
        )
    settings = ImageSettings.of(source)
    if not_text := set_aside(row, () if source.prompt else _named_for("input", names), settings):
        names = tuple(name for name in names if name not in not_text)
    blank = frozenset(name for name, value in row.fields.items() if is_blank(value))
    thoughts = tuple(name for name in _named_for("reasoning", names) if _is_thought(row.fields[name], row.is_table))
    given = names, blank, thoughts, source.prompt, completion or source.completion, source.text, source.split
    try:
        unused = (*_find_shape(*given).unused, *not_text)
    except _NoShape as error:
        raise InputError(f"{row.where}: {error}") from None
    return _with_image_columns(given, image_columns(row, unused, settings) if unused else (), settings)


@lru_cache(maxsize=128)
def _with_image_columns(given: tuple[Any, ...], columns: tuple[str, ...], settings: ImageSettings) -> RowShape:
    """Takes the arguments of `_find_shape`. Equal arguments give the same object, as the encoder expects."""
    shape = _find_shape(*given)
    unused, ignored = (tuple(name for name in names if name not in columns) for names in (shape.unused, shape.ignored))
    return replace(shape, unused=unused, ignored=ignored, image_columns=columns, image_settings=settings)


def pair_shapes(row: Row, source: DataSource) -> tuple[RowShape, RowShape]:
    """Returns the shapes of the chosen side and of the rejected side.

    There may be no column called "chosen": ms-swift has an ordinary row, with one more column for the rejected answer.
    """

    def column(part: str) -> str | None:
        matches = columns_for(part, row.fields)
        return next((name for name in matches if not is_blank(row.fields[name])), next(iter(matches), None))

    if not (rejected := source.rejected or column("rejected")):
        raise InputError(
            f"{row.where}: `objective: dpo` needs a rejected answer, and the columns are: {_format_names(row.fields)}. "
            "Name the answers' columns with data.completion and data.rejected."
        )
    chosen = source.completion or column("chosen")
    return shape_of(row, source, completion=chosen), shape_of(row, source, completion=rejected)


def columns_for(part: str, names: Iterable[str]) -> list[str]:
    """Returns those of the columns that are named for a part of `COLUMN_NAMES`."""
    return [name for name in names if _normalise(name) in COLUMN_NAMES[part]]


def is_named_for_messages(column: str) -> bool:
    return _normalise(column.rpartition(".")[2]) in COLUMN_NAMES["messages"]


@lru_cache(maxsize=128)
def _named_for(part: str, names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(columns_for(part, names))


def _is_thought(value: object, is_table: bool) -> bool:
    """Returns whether a cell holds reasoning, and not a setting, or a number, list or object that a table printed."""
    return isinstance(value, str) and not (is_flag(value) or (is_table and _PRINTED_VALUE.fullmatch(value)))


def _normalise(name: str) -> str:
    return re.sub(r"[\s_\-:*#\ufeff\u200b]+", "", name).casefold()


@lru_cache(maxsize=128)
def _find_shape(
    names: tuple[str, ...],
    blank: frozenset[str],
    thoughts: tuple[str, ...],
    prompt: str | None,
    completion: str | None,
    text: str | None,
    split: str,
) -> RowShape:
    """Assigns the columns to parts. `thoughts` names the columns that hold real reasoning.

    A table gives every row the columns of all the others, so a filled column is preferred to a `blank` one.
    """
    present = {part: columns_for(part, names) for part in COLUMN_NAMES}
    filled = {part: [name for name in matches if name not in blank] for part, matches in present.items()}
    matching = {part: filled[part] or present[part][:1] for part in COLUMN_NAMES}
    if len(present["prompt"]) > 1:  # Alpaca's `input` belongs to its instruction.
        matching["prompt"] = [name for name in matching["prompt"] if name not in matching["input"]] or matching[
            "prompt"
        ]
    matching["input"] = [name for name in matching["input"] if name not in matching["prompt"]]
    matching["reasoning"] = [name for name in matching["reasoning"] if name in thoughts]
    is_generated = {ANSWER_TO, "answer"} <= set(names) and ANSWER_TO not in blank and not (completion or text)
    if is_generated:
        matching |= {"prompt": [ANSWER_TO], "completion": ["answer"]}
        matching["reasoning"] = [name for name in matching["reasoning"] if name == "reasoning"]
        parts = ["completion", "prompt", "reasoning", "tools", "settings", "enable_thinking"]
    elif completion:
        matching["completion"] = _columns_named(completion, names)
        matching["prompt"] = _columns_named(prompt, names) if prompt else matching["prompt"] or matching["messages"]
        parts = ["completion", "prompt", "reasoning", *_CHAT_PARTS, *(() if prompt else ("input", "history"))]
    elif text:
        matching["text"], parts = _columns_named(text, names), ["text"]
    else:
        parts = _choose_parts(matching, {part for part in filled if filled[part]}, names)
    columns: dict[str, str] = {}
    for part in parts:
        unassigned = [name for name in matching[part] if name not in columns.values()]
        if part in ("prompt", "completion") and len(twins := _repeated_columns(unassigned, names)) > 1:
            unassigned = twins
        if len(unassigned) > 1 and part == "reasoning":  # Neither is used, and a warning names both.
            continue
        if len(unassigned) > 1:
            fix = "Rename one of them." if len(set(map(_normalise, unassigned))) == 1 else _HOW_TO_NAME
            raise _NoShape(f"several columns could be the {part}: {_format_names(unassigned)}. {fix}")
        columns |= dict.fromkeys([part], unassigned[0]) if unassigned else {}
    used = {name for column in columns.values() for name in (column, column.partition(".")[0])}
    unused = tuple(name for name in names if name not in used)
    ignored = tuple(name for name in unused if not (name in blank or is_metadata_column(name) or is_generated))
    pairs = bool(filled["chosen"] and filled["rejected"] and not (completion or is_generated))
    split_column = next((name for name in ignored if _normalise(name) == "split" and split_of(split) == "train"), None)
    return RowShape(columns, unused, ignored, pairs, split_column)


def _choose_parts(matching: dict[str, list[str]], filled: set[str], names: tuple[str, ...]) -> list[str]:
    """Returns the parts of the first kind of row that these columns can make. A kind with filled columns wins."""
    has_prompt_and_answer = bool(matching["prompt"] and matching["completion"])
    kinds = [
        (bool(matching["messages"]), "messages" in filled, ["messages", *_CHAT_PARTS]),
        (
            has_prompt_and_answer,
            bool(filled & {"prompt", "completion"}),
            ["prompt", "completion", "input", "history", "reasoning", *_CHAT_PARTS],
        ),
        (bool(matching["text"]), "text" in filled, ["text"]),
        (bool(matching["ids"]), "ids" in filled, list(_TOKEN_PARTS)),
    ]
    if possible := sorted((kind for kind in kinds if kind[0]), key=lambda kind: not kind[1]):
        return possible[0][2]
    if matching["chosen"] and matching["rejected"]:
        raise _NoShape(PAIRS_ADVICE)
    lacks = "an answer" if matching["prompt"] else "a prompt" if matching["completion"] else "the training text"
    raise _NoShape(f"cannot find {lacks} in this row, whose columns are: {_format_names(names)}. {_HOW_TO_NAME}")


def _repeated_columns(matches: list[str], names: tuple[str, ...]) -> list[str]:
    """Returns all columns with the name of the first match.

    A header's repeated name differs only in trailing spaces.
    """
    return [name for name in names if matches and name.rstrip() == matches[0].rstrip()]


def is_metadata_column(name: str) -> bool:
    """Returns whether a column is metadata, like an id or a URL, which needs no warning when it is not used."""
    words = re.sub(r"[\s:\-]+|(?<=[a-z])(?=[A-Z])", "_", name.strip()).lower()
    return bool(_METADATA_COLUMN.fullmatch(words)) and not any(
        _normalise(name) in keys for keys in COLUMN_NAMES.values()
    )


def _columns_named(wanted: str, names: tuple[str, ...]) -> list[str]:
    """Returns the columns that match a name from the recipe, which may also be a path like `answer.text`."""
    matches = [name for name in names if name.strip() == wanted] or [
        n for n in names if _normalise(n) == _normalise(wanted)
    ]
    if not matches and wanted.partition(".")[0] not in names:
        hint = did_you_mean(wanted, names)
        raise _NoShape(f"this row has no column {wanted}. Its columns are: {_format_names(names)}.{hint}")
    return matches or [wanted]


def _format_names(names: Iterable[str]) -> str:
    return f"{', '.join(f'{name.strip():.40}' for name in names) or 'none':.400}"
