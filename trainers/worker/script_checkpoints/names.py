"""What the names in a checkpoint folder say, by the habits of Trainer, Lightning, DeepSpeed and plain scripts."""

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
_LIBRARY_MARKERS = ("trainer_state.json", "random_states_0.pkl")  # What Trainer and Accelerate write last.
_ASIDE = re.compile(
    r".*\.(log|out|err|csv|jsonl|md|ya?ml|jinja)|events\.out\.tfevents.*|(adapter_|generation_|tokenizer_)?config\.json"
    r"|tokenizer\.(json|model)|special_tokens_map\.json|added_tokens\.json|vocab\.(json|txt)|merges\.txt"
)
_IGNORED = ("wandb", "mlruns", "__pycache__")


class Number(NamedTuple):
    kind: int  # An index into _COUNTERS: steps come first.
    value: int

    @property
    def is_epoch(self) -> bool:
        return _COUNTERS[self.kind] == "epoch"


def number_in(name: str) -> Number | None:
    """Only a number after a word that counts progress: `shard_1` is no later than `shard_0`."""
    return next(numbers_in(name), None)


def numbers_in(name: str) -> Iterator[Number]:
    lowered = _SHARD.sub("", name.lower())
    for kind, word in enumerate(_COUNTERS):
        if match := re.search(rf"(?<![a-z])(?:{word})s?[=_.-]?(\d{{1,15}})(?!\d)", lowered):
            yield Number(kind, int(match[1]))
    if re.fullmatch(r"[0-9]{1,15}", name):
        yield Number(0, int(name))


def is_marker(name: str, configured: str | None) -> bool:
    if configured:
        return name == configured or name.endswith("." + configured.lstrip("."))
    return bool(_MARKER.fullmatch(name.lower())) or name in _LIBRARY_MARKERS


def is_left_out(name: str) -> bool:
    """A save in the making, one on its way out, or a tracker's own folder."""
    return bool(_TEMPORARY.search(name.lower())) or name in _IGNORED


def is_aside(name: str) -> bool:
    """A log or a setting: kept with a checkpoint, but never one by itself."""
    return bool(_ASIDE.fullmatch(name.lower()))


def is_best(name: str) -> bool:
    return bool(re.search(_WORD.format("best"), name.lower()))


def is_latest(name: str) -> bool:
    """What a script resumes from, or a pointer to it, so no checkpoint is complete without it."""
    return name.lower().startswith(("last", "latest"))
