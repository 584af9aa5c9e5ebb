"""Read YAML as text, lists and mappings, and remember the line of every key.

YAML's own guesses at types are never applied: they read `2e-4` as text, `NO` as false and `010` as 8.
The schema knows each key's type and converts the text itself.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from orchestrator.messages.errors import InputError
from orchestrator.recipe.rules import KeyPath
from orchestrator.text.decoding import read_text

MAX_BYTES = 256_000
MAX_DEPTH = 20
MAX_VALUES = 20_000  # This limit and the next apply after YAML's aliases are expanded.
MAX_CHARS = 2_000_000
_NULL = "tag:yaml.org,2002:null"


@dataclass
class Document:
    """A parsed file. `problems` holds the line and the text of each mistake that did not stop the parsing."""

    value: Any = None
    lines: dict[KeyPath, int] = field(default_factory=dict)
    problems: list[tuple[int, str]] = field(default_factory=list)


def read(path: Path) -> Document:
    text = read_text(path, "the recipe", MAX_BYTES)
    # Text that is copied from a web page has non-breaking spaces.
    return parse(text.replace("\N{NO-BREAK SPACE}", " "), str(path))


def parse(text: str, source: str) -> Document:
    """Parses YAML. `source` names its origin in messages."""
    try:
        _check_depth(text, source)
        root = yaml.compose(text, Loader=yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        raise InputError(_explain(error, text, source)) from error
    except yaml.YAMLError as error:
        raise InputError(f"{source}: not valid YAML: {str(error).splitlines()[0]}.") from error
    builder = _Builder(source)
    builder.document.value = None if root is None else builder.build(root, ())
    return builder.document


def _check_depth(text: str, source: str) -> None:
    """Refuses deep nesting. PyYAML's composer recurses, so the depth is measured first on the flat stream of events."""
    depth = 0
    for event in yaml.parse(text, Loader=yaml.SafeLoader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise InputError(f"{source}: nested more than {MAX_DEPTH} levels deep.")


def _explain(error: yaml.MarkedYAMLError, text: str, source: str) -> str:
    line = error.problem_mark.line if error.problem_mark else 0
    content = "".join(text.splitlines()[line : line + 1])
    hint = "Check the indentation, and quote text that holds ': ' or starts with a symbol."
    if "\t" in content:
        hint = "Use spaces, not tabs."
    elif "escape" in str(error.problem):
        hint = "Put a Windows path in single quotes."
    elif "single document" in str(error.context):
        hint = "A recipe is one document: remove this `---`."
    return f"{source}:{line + 1}: not valid YAML: {error.problem}. {hint}"


class _Builder:
    """Converts YAML nodes to plain values, within the limits on their size."""

    def __init__(self, source: str) -> None:
        self.document = Document()
        self._source = source
        self._values = self._chars = 0

    def build(self, node: yaml.Node, path: KeyPath) -> Any:
        self._values += 1
        self._chars += len(node.value) if isinstance(node, yaml.ScalarNode) else 0
        if self._values > MAX_VALUES or self._chars > MAX_CHARS or len(path) > MAX_DEPTH:
            raise InputError(
                f"{self._source}:{node.start_mark.line + 1}: with its aliases expanded, the recipe has over "
                f"{MAX_VALUES:,} values, {MAX_CHARS:,} characters or {MAX_DEPTH} levels."
            )
        self.document.lines.setdefault(path, node.start_mark.line + 1)
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, path)
        if isinstance(node, yaml.SequenceNode):
            return [self.build(item, (*path, index)) for index, item in enumerate(node.value)]
        return None if node.tag == _NULL else node.value

    def _mapping(self, node: yaml.MappingNode, path: KeyPath) -> dict[str, Any]:
        inherited: dict[str, Any] = {}
        entries: dict[str, Any] = {}
        for key_node, value_node in node.value:
            key, line = key_node.value, key_node.start_mark.line + 1
            self._chars += len(key)
            # An entry that is dropped still counts towards the limits, since `orch init --import` loads the same text
            # with PyYAML, which expands everything.
            if not isinstance(key, str) or key in entries:
                for unused in (key_node, value_node):
                    self.build(unused, (*path, ""))
            if not isinstance(key, str):
                self.document.problems.append((line, "a key must be plain text."))
            elif key == "<<":
                bases = self.build(value_node, (*path, key))
                for base in bases if isinstance(bases, list) else [bases]:
                    if isinstance(base, dict):
                        inherited = base | inherited
                    else:
                        self.document.problems.append((line, "`<<` takes a mapping."))
            elif key in entries:
                dotted, first = ".".join(map(str, (*path, key))), self.document.lines[*path, key]
                self.document.problems.append((line, f"{dotted} is a duplicate: line {first} sets it too. Keep one."))
            else:
                self.document.lines[*path, key] = line
                entries[key] = self.build(value_node, (*path, key))
        return inherited | entries
