"""Makes text safe to show and to store, by removing terminal control codes and secrets."""

import json
import re
from collections.abc import Iterable, Mapping
from urllib.parse import quote, unquote

from orchestrator.text.secrets import WITHHELD_PREFIX, find_secrets, is_secret_by_name

_CONTROL = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b]*(\x07|\x1b\\)|[\x00-\x08\x0b-\x1f\x7f-\x9f]")
REDACTED = "[redacted]"
# Shorter secrets are not redacted, since replacing them inside ordinary words would reveal them. The limits are for
# a variable that is known to be secret, a secret within a longer value, and a variable whose name looks secret.
_MIN_NAMED_CHARS, _MIN_PART_CHARS, _MIN_GUESSED_CHARS = 4, 6, 8
_TOKEN_PATTERN_BYTES = 256  # A token that is cut within this many bytes of its start may not be recognised.


def strip_control_codes(text: str) -> str:
    """Returns the text without terminal control codes."""
    return _CONTROL.sub("", text)


class Redactor:
    """Replaces the values of the named variables, those of other secret variables, and whatever looks like a secret.

    `longest` is the length in bytes of the longest secret. Whoever cuts a line drops that much more of it, so that no
    part of a secret is left.
    """

    def __init__(self, env: Mapping[str, str], named: Iterable[str]) -> None:
        certain = [*named, *(name for name in env if name.startswith(WITHHELD_PREFIX))]
        values = [(env.get(name, ""), _MIN_NAMED_CHARS) for name in certain]
        values += [(value, _MIN_GUESSED_CHARS) for name, value in env.items() if is_secret_by_name(name, value)]
        parts = [value[start:end] for value in env.values() for start, end in find_secrets(value)]
        values += [(form, _MIN_PART_CHARS) for part in parts for form in (part, unquote(part))]
        lines = {
            line.strip() for value, min_chars in values for line in value.splitlines() if len(line.strip()) >= min_chars
        }
        forms = {form for line in lines for form in (line, *_escaped(line))}
        self._forms = sorted(forms, key=len, reverse=True)
        self.longest = max((_TOKEN_PATTERN_BYTES, *(len(form.encode(errors="replace")) for form in forms)))

    def __call__(self, text: str) -> str:
        for form in self._forms:
            text = text.replace(form, REDACTED)
        return redact_secrets(text)


def redact_secrets(text: str) -> str:
    """Returns the text without the secrets that can be recognised in it."""
    kept, position = [], 0
    for start, end in find_secrets(text):
        kept.append(text[position:start])
        position = end
    return REDACTED.join([*kept, text[position:]])


def _escaped(text: str) -> tuple[str, ...]:
    """Returns the text as it would appear in a URL, in JSON and in a Python string."""
    return quote(text, safe="", errors="replace"), json.dumps(text)[1:-1], repr(text)[1:-1]
