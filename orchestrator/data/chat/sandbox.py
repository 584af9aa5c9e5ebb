"""Jinja's sandbox, with a meter on everything that can take time or memory.

Jinja's own sandbox keeps a template from reaching Python, but lets it loop and allocate without end. It has hooks for
calls, filters and some operators. The rest is metered by probes: hidden filters that charge the meter, which are
inserted into the template's syntax tree before it is compiled.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from functools import wraps
from types import BuiltinMethodType
from typing import Any, TypeVar

from jinja2 import nodes
from jinja2.runtime import Context, LoopContext, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment, SandboxedEscapeFormatter, SandboxedFormatter, safe_range
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer
from markupsafe import Markup

from orchestrator.data.chat import costs
from orchestrator.data.chat.meter import ITEM_CHARS, MAX_INTEGER_BITS, METER, SCANNED_PER_STEP, OverLimit, check_bits

F = TypeVar("F", bound=Callable[..., Any])

MAX_NODES = 30_000
_SHORT_CHARS = 64  # A constant of this length costs no more than its node's step.
_OBJECT_CHARS = 256  # A namespace or another small object counts as this many characters.
_DICT_ATTRIBUTES = frozenset(dir(dict))
_DATA_TYPES = frozenset((str, int, float, bool, list, dict, type(None)))
_MISSING = object()
_DIGITS = re.compile(r"\d+")
# The body of such a node may run many times.
_REPEATED = (nodes.For, nodes.Macro, nodes.CallBlock, nodes.Block)


class MeteredSandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("*", "**", "%"))

    def __init__(self, filters: Mapping[str, Callable[..., Any]], **options: Any) -> None:
        super().__init__(optimized=False, **options)
        self._approved: set[tuple[type, str]] = set()
        del self.globals["lipsum"]  # `lipsum` writes random text of any length.
        self.filters = _metered({**self.filters, **filters}, costs.FILTERS, costs.FREE_FILTERS) | _PROBES
        self.tests = _metered(self.tests, costs.TESTS, costs.FREE_TESTS)

    def with_probes(self, tree: nodes.Template) -> nodes.Template:
        """Changes the tree so that its loops, output, sums and comparisons report to the meter."""
        if sum(1 for _ in tree.find_all(nodes.Node)) > MAX_NODES:
            raise OverLimit(f"is too long: the limit is {MAX_NODES:,} names, values and operations")
        _Instrumenter().visit(tree)
        tree.set_environment(self)
        return tree

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Looks up an attribute, and skips Jinja's safety checks where this type and name have already passed them.

        Those checks would take most of a render's time.
        """
        kind = type(obj)
        if kind is dict and attribute not in _DICT_ATTRIBUTES:  # Jinja checks attributes, and never an item.
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if (kind, attribute) in self._approved:
            value = getattr(obj, attribute, _MISSING)
            # Any other value may be a string's `format` method, which Jinja must wrap.
            if type(value) in _DATA_TYPES or (kind in (str, dict) and value is not _MISSING):
                return value
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        is_safe = super().is_safe_attribute(obj, attr, value)
        if is_safe and type(obj) in (str, dict, LoopContext, Namespace):
            self._approved.add((type(obj), attr))
        return is_safe

    def call(self, context: Context, obj: Any, /, *args: Any, **kwargs: Any) -> Any:
        # The body of a macro or a loop is charged by its own probes.
        if type(obj) in (Macro, LoopContext):
            return super().call(context, obj, *args, **kwargs)
        kwargs.pop("_loop_vars", None)
        kwargs.pop("_block_vars", None)
        meter, subject, name = METER.get(), getattr(obj, "__self__", None), getattr(obj, "__name__", "")
        if type(subject) is dict and name in ("get", "items", "keys", "values"):
            if args:
                meter.measure(args[0])
            return self._call_method(context, obj, args, kwargs)
        if obj is safe_range or (obj in (Namespace, dict) and all(type(arg) is dict for arg in args)):
            keys = len(kwargs) + sum(len(arg) for arg in args if type(arg) is dict)
            meter.spend(0, _OBJECT_CHARS + ITEM_CHARS * keys)
            return super().call(context, obj, *args, **kwargs)
        charges = costs.TEXT_METHODS if isinstance(subject, str) else costs.OTHER_METHODS
        arguments = [subject, *args]
        charge = costs.linear if getattr(obj, "is_linear", False) is True else charges.get(name, costs.worst)
        charge(meter, arguments, kwargs)
        return meter.keep(self._call_method(context, obj, arguments[1:], kwargs))

    def _call_method(self, context: Context, obj: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        # A built-in method takes no Jinja context, so it can be called directly.
        if type(obj) is BuiltinMethodType and self.is_safe_callable(obj):
            return obj(*args, **kwargs)
        return super().call(context, obj, *args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        meter = METER.get()
        costs.operator(meter, operator, left, right)
        return meter.keep(super().call_binop(context, operator, left, right))

    def call_filter(self, name: str, *args: Any, **kwargs: Any) -> Any:
        """Refuses probes. `map` names its filter in a string, so a template could call one with a negative cost."""
        if name in _PROBES:
            raise OverLimit(f"names a filter that does not exist: {name}")
        return super().call_filter(name, *args, **kwargs)

    def wrap_str_format(self, value: Any) -> Callable[..., str] | None:
        """Meters `str.format` while it runs, since the width of one field may come from another field."""
        if super().wrap_str_format(value) is None:
            return None
        text = value.__self__
        formatter = _EscapeFormatter(self, escape=text.escape) if isinstance(text, Markup) else _Formatter(self)

        def formatted(*args: Any, **kwargs: Any) -> str:
            METER.get().spend(len(text))
            if value.__name__ == "format_map":
                (kwargs,), args = args, ()
            return type(text)(formatter.vformat(text, args, kwargs))  # type: ignore[no-any-return]

        return as_linear(formatted)


def as_linear(function: F) -> F:
    """Marks one of orch's own functions, so that a call to it is charged only for reading its arguments."""
    function.is_linear = True  # type: ignore[attr-defined]
    return function


class _Formatter(SandboxedFormatter):
    def convert_field(self, value: Any, conversion: str | None) -> Any:
        meter = METER.get()
        meter.spend(0, meter.measure(value))
        return super().convert_field(value, conversion)

    def format_field(self, value: Any, format_spec: str) -> Any:
        METER.get().spend(len(format_spec), sum(map(costs.width_of, _DIGITS.findall(format_spec))))
        return super().format_field(value, format_spec)


class _EscapeFormatter(_Formatter, SandboxedEscapeFormatter):
    pass


def _metered(table: Mapping[str, Any], charges: Mapping[str, costs.Charge], free: frozenset[str]) -> dict[str, Any]:
    """Returns the table of filters or tests, with a charge on each function that is not `free`."""
    return {
        name: function if name in free else _with_charge(function, charges.get(name, costs.worst))
        for name, function in table.items()
    }


def _with_charge(function: Callable[..., Any], charge: costs.Charge) -> Callable[..., Any]:
    first = int(hasattr(function, "jinja_pass_arg"))  # Such a function gets Jinja's context before its subject.

    @wraps(function)
    def metered(*args: Any, **options: Any) -> Any:
        meter, arguments = METER.get(), list(args[first:])
        charge(meter, arguments, options)
        return meter.keep(function(*args[:first], *arguments, **options))

    return metered


def _charge_steps(count: int) -> None:
    """Charges the steps of one pass through the body of a loop or a macro."""
    meter = METER.get()
    meter.steps -= count
    if meter.steps < 0:
        meter.check()


def _charge_output(value: Any) -> Any:
    """Charges a value that is output, or joined with `~`."""
    meter = METER.get()
    size = len(value) if type(value) is str else meter.measure(value)
    meter.chars -= size + ITEM_CHARS
    if meter.chars < 0:
        meter.check()
    return value


def _charge_copy(value: Any) -> Any:
    """Charges an operand of `+`, or a list or a slice that has just been made."""
    meter = METER.get()
    if type(value) is str:
        meter.chars -= len(value)
        if meter.chars < 0:
            meter.check()
        return value
    return meter.keep(value)


def _charge_read(value: Any) -> Any:
    """Charges a value that may be scanned in full, as in a comparison."""
    if type(value) is int or (type(value) is str and len(value) < SCANNED_PER_STEP):
        return value
    return METER.get().read(value)[0]


def _charge_search(value: Any) -> Any:
    """Charges the right side of `in`. Looking a key up in a dict is free."""
    return value if type(value) is dict else _charge_read(value)


def _charge_subtraction(value: Any) -> Any:
    """Charges an operand of `-`, which may be a number or the keys of an object."""
    if type(value) is int and value.bit_length() <= MAX_INTEGER_BITS:
        return value
    return METER.get().keep(_charge_read(value))


# The names have a space, so that a template cannot write them as filters.
_PROBES = {
    f"probe {function.__name__}": function
    for function in (_charge_steps, _charge_output, _charge_copy, _charge_read, _charge_search, _charge_subtraction)
}


def _probe(function: Callable[[Any], Any], node: nodes.Expr) -> nodes.Expr:
    """Returns a node that passes the value of `node` through the probe `function`."""
    return nodes.Filter(node, f"probe {function.__name__}", [], [], None, None, lineno=node.lineno)


def _is_small_constant(node: nodes.Node) -> bool:
    if isinstance(node, nodes.List | nodes.Tuple):
        return all(map(_is_small_constant, node.items))
    return isinstance(node, nodes.Const) and len(str(node.value)) <= _SHORT_CHARS


def _own_nodes(node: nodes.Node) -> Iterator[nodes.Node]:
    """Yields the nodes that run once for each pass through `node`.

    The bodies of inner loops and macros are left out.
    """
    for child in node.iter_child_nodes():
        yield child
        if isinstance(child, _REPEATED):
            for outside in child.iter_child_nodes(exclude=("body",)):
                yield from (outside, *outside.find_all(nodes.Node))
        else:
            yield from _own_nodes(child)


class _Instrumenter(NodeTransformer):
    """Inserts the probes into a syntax tree."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        count = 1 + sum(1 for _ in _own_nodes(node)) if isinstance(node, _REPEATED) else 0
        test_count = len(list(node.test.find_all(nodes.Node))) if isinstance(node, nodes.For) and node.test else 0
        super().generic_visit(node)
        if isinstance(node, _REPEATED):
            node.body.insert(0, nodes.ExprStmt(_probe(_charge_steps, nodes.Const(count)), lineno=node.lineno))
        if isinstance(node, nodes.For) and node.test:  # An item that fails the test never reaches the body.
            node.test = nodes.Or(_probe(_charge_steps, nodes.Const(1 + test_count)), node.test)
        if isinstance(node, nodes.Call | nodes.Filter | nodes.Test):
            node.dyn_args = node.dyn_args and _probe(_charge_read, node.dyn_args)
            node.dyn_kwargs = node.dyn_kwargs and _probe(_charge_read, node.dyn_kwargs)
        return _with_probes(node)


def _with_probes(node: nodes.Node) -> nodes.Node:
    def unless_small(function: Callable[[Any], Any], part: nodes.Expr) -> nodes.Expr:
        return part if _is_small_constant(part) else _probe(function, part)

    match node:
        case nodes.Const(value=int(value)):
            check_bits(value.bit_length())
        case nodes.Output() | nodes.Concat():
            node.nodes = [_probe(_charge_output, part) for part in node.nodes]
        # An operand that is itself a sum is skipped, since its own operands are charged.
        case nodes.Add():
            node.left, node.right = (
                part if isinstance(part, nodes.Add) else unless_small(_charge_copy, part)
                for part in (node.left, node.right)
            )
        case nodes.Sub():
            node.left, node.right = (unless_small(_charge_subtraction, part) for part in (node.left, node.right))
        case nodes.Compare(ops=[operand]) if operand.op in ("eq", "ne") and _is_small_constant(operand.expr):
            pass
        case nodes.Compare():
            node.expr = unless_small(_charge_read, node.expr)
            for operand in node.ops:
                is_search = operand.op in ("in", "notin") and len(node.ops) == 1
                operand.expr = unless_small(_charge_search if is_search else _charge_read, operand.expr)
        case nodes.Getitem(arg=nodes.Slice()):
            return _probe(_charge_copy, node)
        case nodes.Getitem():
            node.arg = unless_small(_charge_read, node.arg)
        case nodes.Pair():
            node.key = unless_small(_charge_read, node.key)
        case nodes.List() | nodes.Dict() | nodes.Tuple(ctx="load"):
            return unless_small(_charge_copy, node)
    return node
