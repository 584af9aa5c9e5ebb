"""A row as plain text, a conversation or token ids."""

import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any

import xxhash

from orchestrator.data.formats import Row
from orchestrator.data.rows.calls import read_tools
from orchestrator.data.rows.cells import as_text, is_blank, plain, structured, truth
from orchestrator.data.rows.conversations import ROLES, read_messages
from orchestrator.data.rows.shapes import PAIRS, RowShape, is_about_the_row, is_named_for_messages
from orchestrator.data.rows.token_ids import TokenRow, read_token_ids
from orchestrator.data.rows.turns import Conversation, Turn
from orchestrator.data.splits import split_of
from orchestrator.data.tally import Remark
from orchestrator.messages.errors import InputError

_HOLDS_MESSAGES = re.compile(r"""\s*(\[\s*['"]?)?\{.*?['"](role|from)\\?['"]\s*:""", re.DOTALL)
_HOLDS_PARTS = re.compile(r"""\s*\[\s*\{.*?['"]type['"]\s*:\s*['"](\w+_)?text['"]""", re.DOTALL)
_SAID = ("content", "value", "text", "output", "tool_calls", "function_call", "arguments")
_AS_PANDAS_PRINTS = re.compile(r"-?\d+\.0|True|False")


class Skipped(Exception):
    """The row has nothing to train, for the reason in the message."""


class TooLong(Skipped):
    """A longer sequence would hold it."""


def row_key(meaning: str | Conversation | TokenRow) -> int:
    """Returns a hash that a row shares with its copies, whatever their formats and their system messages."""
    if isinstance(meaning, TokenRow):
        return xxhash.xxh3_64_intdigest(meaning.ids.tobytes())
    if isinstance(meaning, Conversation):
        turns = (turn for turn in meaning.turns if turn.role != "system")
        meaning = "\0".join(f"{t.role}\0{t.text.strip()}\0{[call[:2] for call in t.calls]}" for t in turns)
    return xxhash.xxh3_64_intdigest(meaning.strip().encode(errors="surrogatepass"))


def interpret(row: Row, shape: RowShape, remark: Remark) -> str | Conversation | TokenRow:
    if shape.split_column and (split := split_of(str(row.fields[shape.split_column]))) not in (None, "train"):
        raise Skipped(f"the column {shape.split_column} says {split}. To train on every split, set data.split=all")
    cells = _Cells(row, shape, remark)
    if "text" in shape.columns:
        if not (text := cells.text("text")).strip():
            raise Skipped("the text is empty")
        if cells.looks_like_messages("text"):
            remark(f"{shape.columns['text']} looks like messages, but is trained as plain text, brackets and all")
        return text
    if "ids" in shape.columns:
        if is_blank(cells.get("ids")):
            raise Skipped("there are no tokens")
        return read_token_ids(cells.values, shape.columns, row.where)
    for part, reason in (("label", "the answer is labelled false"), ("weight", "the weight is 0")):
        if cells.flag(part) is False:
            raise Skipped(reason)
    turns = cells.messages("messages") if "messages" in shape.columns else _asked_and_answered(cells, remark)
    if shape.pairs and not (turns and turns[-1].trained):
        raise InputError(f"{row.where}: {PAIRS}")
    first = next((at for at, turn in enumerate(turns) if turn.trained), None)
    if first is None:
        raise Skipped("there is no answer")
    if (system := cells.text("system")).strip():
        if turns[0].role != "system":
            turns, first = [Turn("system", system), *turns], first + 1
        elif turns[0].text.strip() != system.strip():
            remark(f"the column {shape.columns['system']} is not used, as the conversation has a system message")
    if first == 0 or any(turn.role == "user" and not turn.text.strip() for turn in turns):
        remark("the prompt is empty, so the answer is trained after no question")
    tools = read_tools(cells.values["tools"], row.where) if "tools" in shape.columns else None
    return Conversation(turns, tools, cells.settings())


def answer_in(row: Row, shape: RowShape, remark: Remark) -> list[Turn]:
    """What the answer's column holds, by itself."""
    return _Cells(row, shape, remark).turns("completion", "assistant")


def _asked_and_answered(cells: "_Cells", remark: Remark) -> list[Turn]:
    context, answered = cells.turns("prompt", "user"), cells.turns("completion", "assistant")
    if context and (extra := cells.text("input")).strip():
        context[-1] = context[-1]._replace(text="\n\n".join(filter(None, (context[-1].text, extra))))
    context = [turn._replace(trained=False) for turn in cells.messages("history") + context]
    if any(turn.role == "user" for turn in answered):
        context, answered = _without_repeat(context, answered)
    if answered and (reasoning := cells.text("reasoning")).strip():
        if answered[-1].reasoning or "</think>" in answered[-1].text:
            remark("the column of reasoning is not used, as the answer has its own")
        else:
            answered[-1] = answered[-1]._replace(reasoning=reasoning)
    return context + answered


def _without_repeat(context: list[Turn], answered: list[Turn]) -> tuple[list[Turn], list[Turn]]:
    """Preference data gives each answer as the whole conversation, with its prompt once more."""
    said = [(turn.role, turn.text.strip()) for turn in answered]
    asked = [(turn.role, turn.text.strip()) for turn in context if turn.role != "system" and turn.text.strip()]
    for start in range(len(said) - len(asked) + 1):
        if said[start : start + len(asked)] == asked:
            rules = [turn for turn in context if turn.role == "system" and answered[0].role != "system"]
            end = start + len(asked)
            return rules + [turn._replace(trained=False) for turn in answered[:end]], answered[end:]
    return context, answered


class _Cells:
    """A row's values by the part that they play."""

    def __init__(self, row: Row, shape: RowShape, remark: Remark) -> None:
        self._where, self._columns, self._remark = row.where, shape.columns, remark
        self._is_table = row.is_table
        self.values = {part: _cell(row, name, shape.columns.values(), remark) for part, name in shape.columns.items()}
        self.get = self.values.get

    def text(self, part: str) -> str:
        """Stray spaces around a one-line value go. Indentation stays, since the value may be code."""
        if part not in self.values:
            return ""
        text = as_text(self.values[part], self._where, self._columns[part])
        return text if "\n" in text or text.startswith("  ") else text.strip(" ")

    def messages(self, part: str) -> list[Turn]:
        value = self.get(part)
        return [] if is_blank(value) else read_messages(value, self._where, self._columns[part], self._remark)

    def turns(self, part: str, role: str) -> list[Turn]:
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
        if (value := truth(self.values[part])) is None:
            self._remark(f"the column {self._columns[part]} is neither true nor false, and is not used")
        return value

    def settings(self) -> dict[str, Any]:
        settings = plain(structured(self.get("settings"), self._where, "chat_template_kwargs")) or {}
        if not isinstance(settings, dict):
            raise InputError(
                f'{self._where}: chat_template_kwargs must be an object, like {{"enable_thinking": true}}.'
            )
        thinking = self.flag("enable_thinking")
        return settings if thinking is None else {"enable_thinking": thinking} | settings

    def looks_like_messages(self, part: str) -> bool:
        """Of a string. It may also be JSON that only happens to have a `role`."""
        if not (isinstance(value := self.values[part], str) and _HOLDS_MESSAGES.match(value)):
            return False
        with suppress(InputError):
            return any(_is_message(item, self._where) for item in _listed(structured(value, self._where, part)))
        return True

    def _holds_messages(self, part: str) -> bool:
        value = self.values[part]
        if not isinstance(value, str):
            has_objects = isinstance(value, list) and any(isinstance(item, dict) for item in value)
            return has_objects or any(_is_message(item, self._where) for item in _listed(value))
        if not self.looks_like_messages(part):
            return False
        column = self._columns[part]
        if not (self._is_table or is_named_for_messages(column)):
            self._remark(f"{column} looks like messages but is a string, so it counts as text")
            return False
        try:
            structured(value, self._where, part)
        except InputError:
            self._remark(f"{column} looks like messages but cannot be read as such, so it counts as text")
            return False
        if value.lstrip().startswith("{"):
            self._remark(f"{column} is read as a message, so its brackets and keys are not trained")
        return True


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _is_message(item: Any, where: str) -> bool:
    if isinstance(item, str) and _HOLDS_MESSAGES.match(item):
        item = structured(item, where, "a message")
    fields = {key.strip().lower(): value for key, value in item.items()} if isinstance(item, dict) else {}
    speaks = str(fields.get("role") or fields.get("from")).strip().lower().replace("-", "_") in ROLES
    return speaks and not fields.keys().isdisjoint(_SAID)


def _cell(row: Row, column: str, used: Collection[str], remark: Remark) -> Any:
    """A column that the recipe names may be a path into nested objects, like `answer.text`."""
    if column in row.fields:
        return row.fields[column]
    value: Any = row.fields
    inside = ""
    for step in column.split("."):
        if isinstance(value, str) and value.lstrip().startswith("{"):
            value = structured(value, row.where, column)
        if not isinstance(value, dict) or step not in value:
            raise InputError(f"{row.where}: this row has no {column}.")
        for key in value if inside else ():
            is_used = any(f"{each}.".startswith(f"{inside}{key}.") or inside.startswith(f"{each}.") for each in used)
            if not (is_used or is_blank(value[key]) or is_about_the_row(key)):
                remark(f"the key {inside}{key:.40} is not used")
        value, inside = value[step], f"{inside}{step}."
    return value
