"""Read the definitions of tools, and the calls to them, in the conventions of the common trainers and APIs."""

from contextlib import suppress
from typing import Any

from orchestrator.data.formats.json_rows import parse_cell
from orchestrator.data.rows.cells import as_structure, as_text, is_blank, undo_arrow_changes
from orchestrator.data.rows.turns import Call
from orchestrator.data.tally import Remark
from orchestrator.messages.errors import InputError

# Under these keys of a JSON Schema, a string is text even if it looks like JSON.
_TEXT_KEYS = ("description", "title", "default", "example", "examples", "pattern", "const", "format")
# A call may have its arguments under any of these keys.
_ARGUMENT_KEYS = ("arguments", "parameters", "input", "args")
# These keys of a call hold no content, so leaving them unused needs no warning.
_METADATA_KEYS = ("name", "function", "type", "id", "call_id", "index", "status")


def read_tools(value: Any, where: str) -> list[Any] | None:
    """Returns the definitions of tools in OpenAI's form, or None if there are none."""
    tools = _items(value, where, "tools")
    if not all(isinstance(tool, dict) for tool in tools):
        raise InputError(f"{where}: tools must be a list of objects.")
    return [_as_function_tool(undo_arrow_changes(_parse_nested_json(tool, where))) for tool in tools] or None


def read_calls(value: Any, where: str, what: str, remark: Remark) -> tuple[Call, ...]:
    """Returns the tool calls in a value. `where` is the row's file and line, and `what` names the message in errors."""
    return tuple(_read_call(call, where, what, remark) for call in _items(value, where, f"the tool call in {what}"))


def _items(value: Any, where: str, what: str) -> list[Any]:
    value = as_structure(value, where, what)
    items = [] if is_blank(value) else value if isinstance(value, list) else [value]
    return [as_structure(item, where, what) for item in items]


def _as_function_tool(tool: dict[str, Any]) -> dict[str, Any]:
    """Wraps a bare definition of a function in OpenAI's form."""
    if "function" in tool:
        return tool
    return {"type": "function", "function": {k: v for k, v in tool.items() if (k, v) != ("type", "function")}}


def _parse_nested_json(schema: Any, where: str) -> Any:
    """Parses the strings of JSON in a schema. Data sets often store a part that differs between tools that way."""
    if isinstance(schema, dict):
        return {
            key: value if key in _TEXT_KEYS and isinstance(value, str) else _parse_nested_json(value, where)
            for key, value in schema.items()
        }
    if isinstance(schema, str) and schema.startswith(("{", "[")):
        with suppress(InputError):
            return parse_cell(schema, where, "tools")
    return schema


def _read_call(call: Any, where: str, what: str, remark: Remark) -> Call:
    function = as_structure(call.get("function"), where, what) or call if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise InputError(f"{where}: a tool call in {what} does not name its function.")
    arguments_key = next(filter(function.get, _ARGUMENT_KEYS), "arguments")
    for fields in (call, function):
        for key, value in fields.items():
            if not (key in _METADATA_KEYS or (key == arguments_key and fields is function) or is_blank(value)):
                remark(f"the key {key:.40} of a tool call is not used")
    arguments: Any = function.get(arguments_key) or {}
    if isinstance(arguments, str):  # OpenAI sends a string, which most templates would quote a second time.
        arguments = as_structure(arguments, where, f"the arguments of the tool call in {what}") or {}
    else:
        if isinstance(arguments, dict) and None in arguments.values():
            remark("arguments that are null are left out. To keep them, write the arguments as a JSON string")
        arguments = undo_arrow_changes(arguments)
    return Call(function["name"], arguments, as_text(call.get("call_id") or call.get("id"), where, "a call's id"))
