"""Interprets the names in a checkpoint folder, by the habits of Trainer, Lightning, DeepSpeed and plain scripts."""

import re
from collections.abc import Iterator
from typing import NamedTuple

_WORD = r"(?<![a-z]){}(?![a-z])"
_TEMPORARY = re.compile(
    r"^\.|~$|^tmp|"
    + _WORD.format(
        "(tmp|temp|partial|incomplete|unfinished|staging|writing|saving|pending|wip|in[-_]?progress|new|lock)"
    )
    + r"|\.part$|[._-](old|bak)$"
)
_COUNTERS = ("step", "iter(?:ation)?", "update", "checkpoint|ckpt|chkpt|snapshot|save", "epoch")
_SHARD = re.compile(r"\d+[-_]of[-_]\d+")
_MARKER = re.compile(
    r"(.*[._-])?(done|completed?|finished|success|commit(ted)?|ready|marker|ok)(\.(txt|json|flag|marker))?|\.metadata"
)
# Trainer and Accelerate write these files last.
_LIBRARY_MARKERS = ("trainer_state.json", "random_states_0.pkl")
_AUXILIARY = re.compile(
    r".*\.(log|out|err|csv|jsonl|md|ya?ml|jinja)|events\.out\.tfevents.*|(adapter_|generation_|tokenizer_)?config\.json"
    r"|tokenizer\.(json|model)|special_tokens_map\.json|added_tokens\.json|vocab\.(json|txt)|merges\.txt"
)
_IGNORED = ("wandb", "mlruns", "__pycache__")


class SaveNumber(NamedTuple):
    """Holds the step, epoch or other count that a save's name contains."""

    kind: int  # This is an index into _COUNTERS, where steps come first.
    value: int

    @property
    def is_epoch(self) -> bool:
        return _COUNTERS[self.kind] == "epoch"


def number_in(name: str) -> SaveNumber | None:
    """Returns the number in a name, if it follows a word that counts progress: `shard_1` is no later than `shard_0`."""
    return next(numbers_in(name), None)


def numbers_in(name: str) -> Iterator[SaveNumber]:
    lowered = _SHARD.sub("", name.lower())
    for kind, word in enumerate(_COUNTERS):
        if match := re.search(rf"(?<![a-z])(?:{word})s?[=_.-]?(\d{{1,15}})(?!\d)", lowered):
            yield SaveNumber(kind, int(match[1]))
    if re.fullmatch(r"[0-9]{1,15}", name):
        yield SaveNumber(0, int(name))


def is_marker(name: str, configured: str | None) -> bool:
    """Returns whether a file of this name marks a save as finished. `configured` is the recipe's own marker."""
    if configured:
        return name == configured or name.endswith("." + configured.lstrip("."))
    return bool(_MARKER.fullmatch(name.lower())) or name in _LIBRARY_MARKERS


def is_ignored(name: str) -> bool:
    """Returns whether the name is that of a save being written, a save being deleted, or a tracker's folder."""
    return bool(_TEMPORARY.search(name.lower())) or name in _IGNORED


def is_auxiliary(name: str) -> bool:
    """Returns whether the name is that of a log or a setting, which alone is never a checkpoint."""
    return bool(_AUXILIARY.fullmatch(name.lower()))


def is_best(name: str) -> bool:
    return bool(re.search(_WORD.format("best"), name.lower()))


def is_latest(name: str) -> bool:
    """Returns whether a script resumes from this name, or finds its save by it, so that every checkpoint needs it."""
    return name.lower().startswith(("last", "latest"))
