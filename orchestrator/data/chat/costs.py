"""What a template's filters, tests, methods and operators cost. Each is charged to the `Meter` before it runs.

An operation that is not listed here is charged the worst case, so one that a later Jinja adds is bounded too.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from typing import Any

from orchestrator.data.chat.meter import ITEM_CHARS, SCANNED_PER_STEP, Meter, check_bits

# The first argument is the subject: the value that is filtered or tested, or whose method is called. A charge that uses
# up an iterator in this list replaces it with an equal one.
Arguments = list[Any]
# A charge takes the meter, the arguments and the keyword arguments, and raises OverLimit if they cost too much.
Charge = Callable[[Meter, Arguments, Mapping[str, Any]], None]

FREE_FILTERS = frozenset({"abs", "attr", "count", "d", "default", "first", "last", "length", "random"})
FREE_TESTS = frozenset(
    {"boolean", "callable", "defined", "escaped", "false", "float", "integer", "iterable", "mapping", "none"}
    | {"number", "sameas", "sequence", "string", "true", "undefined"}
)
_PERCENT_WIDTHS = re.compile(r"[%)][-+ #]*+(\d*+)(?:\.(\d++))?")
_MAX_WIDTH_DIGITS = 18
_SLOW_PAIRS_PER_STEP = 10_000  # A quadratic operation pays one step for this many pairs of characters.


def linear(meter: Meter, args: Arguments, options: Mapping[str, Any]) -> None:
    """Charges an operation that reads its arguments once, and whose result is at most a few times as long."""
    _sizes(meter, args, options)


def worst(meter: Meter, args: Arguments, options: Mapping[str, Any]) -> None:
    """Charges an operation that may take quadratic time, and may repeat or pad by any of its arguments."""
    sizes = _sizes(meter, args, options)
    numbers = sum(abs(value) for value in (*args[1:], *options.values()) if isinstance(value, int))
    meter.require((1 + sum(sizes[:1])) * (1 + numbers + sum(sizes[1:])))
    meter.spend(numbers + sum(sizes) + sum(sizes) ** 2 // _SLOW_PAIRS_PER_STEP)


def _padding(meter: Meter, args: Arguments, options: Mapping[str, Any]) -> None:
    sizes = _sizes(meter, args, options)
    meter.require(sum(sizes) + sum(value for value in (*args[1:], *options.values()) if isinstance(value, int)))


def _indenting(meter: Meter, args: Arguments, options: Mapping[str, Any]) -> None:
    size = _sizes(meter, args, options)[0]
    lines = len(args[0].splitlines()) if isinstance(args[0], str) else size
    meter.spend(lines)
    meter.require(size + (1 + lines) * _width(meter, _argument(args, options, 1, "width")))


def _searching(meter: Meter, args: Arguments, options: Mapping[str, Any]) -> None:
    """Charges a search, which may compare the whole argument with the text at each of the text's characters."""
    sizes = _sizes(meter, args, options)
    meter.spend(sizes[0] * (sum(sizes) - sizes[0]) // _SLOW_PAIRS_PER_STEP)


def _splitting(meter: Meter, args: Arguments, options: Mapping[str, Any]) -> None:
    _searching(meter, args, options)
    meter.require(ITEM_CHARS * len(args[0]))
    meter.spend(0, len(args[0]))


def _replacing(meter: Meter, args: Arguments, options: Mapping[str, Any]) -> None:
    size = _sizes(meter, args, options)[0]
    old, new = _argument(args, options, 1, "old"), _argument(args, options, 2, "new")
    times = args[0].count(old) if isinstance(args[0], str) and isinstance(old, str) else size + 1
    meter.require(size + times * meter.measure(new))


def _joining(meter: Meter, args: Arguments, options: Mapping[str, Any]) -> None:
    count = _count(meter, args, options)
    size, *others = _sizes(meter, args, options)
    meter.require(size + count * sum(others))


def _joining_with(meter: Meter, args: Arguments, options: Mapping[str, Any]) -> None:
    """Charges `str.join`, which takes the separator and the items in the opposite order to the `join` filter."""
    args.reverse()
    _joining(meter, args, options)
    args.reverse()


def _visiting(meter: Meter, args: Arguments, options: Mapping[str, Any]) -> None:
    """Charges an operation that visits each item without looking inside. A filter that it applies is charged apart."""
    meter.require(ITEM_CHARS * _count(meter, args, options))


def _grouping(meter: Meter, args: Arguments, options: Mapping[str, Any]) -> None:
    """Charges `batch` and `slice`, which may pad a group up to the size that is asked for."""
    _visiting(meter, args, options)
    asked = sum(abs(value) for value in (*args[1:], *options.values()) if isinstance(value, int))
    meter.spend(asked, ITEM_CHARS * asked)


def _per_character(meter: Meter, args: Arguments, options: Mapping[str, Any]) -> None:
    meter.spend(sum(_sizes(meter, args, options)))


def _comparing(meter: Meter, args: Arguments, options: Mapping[str, Any]) -> None:
    count = _count(meter, args, options)
    # The quadratic term allows for hashes that all collide.
    meter.spend(count * count.bit_length() + count**2 // SCANNED_PER_STEP)
    linear(meter, args, options)


def _as_json(meter: Meter, args: Arguments, options: Mapping[str, Any]) -> None:
    indent, separators = _argument(args, options, 2, "indent"), _argument(args, options, 3, "separators")
    if isinstance(separators, Iterator):
        raise TypeError("tojson takes its separators as a list")
    width, between = _width(meter, indent), meter.measure(separators) if separators else 0
    meter.require(width + meter.measure(args[0], ITEM_CHARS + between + 2 * width, 2 * width))


def _percent(meter: Meter, args: Arguments, options: Mapping[str, Any]) -> None:
    """Charges `text % values`, which pads each field to a width that is in the text or, after `*`, in the values."""
    if isinstance(args[0], int | float):
        return
    size = sum(_sizes(meter, args, options))
    text = args[0].decode("latin-1") if isinstance(args[0], bytes) else str(args[0])
    meter.spend(text.count("%") + text.count(")"))
    widths = [width_of(digits) for pair in _PERCENT_WIDTHS.findall(text) for digits in pair]
    if "*" in text:
        values = (item for arg in args[1:] for item in (arg if isinstance(arg, tuple) else [arg]))
        widths += [abs(value) for value in values if isinstance(value, int)]
    meter.require(len(text) + text.count("%") * (size - len(text)) + sum(widths))


def _time_format(meter: Meter, args: Arguments, options: Mapping[str, Any]) -> None:
    # Python's strftime gives up on a result that is over 256 times its format's length.
    meter.require(256 * sum(_sizes(meter, args, options)))


def _charge_each(charge: Charge, names: str) -> dict[str, Charge]:
    return dict.fromkeys(names.split(), charge)


FILTERS: dict[str, Charge] = {
    **_charge_each(linear, "capitalize e escape float forceescape int lower safe string truncate upper"),
    **_charge_each(_visiting, "items list map reject rejectattr reverse select selectattr"),
    **_charge_each(_comparing, "dictsort groupby max min sort unique"),
    **_charge_each(_grouping, "batch slice"),
    **_charge_each(_per_character, "title wordcount"),
    "center": _padding,
    "format": _percent,
    "indent": _indenting,
    "join": _joining,
    "replace": _replacing,
    "tojson": _as_json,
    "trim": _searching,
}
TESTS: dict[str, Charge] = {
    **_charge_each(linear, "!= < <= == > >= eq equalto ge greaterthan gt in le lessthan lower lt ne upper"),
    **_charge_each(_percent, "divisibleby even odd"),
}
TEXT_METHODS: dict[str, Charge] = {
    **_charge_each(
        linear, "capitalize casefold endswith lower removeprefix removesuffix startswith swapcase title upper"
    ),
    **_charge_each(linear, "isalnum isalpha isascii isdecimal isdigit islower isnumeric isspace isupper"),
    **_charge_each(_searching, "count find index lstrip rfind rindex rstrip strip"),
    **_charge_each(_splitting, "partition rpartition rsplit split splitlines"),
    **_charge_each(_padding, "center ljust rjust zfill"),
    "join": _joining_with,
    "replace": _replacing,
}
OTHER_METHODS: dict[str, Charge] = {
    **_charge_each(linear, "changed copy count cycle index next"),
    "strftime": _time_format,
}


def operator(meter: Meter, symbol: str, left: Any, right: Any) -> None:
    """Charges `*`, `**` or `%`."""
    if symbol == "%":
        _percent(meter, [left, right], {})
    elif isinstance(left, int) and isinstance(right, int):
        check_bits(left.bit_length() + right.bit_length() if symbol == "*" else (left.bit_length() - 1) * right)
    elif symbol == "*":
        times, repeated = (left, right) if isinstance(left, int) else (right, left)
        if isinstance(times, int) and isinstance(repeated, Sequence):
            meter.require(times * len(repeated) * (1 if isinstance(repeated, str) else ITEM_CHARS))


def width_of(digits: str) -> int:
    """Returns the field width that a format's digits ask for. Only the first 18 count, which is far over any limit."""
    return int(digits.lstrip("0")[:_MAX_WIDTH_DIGITS] or 0)


def _sizes(meter: Meter, args: Arguments, options: Mapping[str, Any]) -> list[int]:
    """Returns the size of each argument as text, and spends the steps of reading it."""
    sizes = []
    for index, value in enumerate(args):
        # This is `meter.read` inlined, which saves two calls.
        if type(value) is str:
            meter.steps -= (size := len(value)) // SCANNED_PER_STEP
        else:
            args[index], size = meter.read(value)
        sizes.append(size)
    if meter.steps < 0:
        meter.check()
    return sizes + [meter.measure(value) for value in options.values()] if options else sizes


def _count(meter: Meter, args: Arguments, options: Mapping[str, Any]) -> int:
    """Returns the number of the subject's items, and spends the steps of visiting each with the other arguments."""
    items = args[0]
    if isinstance(items, Iterator):
        items = list(items)
        args[0] = iter(items)
    count = len(items) if isinstance(items, Sized) else 0
    others = sum(map(meter.measure, (*args[1:], *options.values())))
    meter.spend(count * (1 + others // ITEM_CHARS))
    return count


def _argument(args: Arguments, options: Mapping[str, Any], position: int, name: str) -> Any:
    return args[position] if position < len(args) else options.get(name)


def _width(meter: Meter, indent: Any) -> int:
    return abs(indent) if isinstance(indent, int) else meter.measure(indent) if indent else 0
