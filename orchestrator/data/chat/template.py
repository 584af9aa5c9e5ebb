"""Render a conversation as transformers does, in Jinja's sandbox and within limits on its work and memory."""

import json
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.runtime import Context

from orchestrator.data.chat.meter import METER, Meter, OverLimit
from orchestrator.data.chat.sandbox import MeteredSandbox, as_linear
from orchestrator.messages.errors import InputError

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
MAX_TEMPLATE_CHARS = 256_000


class TemplateRefused(Exception):
    """The template could not be compiled, or raised an error on this conversation."""


class ChatTemplate:
    """A compiled chat template. `owner` names its origin in messages.

    Going over a limit raises InputError, and not TemplateRefused, since skipping the row would only run the same
    template on the next row.
    """

    def __init__(self, source: str, special_tokens: Mapping[str, str], owner: str = "the model") -> None:
        self.special_tokens, self._owner = special_tokens, owner
        try:
            if len(source) > MAX_TEMPLATE_CHARS:
                raise OverLimit(f"is too long: the limit is {MAX_TEMPLATE_CHARS:,} characters")
            tree = (environment := _environment()).parse(source)
            self.variables = {name.name for name in tree.find_all(jinja2.nodes.Name)}
            self._compiled = environment.from_string(environment.with_probes(tree))
        except OverLimit as error:
            raise self._over_limit(error) from None
        except (jinja2.TemplateError, RecursionError, SyntaxError, ValueError, MemoryError) as error:
            raise TemplateRefused(str(error)) from error
        self._base_variables = {**self._compiled.globals, "documents": None, "tools": None, **special_tokens}

    def render(self, messages: Sequence[Message], settings: Mapping[str, Any], *, prompt: bool = False) -> str:
        """Renders the messages.

        With `prompt`, the text ends by opening the assistant's turn. `settings` are the template's other variables,
        like `tools` and `enable_thinking`.
        """
        variables = {**self._base_variables, **settings, "messages": messages, "add_generation_prompt": prompt}
        compiled, reset_token = self._compiled, METER.set(Meter(variables))
        # Jinja's `render` is avoided, since merging its globals takes longer than a short template does.
        try:
            context = Context(compiled.environment, variables, None, compiled.blocks)
            return "".join(compiled.root_render_func(context))
        except OverLimit as error:
            raise self._over_limit(error) from None
        except Exception as error:  # A template is a program, and can raise anything.
            raise TemplateRefused(str(error) or type(error).__name__) from error
        finally:
            METER.reset(reset_token)

    def _over_limit(self, error: OverLimit) -> InputError:
        return InputError(f"The chat template of {self._owner} {error}. Name another with data.chat_template.")


def to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """The `tojson` filter of transformers. Jinja's own escapes HTML and sorts keys, which models have never seen."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys, default=str
    )


@as_linear
def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class _GenerationTag(Extension):
    """Accepts `{% generation %}` blocks, and renders what they hold."""

    tags = {"generation"}

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.CallBlock(self.call_method("_body"), [], [], body).set_lineno(line)

    @as_linear
    def _body(self, caller: Callable[[], str]) -> str:
        return caller()


def _environment() -> MeteredSandbox:
    """Returns a sandbox with the functions that transformers offers. A template comes from a stranger's repository."""
    extensions = [_GenerationTag, loopcontrols]
    environment = MeteredSandbox({"tojson": to_json}, trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    environment.globals.update(raise_exception=_refuse, strftime_now=_TODAY.strftime)
    return environment
