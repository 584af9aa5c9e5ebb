"""Make text fit to show and to store: no codes that would drive a terminal, and no secrets."""

import json
import re
from collections.abc import Iterable, Mapping
from urllib.parse import quote

_CONTROL = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b]*(\x07|\x1b\\)|[\x00-\x08\x0b-\x1f\x7f-\x9f]")
REDACTED = "[redacted]"
_SECRET_NAME = re.compile(r"(^|_)(SECRET|PASSWORD|PASSWD|TOKEN|API_?KEY|ACCESS_KEY(_ID)?|PRIVATE_KEY)$", re.IGNORECASE)
_MIN_NAMED_CHARS, _MIN_GUESSED_CHARS = 4, 8  # Replacing a shorter value would garble the text, and so reveal it.


def plain(text: str) -> str:
    return _CONTROL.sub("", text)


class Redactor:
    """Replaces the values of the named secrets, and of variables whose names mark them as secret."""

    def __init__(self, env: Mapping[str, str], named: Iterable[str]) -> None:
        values = [(env.get(name, ""), _MIN_NAMED_CHARS) for name in named]
        values += [(value, _MIN_GUESSED_CHARS) for name, value in env.items() if _SECRET_NAME.search(name)]
        lines = {line.strip() for value, least in values for line in value.splitlines() if len(line.strip()) >= least}
        forms = {form for line in lines for form in (line, *_escaped(line))}
        self._forms = sorted(forms, key=len, reverse=True)
        self.longest = max((len(form.encode(errors="replace")) for form in forms), default=0)

    def __call__(self, text: str) -> str:
        for form in self._forms:
            text = text.replace(form, REDACTED)
        return text


def _escaped(text: str) -> tuple[str, ...]:
    return quote(text, safe="", errors="replace"), json.dumps(text)[1:-1], repr(text)[1:-1]
