"""Render a conversation as transformers does, in Jinja's sandbox."""

import json
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from types import BuiltinMethodType
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

Message = dict[str, Any]

DEFAULT_TEMPLATE = """\
{%- if tools %}{{ 'Tools: ' + tools | tojson + '\\n' }}{% endif %}
{%- for message in messages %}
    {{- ('' if loop.first else '\\n') + message.role | capitalize + ':' }}
    {%- if message.content %}{{ ' ' + message.content }}{% endif %}
    {%- for call in message.tool_calls or [] %}
        {{- ' <tool_call>' + call.function | tojson + '</tool_call>' }}
    {%- endfor %}
    {%- if message.role == 'assistant' %}{{ eos_token }}{% endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '\\nAssistant:' }}{% endif %}"""

_TODAY = datetime(2025, 1, 1)  # The real date would give the same data another fingerprint every day.
_OF_A_DICT = frozenset(dir(dict))
_HARMLESS = {
    str: frozenset(("strip", "lstrip", "rstrip", "split", "startswith", "endswith", "replace")),
    dict: frozenset(("get", "items", "keys", "values")),
    LoopContext: frozenset(("first", "last", "index", "index0")),
}


class TemplateRefused(Exception):
    """The template raised."""


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self.special_tokens = special_tokens
        try:
            tree = (environment := _environment()).parse(source)
            self.variables = {name.name for name in tree.find_all(jinja2.nodes.Name)}
            self._compiled = environment.from_string(tree)
        except (jinja2.TemplateError, RecursionError) as error:
            raise TemplateRefused(str(error)) from error
        self._known = {**self._compiled.globals, "documents": None, "tools": None, **special_tokens}

    def render(self, messages: Sequence[Message], settings: Mapping[str, Any], *, prompt: bool = False) -> str:
        """`settings` are the template's other variables, like `tools` and `enable_thinking`."""
        variables = {**self._known, **settings, "messages": messages, "add_generation_prompt": prompt}
        compiled = self._compiled
        try:  # Not `render`, which spends longer on merging its globals than a short template takes.
            context = Context(compiled.environment, variables, None, compiled.blocks)
            return "".join(compiled.root_render_func(context))
        except Exception as error:  # A template is a program, and can raise anything.
            raise TemplateRefused(str(error) or type(error).__name__) from error


def to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which models have never seen."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys, default=str
    )


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class _GenerationTag(Extension):
    """Accepts `{% generation %}` blocks, and renders what they hold."""

    tags = {"generation"}

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.CallBlock(self.call_method("_body"), [], [], body).set_lineno(line)

    def _body(self, caller: Callable[[], str]) -> str:
        return caller()


class _Sandbox(ImmutableSandboxedEnvironment):
    """Most of a render goes into the sandbox's checks, so what they always allow is answered at once."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        kind = type(obj)
        if kind is dict and attribute not in _OF_A_DICT:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if attribute in _HARMLESS.get(kind, ()):
            return getattr(obj, attribute)
        if kind is Namespace and attribute[0] != "_" and (value := getattr(obj, attribute, None)) is not None:
            return value
        return super().getattr(obj, attribute)

    def call(self, context: Context, obj: Any, /, *args: Any, **kwargs: Any) -> Any:
        if type(obj) is BuiltinMethodType and obj.__name__ in _HARMLESS.get(type(obj.__self__), ()):
            kwargs.pop("_loop_vars", None)
            kwargs.pop("_block_vars", None)
            return obj(*args, **kwargs)
        return super().call(context, obj, *args, **kwargs)


def _environment() -> jinja2.Environment:
    """A template comes from a stranger's repository."""
    environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols])
    environment.filters["tojson"] = to_json
    environment.globals.update(raise_exception=_refuse, strftime_now=_TODAY.strftime)
    return environment
