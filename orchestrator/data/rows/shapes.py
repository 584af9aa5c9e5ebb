"""Which column of a row plays which part."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache

from orchestrator.data.formats import Row
from orchestrator.data.formats.row import MAX_COLUMNS
from orchestrator.data.rows.cells import is_blank, is_flag
from orchestrator.data.rows.choices import has_options
from orchestrator.data.splits import split_of
from orchestrator.messages.errors import InputError, did_you_mean
from orchestrator.recipe.schema import DataSource

_NAMES = {
    "messages": ("messages", "conversations", "conversation", "chat"),
    "prompt": ("instruction", "prompt", "question", "query", "problem", "user", "human", "input"),
    "completion": ("completion", "output", "response", "answer", "solution", "assistant", "target"),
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
_OF_ANY_CHAT = ("system", "tools", "label", "weight", "settings", "enable_thinking")
_OF_TOKENS = ("ids", "labels", "mask", "assistant_mask", "attention", "positions", "lengths")
# Columns that say where a row is from or what it is about. Any other that is not used is named in a warning.
_ABOUT_THE_ROW = re.compile(
    r"(.*_)?(id|ids|uid|uuid|idx|index|no|nr|hash|url|path|date|time|timestamp|at|count|length|source|lang|language)"
    r"|(unnamed|column)_\d+|_*index_level_\d+_*|language_score|score|int_score|dump|category|topic|domain|subject|tags?"
    r"|meta|metadata|licen[cs]e|author|dataset|model|notes?|comments?|difficulty|level|row|#"
)
_PRINTED_VALUE = re.compile(r"""\s*(-?[\d.]+|\[\s*(['"{].*)?\]|\{\s*['"].*\})\s*""", re.DOTALL)
_MAX_NAMES_CHARS = 500_000
_HOW_TO_NAME = "Name the columns with data.prompt and data.completion, or with data.text."
PAIRS = (
    "these are pairs of a chosen and a rejected answer. To train on the chosen ones alone, set "
    "data.completion=chosen. To learn from both, set `objective: dpo`."
)


class _NoShape(ValueError):
    pass


@dataclass(frozen=True)
class RowShape:
    columns: dict[str, str]  # Part -> column.
    unused: tuple[str, ...]
    ignored: tuple[str, ...]  # Those of them that hold something which could have changed what is trained.
    pairs: bool = False  # It has a chosen and a rejected answer.
    split_column: str | None = None  # It may say that the row is held out.

    @cached_property
    def name(self) -> str:
        if "completion" not in self.columns:
            part = next(part for part in ("messages", "text", "ids") if part in self.columns)
            kind = {"messages": "conversations", "text": "plain text", "ids": "token ids"}[part]
            return f"{kind} in {self.columns[part]}"
        sides = ("system", "history", "prompt", "input"), ("reasoning", "completion")
        return " -> ".join(" + ".join(filter(None, map(self.columns.get, side))) or "its prompt" for side in sides)


def recognises(source: DataSource, names: Iterable[str]) -> bool:
    """Whether a line could be a header. An ambiguous one is, and its first row reports the ambiguity."""
    names = tuple(names)
    keys = {_key(name) for name in names}
    if named := [name for name in (source.prompt, source.completion, source.rejected, source.text) if name]:
        return all(_key(name.partition(".")[0]) in keys or _key(name) in keys for name in named)
    if has_options(names, source):
        return True
    has = {part for part, names in _NAMES.items() if not keys.isdisjoint(names)}
    return bool(has & {"messages", "text", "ids"}) or has >= {"prompt", "completion"} or has >= {"chosen", "rejected"}


def shape_of(row: Row, source: DataSource, completion: str | None = None) -> RowShape:
    names = tuple(row.fields)
    if len(names) > MAX_COLUMNS or sum(map(len, names)) > _MAX_NAMES_CHARS:
        raise InputError(
            f"{row.where}: this row has over {MAX_COLUMNS:,} columns, or their names have over {_MAX_NAMES_CHARS:,} "
            "characters, which is the limit."
        )
    blank = frozenset(name for name, value in row.fields.items() if is_blank(value))
    thoughts = tuple(name for name in _named_for_reasoning(names) if _is_thought(row.fields[name], row.is_table))
    try:
        return _shape(names, blank, thoughts, source.prompt, completion or source.completion, source.text, source.split)
    except _NoShape as error:
        raise InputError(f"{row.where}: {error}") from None


def pair_shapes(row: Row, source: DataSource) -> tuple[RowShape, RowShape]:
    """Of the chosen side and the rejected one. ms-swift has an ordinary row, with a column for the other answer."""

    def column(part: str) -> str | None:
        found = [name for name in row.fields if _key(name) in _NAMES[part]]
        return next((name for name in found if not is_blank(row.fields[name])), next(iter(found), None))

    if not (rejected := source.rejected or column("rejected")):
        raise InputError(
            f"{row.where}: `objective: dpo` needs a rejected answer, and the columns are: {_listed(row.fields)}. "
            "Name the answers' columns with data.completion and data.rejected."
        )
    chosen = source.completion or column("chosen")
    return shape_of(row, source, completion=chosen), shape_of(row, source, completion=rejected)


def is_named_for_messages(column: str) -> bool:
    return _key(column.rpartition(".")[2]) in _NAMES["messages"]


@lru_cache(maxsize=128)
def _named_for_reasoning(names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(name for name in names if _key(name) in _NAMES["reasoning"])


def _is_thought(value: object, is_table: bool) -> bool:
    return isinstance(value, str) and not (is_flag(value) or (is_table and _PRINTED_VALUE.fullmatch(value)))


def _key(name: str) -> str:
    return re.sub(r"[\s_\-:*#\ufeff\u200b]+", "", name).casefold()


@lru_cache(maxsize=128)
def _shape(
    names: tuple[str, ...],
    blank: frozenset[str],
    thoughts: tuple[str, ...],
    prompt: str | None,
    completion: str | None,
    text: str | None,
    split: str,
) -> RowShape:
    """A table gives every row the columns of all the others, so those that are filled come first."""
    present = {part: [name for name in names if _key(name) in keys] for part, keys in _NAMES.items()}
    filled = {part: [name for name in found if name not in blank] for part, found in present.items()}
    found = {part: filled[part] or present[part][:1] for part in _NAMES}
    if len(present["prompt"]) > 1:  # Alpaca's `input` belongs to its instruction.
        found["prompt"] = [name for name in found["prompt"] if name not in found["input"]] or found["prompt"]
    found["input"] = [name for name in found["input"] if name not in found["prompt"]]
    found["reasoning"] = [name for name in found["reasoning"] if name in thoughts]
    if completion:
        found["completion"] = _named(completion, names)
        found["prompt"] = _named(prompt, names) if prompt else found["prompt"] or found["messages"]
        parts = ["completion", "prompt", "reasoning", *_OF_ANY_CHAT, *(() if prompt else ("input", "history"))]
    elif text:
        found["text"], parts = _named(text, names), ["text"]
    else:
        parts = _parts(found, {part for part in filled if filled[part]}, names)
    columns: dict[str, str] = {}
    for part in parts:
        free = [name for name in found[part] if name not in columns.values()]
        if part in ("prompt", "completion") and len(twins := _twins(free, names)) > 1:
            free = twins
        if len(free) > 1 and part == "reasoning":  # Neither is used, and a warning names both.
            continue
        if len(free) > 1:
            fix = "Rename one of them." if len(set(map(_key, free))) == 1 else _HOW_TO_NAME
            raise _NoShape(f"several columns could be the {part}: {_listed(free)}. {fix}")
        columns |= dict.fromkeys([part], free[0]) if free else {}
    used = {name for column in columns.values() for name in (column, column.partition(".")[0])}
    unused = tuple(name for name in names if name not in used)
    ignored = tuple(name for name in unused if name not in blank and not is_about_the_row(name))
    pairs = bool(filled["chosen"] and filled["rejected"] and not completion)
    split_column = next((name for name in ignored if _key(name) == "split" and split_of(split) == "train"), None)
    return RowShape(columns, unused, ignored, pairs, split_column)


def _parts(found: dict[str, list[str]], filled: set[str], names: tuple[str, ...]) -> list[str]:
    asked = bool(found["prompt"] and found["completion"])
    kinds = [
        (bool(found["messages"]), "messages" in filled, ["messages", *_OF_ANY_CHAT]),
        (
            asked,
            bool(filled & {"prompt", "completion"}),
            ["prompt", "completion", "input", "history", "reasoning", *_OF_ANY_CHAT],
        ),
        (bool(found["text"]), "text" in filled, ["text"]),
        (bool(found["ids"]), "ids" in filled, list(_OF_TOKENS)),
    ]
    if possible := sorted((kind for kind in kinds if kind[0]), key=lambda kind: not kind[1]):
        return possible[0][2]
    if found["chosen"] and found["rejected"]:
        raise _NoShape(PAIRS)
    lacks = "an answer" if found["prompt"] else "a prompt" if found["completion"] else "the training text"
    raise _NoShape(f"cannot find {lacks} in this row, whose columns are: {_listed(names)}. {_HOW_TO_NAME}")


def _twins(chosen: list[str], names: tuple[str, ...]) -> list[str]:
    """A header that has one name twice."""
    return [name for name in names if chosen and name.rstrip() == chosen[0].rstrip()]


def is_about_the_row(name: str) -> bool:
    words = re.sub(r"[\s:\-]+|(?<=[a-z])(?=[A-Z])", "_", name.strip()).lower()
    return bool(_ABOUT_THE_ROW.fullmatch(words)) and not any(_key(name) in keys for keys in _NAMES.values())


def _named(wanted: str, names: tuple[str, ...]) -> list[str]:
    matches = [name for name in names if name.strip() == wanted] or [n for n in names if _key(n) == _key(wanted)]
    if not matches and wanted.partition(".")[0] not in names:
        hint = did_you_mean(wanted, names)
        raise _NoShape(f"this row has no column {wanted}. Its columns are: {_listed(names)}.{hint}")
    return matches or [wanted]


def _listed(names: Iterable[str]) -> str:
    return f"{', '.join(f'{name.strip():.40}' for name in names) or 'none':.400}"
