"""Tools and calls to them, in any of their spellings."""

from contextlib import suppress
from typing import Any

from orchestrator.data.formats.json_rows import parse_cell
from orchestrator.data.rows.cells import as_text, is_blank, plain, structured
from orchestrator.data.rows.turns import Call
from orchestrator.data.tally import Remark
from orchestrator.messages.errors import InputError

_PROSE = ("description", "title", "default", "example", "examples", "pattern", "const", "format")
_ARGUMENTS = ("arguments", "parameters", "input", "args")
_LABELS = ("name", "function", "type", "id", "call_id", "index", "status")


def read_tools(value: Any, where: str) -> list[Any] | None:
    tools = _items(value, where, "tools")
    if not all(isinstance(tool, dict) for tool in tools):
        raise InputError(f"{where}: tools must be a list of objects.")
    return [_tool(plain(_unquoted(tool, where))) for tool in tools] or None


def read_calls(value: Any, where: str, what: str, remark: Remark) -> tuple[Call, ...]:
    return tuple(_call(call, where, what, remark) for call in _items(value, where, f"the tool call in {what}"))


def _items(value: Any, where: str, what: str) -> list[Any]:
    value = structured(value, where, what)
    items = [] if is_blank(value) else value if isinstance(value, list) else [value]
    return [structured(item, where, what) for item in items]


def _tool(tool: dict[str, Any]) -> dict[str, Any]:
    if "function" in tool:
        return tool
    return {"type": "function", "function": {k: v for k, v in tool.items() if (k, v) != ("type", "function")}}


def _unquoted(schema: Any, where: str) -> Any:
    """A part of a schema that differs from tool to tool is often kept as a string of JSON."""
    if isinstance(schema, dict):
        return {
            key: value if key in _PROSE and isinstance(value, str) else _unquoted(value, where)
            for key, value in schema.items()
        }
    if isinstance(schema, str) and schema.startswith(("{", "[")):
        with suppress(InputError):
            return parse_cell(schema, where, "tools")
    return schema


def _call(call: Any, where: str, what: str, remark: Remark) -> Call:
    function = structured(call.get("function"), where, what) or call if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise InputError(f"{where}: a tool call in {what} does not name its function.")
    used = next(filter(function.get, _ARGUMENTS), "arguments")
    for fields in (call, function):
        for key, value in fields.items():
            if not (key in _LABELS or (key == used and fields is function) or is_blank(value)):
                remark(f"the key {key:.40} of a tool call is not used")
    arguments: Any = function.get(used) or {}
    if isinstance(arguments, str):  # OpenAI sends a string, which most templates would quote a second time.
        arguments = structured(arguments, where, f"the arguments of the tool call in {what}") or {}
    else:
        if isinstance(arguments, dict) and None in arguments.values():
            remark("arguments that are null are left out. To keep them, write the arguments as a JSON string")
        arguments = plain(arguments)
    return Call(function["name"], arguments, as_text(call.get("call_id") or call.get("id"), where, "a call's id"))
