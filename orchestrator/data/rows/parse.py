"""Parse a row, whose columns `shapes.py` has identified, as plain text, a conversation or token ids."""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

import xxhash

from orchestrator.data.formats.row import Row
from orchestrator.data.rows.cells import as_bool, as_structure, as_text, is_blank, undo_arrow_changes
from orchestrator.data.rows.conversations import ROLES, read_messages
from orchestrator.data.rows.images import with_images
from orchestrator.data.rows.shapes import (
    FINISH_REASON,
    PAIRS_ADVICE,
    RowShape,
    is_metadata_column,
    is_named_for_messages,
)
from orchestrator.data.rows.token_ids import TokenRow, read_token_ids
from orchestrator.data.rows.tool_calls import read_tools
from orchestrator.data.rows.turns import TYPED_MARK, Conversation, Turn
from orchestrator.data.splits import split_of
from orchestrator.data.tally import Remark
from orchestrator.messages.errors import InputError

_HOLDS_MESSAGES = re.compile(r"""\s*(\[\s*['"]?)?\{.*?['"](role|from)\\?['"]\s*:""", re.DOTALL)
_HOLDS_PARTS = re.compile(r"""\s*\[\s*\{.*?['"]type['"]\s*:\s*['"](\w+_)?text['"]""", re.DOTALL)
# A message has at least one of these keys.
_CONTENT_KEYS = ("content", "value", "text", "output", "tool_calls", "function_call", "arguments")
_AS_PANDAS_PRINTS = re.compile(r"-?\d+\.0|True|False")


class Skipped(Exception):
    """The row has nothing to train. The exception's message gives the reason."""


class TooLong(Skipped):
    """The row is skipped, but would be trained with a longer `data.seq_len`."""


def row_key(content: str | Conversation | TokenRow, image_keys: Sequence[int] = ()) -> int:
    """Returns a hash that a row shares with its copies, whatever their formats and their system messages.

    `image_keys` are the hashes of its images' files.
    """
    if isinstance(content, TokenRow):
        return xxhash.xxh3_64_intdigest(content.ids.tobytes())
    if isinstance(content, Conversation):
        turns = (turn for turn in content.turns if turn.role != "system")
        content = "\0".join(f"{turn.role}\0{turn.text.strip()}\0{[call[:2] for call in turn.calls]}" for turn in turns)
        content += "".join(f"\0{key}" for key in image_keys)
    return xxhash.xxh3_64_intdigest(content.strip().encode(errors="surrogatepass"))


def parse_row(row: Row, shape: RowShape, remark: Remark) -> str | Conversation | TokenRow:
    """Returns the row's content. Raises Skipped if it has nothing to train, and InputError if it is malformed."""
    if shape.split_column and (split := split_of(str(row.fields[shape.split_column]))) not in (None, "train"):
        raise Skipped(f"the column {shape.split_column} says {split}. To train on every split, set data.split=all")
    cells = _Cells(row, shape, remark)
    image_cells = {name: row.fields[name] for name in shape.image_columns}
    has_images = not all(map(is_blank, image_cells.values()))
    if "text" in shape.columns:
        if not (text := cells.text("text")).strip():
            raise Skipped("the text is empty")
        if has_images:
            return Conversation(with_images(_caption(text, row.where), row, image_cells, shape.image_settings, remark))
        if cells.looks_like_messages("text"):
            remark(f"{shape.columns['text']} looks like messages, but is trained as plain text, brackets and all")
        return text
    if "ids" in shape.columns:
        if has_images or not is_blank(row.fields.get("pixel_values")):
            raise InputError(f"{row.where}: token ids cannot go with images. Give the rows as text, with their images.")
        if is_blank(cells.get("ids")):
            raise Skipped("there are no tokens")
        return read_token_ids(cells.values, shape.columns, row.where)
    if row.fields.get(FINISH_REASON) == "length":
        raise Skipped(f"{FINISH_REASON} says that the answer was cut off, so it would teach the model to stop early")
    for part, reason in (("label", "the answer is labelled false"), ("weight", "the weight is 0")):
        if cells.flag(part) is False:
            raise Skipped(reason)
    turns = cells.messages("messages") if "messages" in shape.columns else _prompt_and_answer_turns(cells, remark)
    if shape.pairs and not (turns and turns[-1].trained):
        raise InputError(f"{row.where}: {PAIRS_ADVICE}")
    if not any(turn.trained for turn in turns):
        raise Skipped("there is no answer")
    if (system := cells.text("system")).strip():
        if turns[0].role != "system":
            turns = [Turn("system", system), *turns]
        elif turns[0].text.strip() != system.strip():
            remark(f"the column {shape.columns['system']} is not used, as the conversation has a system message")
    turns = with_images(turns, row, image_cells, shape.image_settings, remark)
    if turns[0].trained or any(turn.role == "user" and not turn.text.strip() for turn in turns):
        remark("the prompt is empty, so the answer is trained after no question")
    tools = read_tools(cells.values["tools"], row.where) if "tools" in shape.columns else None
    return Conversation(turns, tools, cells.settings())


def _caption(text: str, where: str) -> list[Turn]:
    """Returns the turns of a row that has images and plain text. The images are the question, and the text answers."""
    marks = re.match(rf"(\s*{TYPED_MARK})*\s*", text)
    assert marks
    if TYPED_MARK in (caption := text[marks.end() :]):
        raise InputError(f"{where}: plain text can only follow its images. Give other rows as messages.")
    if not caption:
        raise Skipped("the text is empty")
    return [Turn("user", TYPED_MARK * marks[0].count(TYPED_MARK)), Turn("assistant", caption, trained=True)]


def answer_turns(row: Row, shape: RowShape, remark: Remark) -> list[Turn]:
    """Returns the turns in the answer's column alone."""
    return _Cells(row, shape, remark).turns("completion", "assistant")


def _prompt_and_answer_turns(cells: "_Cells", remark: Remark) -> list[Turn]:
    """Returns the turns of a row that has separate columns for its prompt and its answer."""
    context, answer = cells.turns("prompt", "user"), cells.turns("completion", "assistant")
    if context and (extra := cells.text("input")).strip():
        context[-1] = context[-1]._replace(text="\n\n".join(filter(None, (context[-1].text, extra))))
    context = [turn._replace(trained=False) for turn in cells.messages("history") + context]
    if any(turn.role == "user" for turn in answer):
        context, answer = _without_repeated_prompt(context, answer)
    if answer and (reasoning := cells.text("reasoning")).strip():
        if answer[-1].reasoning or "</think>" in answer[-1].text:
            remark("the column of reasoning is not used, as the answer has its own")
        else:
            answer[-1] = answer[-1]._replace(reasoning=reasoning)
    return context + answer


def _without_repeated_prompt(context: list[Turn], answer: list[Turn]) -> tuple[list[Turn], list[Turn]]:
    """Returns the prompt's turns and the answer's turns, where the answer's column may repeat the prompt.

    Preference data often gives each answer as the whole conversation.
    """
    answer_texts = [(turn.role, turn.shown_text.strip()) for turn in answer]
    prompt_texts = [
        (turn.role, turn.shown_text.strip()) for turn in context if turn.role != "system" and turn.text.strip()
    ]
    for start in range(len(answer_texts) - len(prompt_texts) + 1):
        if answer_texts[start : start + len(prompt_texts)] == prompt_texts:
            system_turns = [turn for turn in context if turn.role == "system" and answer[0].role != "system"]
            end = start + len(prompt_texts)
            return system_turns + [turn._replace(trained=False) for turn in answer[:end]], answer[end:]
    return context, answer


class _Cells:
    """A row's values by the part that they play, such as "prompt". `shapes.COLUMN_NAMES` lists the parts."""

    def __init__(self, row: Row, shape: RowShape, remark: Remark) -> None:
        self._where, self._columns, self._remark = row.where, shape.columns, remark
        self._is_table = row.is_table
        self.values = {part: _cell(row, name, shape.columns.values(), remark) for part, name in shape.columns.items()}
        self.get = self.values.get

    def text(self, part: str) -> str:
        """Returns a part's text.

        Spaces around a one-line value are removed, but indentation stays, as it may be code.
        """
        if part not in self.values:
            return ""
        text = as_text(self.values[part], self._where, self._columns[part])
        return text if "\n" in text or text.startswith("  ") else text.strip(" ")

    def messages(self, part: str) -> list[Turn]:
        value = self.get(part)
        return [] if is_blank(value) else read_messages(value, self._where, self._columns[part], self._remark)

    def turns(self, part: str, role: str) -> list[Turn]:
        """Returns the messages that a part holds, or else its text as one turn of this role."""
        if part not in self.values:
            return []
        if self._holds_messages(part):
            return self.messages(part)
        text, value, column = self.text(part), self.values[part], self._columns[part]
        if self._is_table and _HOLDS_PARTS.match(text):
            self._remark(f"{column} looks like parts of content, but counts as text, brackets and all")
        elif role == "assistant" and isinstance(value, float) and value.is_integer():
            self._remark(f"{column} is a whole number, and is trained without decimals. To keep them, save it as text")
        elif role == "assistant" and self._is_table and _AS_PANDAS_PRINTS.fullmatch(text):
            self._remark(f"{column} is trained as it stands, though pandas writes 4.0 for 4 and True for true")
        return [Turn(role, text, trained=role == "assistant" and bool(text.strip()))]

    def flag(self, part: str) -> bool | None:
        if part not in self.values or is_blank(self.values[part]):
            return None
        if (value := as_bool(self.values[part])) is None:
            self._remark(f"the column {self._columns[part]} is neither true nor false, and is not used")
        return value

    def settings(self) -> dict[str, Any]:
        """Returns the variables that the row passes to the chat template."""
        settings = undo_arrow_changes(as_structure(self.get("settings"), self._where, "chat_template_kwargs")) or {}
        if not isinstance(settings, dict):
            raise InputError(
                f'{self._where}: chat_template_kwargs must be an object, like {{"enable_thinking": true}}.'
            )
        thinking = self.flag("enable_thinking")
        return settings if thinking is None else {"enable_thinking": thinking} | settings

    def looks_like_messages(self, part: str) -> bool:
        """Returns whether a part is a string that holds messages, and not other JSON that happens to have a `role`."""
        if not (isinstance(value := self.values[part], str) and _HOLDS_MESSAGES.match(value)):
            return False
        with suppress(InputError):
            return any(_is_message(item, self._where) for item in _as_list(as_structure(value, self._where, part)))
        return True

    def _holds_messages(self, part: str) -> bool:
        value = self.values[part]
        if not isinstance(value, str):
            has_objects = isinstance(value, list) and any(isinstance(item, dict) for item in value)
            return has_objects or any(_is_message(item, self._where) for item in _as_list(value))
        if not self.looks_like_messages(part):
            return False
        column = self._columns[part]
        if not (self._is_table or is_named_for_messages(column)):
            self._remark(f"{column} looks like messages but is a string, so it counts as text")
            return False
        try:
            as_structure(value, self._where, part)
        except InputError:
            self._remark(f"{column} looks like messages but cannot be read as such, so it counts as text")
            return False
        if value.lstrip().startswith("{"):
            self._remark(f"{column} is read as a message, so its brackets and keys are not trained")
        return True


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _is_message(item: Any, where: str) -> bool:
    if isinstance(item, str) and _HOLDS_MESSAGES.match(item):
        item = as_structure(item, where, "a message")
    fields = {key.strip().lower(): value for key, value in item.items()} if isinstance(item, dict) else {}
    has_role = str(fields.get("role") or fields.get("from")).strip().lower().replace("-", "_") in ROLES
    return has_role and not fields.keys().isdisjoint(_CONTENT_KEYS)


def _cell(row: Row, column: str, used_columns: Collection[str], remark: Remark) -> Any:
    """Returns a column's value.

    The recipe may name a path into nested objects, like `answer.text`. Keys along that path which none of
    `used_columns` reads get a warning.
    """
    if column in row.fields:
        return row.fields[column]
    value: Any = row.fields
    prefix = ""
    for step in column.split("."):
        if isinstance(value, str) and value.lstrip().startswith("{"):
            value = as_structure(value, row.where, column)
        if not isinstance(value, dict) or step not in value:
            raise InputError(f"{row.where}: this row has no {column}.")
        for key in value if prefix else ():
            is_used = any(
                f"{path}.".startswith(f"{prefix}{key}.") or prefix.startswith(f"{path}.") for path in used_columns
            )
            if not (is_used or is_blank(value[key]) or is_metadata_column(key)):
                remark(f"the key {prefix}{key:.40} is not used")
        value, prefix = value[step], f"{prefix}{step}."
    return value
