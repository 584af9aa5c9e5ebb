"""Count the work and the memory that one render of a chat template takes, and stop it at a limit.

Work is counted in steps, and never in seconds, so the same row is accepted or refused on every computer. A step is one
node of the template, one item that is visited, or 100 characters that are scanned. Memory is counted in the characters
that the template builds, whether it keeps them or not.
"""

from collections.abc import Collection, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

from jinja2.utils import Namespace

# A render's limits are a base, plus an amount for each character of its input, plus an amount for each pair of
# messages, since some templates compare all messages with each other.
BASE_STEPS, STEPS_PER_CHAR, STEPS_PER_MESSAGE_PAIR = 2_000_000, 50, 100
BASE_CHARS, CHARS_PER_CHAR, CHARS_PER_MESSAGE_PAIR = 10_000_000, 100, 20
MAX_INTEGER_BITS = 1024
SCANNED_PER_STEP = 100
ITEM_CHARS = 8  # An item of a list or an object counts as this many characters, besides its own text.


class OverLimit(Exception):
    """A template went over a limit. The message names the limit, as the rest of a sentence about the template."""


class Meter:
    """The steps and characters that one render may still spend.

    It starts with the base limits, and measures the input to raise them only if they run out, which ordinary rows never
    cause.
    """

    __slots__ = ("_limits", "_variables", "chars", "steps")

    def __init__(self, variables: Mapping[str, Any]) -> None:
        self.steps, self.chars = BASE_STEPS, BASE_CHARS
        self._variables = variables
        self._limits: tuple[int, int] | None = None

    def spend(self, steps: int, chars: int = 0) -> None:
        self.steps -= steps
        self.chars -= chars
        if self.steps < 0 or self.chars < 0:
            self.check()

    def require(self, chars: int) -> None:
        """Raises unless a result of this size would fit."""
        if chars > self.chars:
            self.spend(0, chars)
            self.chars += chars

    def check(self) -> None:
        """Raises if more has been spent than this input allows."""
        if self._limits is None:
            size, pairs = _input_size(self._variables), len(self._variables["messages"]) ** 2
            steps = STEPS_PER_CHAR * size + STEPS_PER_MESSAGE_PAIR * pairs
            chars = CHARS_PER_CHAR * size + CHARS_PER_MESSAGE_PAIR * pairs
            self.steps, self.chars = self.steps + steps, self.chars + chars
            self._limits = BASE_STEPS + steps, BASE_CHARS + chars
        if self.chars < 0:
            raise OverLimit(f"builds too much text: the limit for this conversation is {self._limits[1]:,} characters")
        if self.steps < 0:
            raise OverLimit(f"loops for too long: the limit for this conversation is {self._limits[0]:,} steps")

    def measure(self, value: Any, item_chars: int = ITEM_CHARS, indent: int = 0) -> int:
        """Returns the value's approximate length as text, and spends the steps that reading it takes.

        A part that the value holds many times counts each time, as it does when the value is printed or compared. Each
        item adds `item_chars`, and `indent` more for each level of nesting.
        """
        if type(value) is str:
            self.spend(len(value) // SCANNED_PER_STEP)
            return len(value)
        size, level = 0, [value]
        while level:
            next_level: list[Any] = []
            for item in level:
                if isinstance(item, str | bytes):
                    size += len(item)
                elif isinstance(item, int):
                    size += item.bit_length() // 3
                elif parts := _parts(item):
                    self.spend(len(parts))
                    size += len(parts) * item_chars
                    next_level += parts
            self.require(size)
            level, item_chars = next_level, item_chars + indent
        self.spend(size // SCANNED_PER_STEP)
        return size

    def read(self, value: Any) -> tuple[Any, int]:
        """Returns the value and its size. An iterator is used up by measuring, so an equal one takes its place."""
        if type(value) is not str and isinstance(value, Iterator):
            items = list(value)
            return iter(items), self.measure(items)
        return value, self.measure(value)

    def keep(self, value: Any) -> Any:
        """Spends the memory of a value that was just made, and returns the value. Older values inside it are free."""
        if isinstance(value, str | bytes):
            self.spend(0, len(value))
        elif isinstance(value, list | tuple | dict | set):
            self.spend(len(value) // SCANNED_PER_STEP, ITEM_CHARS * (1 + len(value)))
        elif isinstance(value, int):
            check_bits(value.bit_length())
        return value


# This is the meter of the current render. It is unset while Jinja compiles, which keeps Jinja from evaluating calls at
# compile time.
METER: ContextVar[Meter] = ContextVar("meter")


def check_bits(bits: int) -> None:
    if bits > MAX_INTEGER_BITS:
        raise OverLimit(f"computes too large a number: the limit is {MAX_INTEGER_BITS:,} bits")


def _parts(value: Any) -> Collection[Any]:
    """Returns the values inside a container or a bound method, which printing it would print too."""
    if isinstance(value, dict):
        return [*value, *value.values()]
    # This test comes first, since the test for a Collection would ask a Namespace for attributes.
    if isinstance(value, Namespace):
        return [value._Namespace__attrs]
    if isinstance(value, Collection):
        return value
    return [value.__self__] if callable(value) and hasattr(value, "__self__") else ()


def _input_size(variables: Mapping[str, Any]) -> int:
    size, unvisited = 0, list(variables.values())
    while unvisited:
        item = unvisited.pop()
        size += ITEM_CHARS + (len(item) if isinstance(item, str) else 0)
        if isinstance(item, dict | list | tuple):
            unvisited += _parts(item)
    return size
