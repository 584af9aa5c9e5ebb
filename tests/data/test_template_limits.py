"""Tests that a chat template's work and memory are bounded, and that the bounds change no real template's output."""

import tracemalloc

import pytest
from jinja2.sandbox import ImmutableSandboxedEnvironment
from transformers.utils.chat_template_utils import render_jinja_template

from orchestrator.data.chat import meter
from orchestrator.data.chat.template import ChatTemplate, TemplateRefused
from orchestrator.messages.errors import InputError
from tests.data.real_templates import FOLDER, TOKENS
from tests.data.workspace import ROWS, assistant, call, result, tool, turns, user

MESSAGES = turns("Hello, world", "Hi there")
BIG = "{% set big = 'a' * 30000 %}"
NESTED_TUPLES = "{% set ns = namespace(x=(1,), y=(1,)) %}{% for _ in range(60) %}"
NESTED_TUPLES += "{% set ns.x = (ns.x, ns.x) %}{% set ns.y = (ns.y, ns.y) %}{% endfor %}"


def applied_repeatedly(expression, start="'ab'"):
    """Returns a template that sets `ns.x` to the expression 99 times, beginning from `start`."""
    return (
        f"{{% set ns = namespace(x={start}) %}}{{% for _ in range(99) %}}{{% set ns.x = {expression} %}}{{% endfor %}}"
    )


def evaluated_often(expression):
    """Returns a template that evaluates the expression 9,999 times, with a long string in `big`."""
    return BIG + f"{{% for _ in range(9999) %}}{{% if {expression} %}}{{% endif %}}{{% endfor %}}"


UNBOUNDED = [
    *map(applied_repeatedly, ["ns.x + ns.x", "ns.x ~ ns.x", "ns.x * 2", "[ns.x, ns.x] | join", "ns.x.join('abc')"]),
    *map(
        applied_repeatedly,
        ["'%s%s' % (ns.x, ns.x)", "'{0}{0}'.format(ns.x)", "ns.x.replace('a', 'aa')", "ns.x | tojson"],
    ),
    *(applied_repeatedly(expression, "[1]") for expression in ("ns.x + ns.x", "[ns.x, ns.x] | sum(start=[])")),
    applied_repeatedly("ns.x * ns.x", "3"),
    "{% set ns = namespace(x='a') %}{% for _ in range(99) %}{% set ns.x %}{{ ns.x }}{{ ns.x }}{% endset %}{% endfor %}",
    *(
        f"{BIG}{{{{ {expression} }}}}"
        for expression in [
            *("'a' * 10**9", "10**9 * [0]", "9 ** (9 ** 9)", "1 | round(-(10**9))", "(1).to_bytes(10**9, 'big')"),
            *("'a' | center(10**9)", "'a'.ljust(10**9)", "'a'.zfill(10**9)", "'\\t'.expandtabs(10**9)"),
            *("'%999999999d' % 1", "'%*d' % (10**9, 1)", "'%(a)999999999d' % {'a': 1}", "'%.999999999f' | format(1)"),
            *("'{:999999999}'.format(1)", "'{:{}{}}'.format(1, '99999', '9999')", "'%999999999d' is odd"),
            *("('{:999999999}' | safe).format(1)", "'{a:999999999}'.format_map({'a': 1})", "'a\\nb' | indent(10**9)"),
            *("[[1]] | tojson(indent=10**9)", "big | list | tojson(separators=[big, big])", "big | join(big)"),
            *("big | replace('a', big)", "big.replace('', big)", "big.translate({97: big})", "big.encode() * 10**5"),
            *("[1] | batch(10**9, 0) | list", "[1] | slice(10**9) | list", "big | wordwrap(1, wrapstring=big)"),
            *("['a'] | map('center', 10**9) | list", "[big] * 30000", "big | map('replace', 'a', big) | list"),
        ]
    ),
    *(
        f"{NESTED_TUPLES}{{{{ {expression} }}}}"
        for expression in [
            *("ns.x", "ns", "ns.x | tojson", "ns.x ~ ''", "ns.x == ns.y", "ns.x in [ns.y]", "{ns.x: 1} | length"),
            *("{}[ns.x]", "{}.get(ns.x)", "raise_exception(ns.x)", "'{0.x}'.format(ns)", "[ns.x, ns.y] | sort"),
            *("[ns.x] | select('eq', ns.y) | list", "[ns.x] | select | join"),
        ]
    ),
    "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}",
    "{% for a in range(9999) %}{% for b in range(9999) if false %}{% endfor %}{% endfor %}",
    "{% for a in range(9999) %}" + "text " * 2000 + "{% endfor %}",
    "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(50) }}",
    "{% for a in [1, 2] recursive %}{% if loop.depth < 50 %}{{ loop([1, 2]) }}{% endif %}{% endfor %}",
    *map(evaluated_often, ["'b' in big", "big[1:]", "big.count('b')", "range(9999) | list", "big | max"]),
    "{{ 1 }}" * 40_000,
    "{{a}}" * 40_000,
]
ORDINARY = [
    "{{ '-' * 20 }}{{ 2 ** 10 }}{{ 7 % 3 }}{{ '%5s|%.2f' % ('a', 1.5) }}{{ '{:>6}|{x!r}'.format(1, x='a') }}",
    "{{ messages | map(attribute='role') | map('title') | join(', ') | center(30) | indent(2, true) }}",
    "{% for pair in messages | batch(3, 0) %}{{ pair | tojson(indent=2) }}{{ loop.cycle('a', 'b') }}{% endfor %}",
    "{{ 'user' in messages | map(attribute='role') }}{{ messages[::-1][0] == messages[-1] }}{{ 1 < 2 < 3 }}",
    "{{ ', '.join(messages | selectattr('role', 'eq', 'user') | map(attribute='content')) | wordwrap(5) }}",
    "{% for key, value in messages[0] | dictsort if value %}{{ key ~ value.split(',')[0].ljust(9) }}{% endfor %}",
    "{% set a, b = 1, [2] %}{% filter upper %}x{{ b + [a] }}{% endfilter %}{{ ('{}<' | safe).format('<') }}",
    "{% macro m(a, b=2) %}{{ a - b }}{{ caller() }}{% endmacro %}{% call m(*[5], **{'b': 1}) %}c{% endcall %}",
    "{% generation %}{{ [3, 1, 3] | unique | sort | sum }}{{ 2.567 | round(1) }}{{ dict(a=1) }}{% endgeneration %}",
]


def as_transformers_renders(source, messages, tools=None):
    return render_jinja_template([messages], tools=tools, chat_template=source, **TOKENS)[0][0]


@pytest.mark.parametrize("source", UNBOUNDED, ids=lambda source: source[-60:])
def test_a_template_without_a_bound_is_stopped_before_it_takes_the_memory(source, monkeypatch):
    monkeypatch.setattr(meter, "BASE_STEPS", 100_000)
    monkeypatch.setattr(meter, "BASE_CHARS", 400_000)
    with pytest.raises(InputError, match=r"The chat template of the model .*: the limit"):
        template = ChatTemplate(source, {})
        tracemalloc.start()
        try:
            template.render(MESSAGES, {})
        finally:
            peak_bytes = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            assert peak_bytes < 10_000_000


def test_preparing_data_stops_at_the_first_render_that_goes_over(workspace):
    with pytest.raises(InputError, match=r"chat-model builds too much text: the limit .* 10,\d{3},\d{3} characters"):
        workspace.with_template(applied_repeatedly("ns.x + ns.x")).prepare(ROWS)


@pytest.mark.parametrize("source", ORDINARY)
def test_ordinary_uses_of_the_same_operations_give_what_transformers_gives(source):
    assert ChatTemplate(source, TOKENS).render(MESSAGES, {}) == as_transformers_renders(source, MESSAGES)


@pytest.mark.parametrize("name", ["qwen3", "gptoss", "deepseekv4_1_flash"])
def test_long_conversations_and_the_largest_rows_fit(name):
    source, tools = (FOLDER / f"{name}.jinja").read_text(encoding="utf-8"), [tool("add", a="integer")]
    exchange = [user("Add."), assistant("", tool_calls=[call("add", a=1)]), result("1"), assistant("One.")]
    for messages in (exchange * 100, turns("word " * 3_000_000, "Yes.")):
        ours = ChatTemplate(source, TOKENS).render(messages, {"tools": tools})
        assert ours.endswith(as_transformers_renders(source, messages, tools)[-5000:])


@pytest.mark.parametrize(
    "expression",
    [
        *("''.__class__.__name__", "messages[0].__class__.__name__", "messages[0].update({})", "messages.pop()"),
        *("messages[0].pop('role')", "'{0.__class__.__name__}'.format(1)", "ns._Namespace__attrs.clear()"),
        *("ns.f('')", "loop._iterator.x", "loop.__class__.__name__", "(ns | attr('__class__')).__name__"),
    ],
)
def test_what_jinjas_sandbox_forbids_is_not_let_through_by_the_cache_of_safe_attributes(expression):
    source = "{% set ns = namespace(f='{0.__class__.__name__}'.format) %}{% for _ in [1] %}{{ X }}{% endfor %}"
    source = source.replace("X", expression)
    with pytest.raises(Exception, match="unsafe"):
        ImmutableSandboxedEnvironment().from_string(source).render(messages=MESSAGES)
    template = ChatTemplate(source, {})
    for _ in range(2):
        with pytest.raises(TemplateRefused, match="unsafe"):
            template.render(MESSAGES, {})


def test_a_batch_of_rows_holds_only_some_of_their_renders_at_a_time(workspace):
    padding = "{{ ' ' * 4000000 if loop.last }}"
    answer = "{% if m.role == 'assistant' %}{{ eos_token }}" + padding + "{% endif %}"
    template = "{% for m in messages %}{{ m.role + ': ' + m.content }}" + answer + "{% endfor %}"
    workspace = workspace.with_template(template + "{{ 'assistant: ' if add_generation_prompt }}")
    rows = [{"prompt": f"What is {n} plus 1?", "completion": str(n + 1)} for n in range(60)]
    tracemalloc.start()
    try:
        assert len(workspace.examples(workspace.prepare(rows, eval_fraction=0))) == len(rows)
        assert tracemalloc.get_traced_memory()[1] < 120_000_000
    finally:
        tracemalloc.stop()
