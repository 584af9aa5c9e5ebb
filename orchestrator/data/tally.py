"""What happened to the rows, so that none is dropped or changed silently."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from orchestrator.messages.units import some

Remark = Callable[[str], None]  # Counts the row at hand under a clause that says what was done with it.

_PLACES_SHOWN = 3
_MOST_KEPT = 20
_MOST_CAUSES = 40
_ROWS = "\0"  # In a sentence, where its count and places go.


@dataclass
class Occurrences:
    rows: int = 0
    places: list[str] = field(default_factory=list)


@dataclass
class Tally:
    """Tallies add up, so rows can be worked on anywhere. Dicts serve as sets that keep their order."""

    rows: int = 0
    chat: bool = False  # Some row went through the chat template.
    skipped: int = 0
    unplaced: int = 0  # Of the skipped: the template refuses them, or loses part of them.
    refused: int = 0
    first_refusal: str = ""
    too_long: int = 0  # Of the skipped.
    truncated: int = 0
    removed: int = 0  # They are evaluated.
    unsampled: int = 0  # Rows that `data.sample_rows` leaves out. They are not among `rows`.
    split: int = 0  # Conversations that became several examples.
    stop_tokens: set[int] = field(default_factory=set)
    shapes: dict[str, None] = field(default_factory=dict)
    unused_columns: dict[str, None] = field(default_factory=dict)
    ignored_columns: dict[str, None] = field(default_factory=dict)
    general: dict[str, None] = field(default_factory=dict)
    counted: dict[str, Occurrences] = field(default_factory=dict)  # By sentence.

    def note(self, text: str) -> None:
        self.general[text if len(self.general) < _MOST_KEPT else "... and more of the kind."] = None

    def remark(self, where: str, clause: str) -> None:
        self._count(f"In {_ROWS}, {clause}.", where)

    def skip(self, where: str, reason: str) -> None:
        self.skipped += 1
        self._count(f"Skipped {_ROWS}: {reason}.", where)

    def truncate(self, where: str) -> None:
        self.truncated += 1
        self._count(f"Truncated {_ROWS}. Raise data.seq_len to train on all of the text.", where)

    def add(self, other: "Tally") -> None:
        for name in (
            "rows",
            "skipped",
            "unplaced",
            "refused",
            "too_long",
            "truncated",
            "removed",
            "unsampled",
            "split",
        ):
            setattr(self, name, getattr(self, name) + getattr(other, name))
        self.chat |= other.chat
        self.first_refusal = self.first_refusal or other.first_refusal
        self.stop_tokens |= other.stop_tokens
        for name in ("shapes", "unused_columns", "ignored_columns"):
            kept = getattr(self, name)
            kept |= dict.fromkeys([key for key in getattr(other, name) if key not in kept][: _MOST_KEPT - len(kept)])
        for text in other.general:
            self.note(text)
        for sentence, theirs in other.counted.items():
            ours = self._occurrences(sentence)
            ours.rows, ours.places = ours.rows + theirs.rows, (ours.places + theirs.places)[:_PLACES_SHOWN]

    def notes(self, files: Sequence[str] = ()) -> list[str]:
        """A place keeps as much of its path as tells its file from the others in `files`."""
        notes = [*self.general]
        if names := [f"{name.strip():.40}" for name in self.ignored_columns]:
            notes.append(f"Nothing is trained from the column{'s' * (len(names) > 1)} {some(names, _MOST_KEPT)}.")
        if self.removed:
            rows = f"{self.removed:,} row{'s' * (self.removed > 1)}"
            notes.append(f"Removed {rows} from training, as the same rows are evaluated or held out.")
        for sentence, each in sorted(self.counted.items(), key=lambda item: item[0][0]):
            places = ", ".join(_short(place, files) for place in each.places) + (
                ", ..." if each.rows > len(each.places) else ""
            )
            notes.append(sentence.replace(_ROWS, f"{each.rows:,} row{'s' * (each.rows > 1)} ({places})", 1))
        return notes

    def _count(self, sentence: str, where: str) -> None:
        each = self._occurrences(sentence)
        each.rows += 1
        if len(each.places) < _PLACES_SHOWN:
            each.places.append(where)

    def _occurrences(self, sentence: str) -> Occurrences:
        if sentence not in self.counted and len(self.counted) >= _MOST_CAUSES:
            sentence = f"There are more warnings like these, of {_ROWS}."
        return self.counted.setdefault(sentence, Occurrences())


def files_called(name: str, files: Sequence[str]) -> list[str]:
    """Those whose path is this name, or else ends with it."""
    name, paths = name.replace("\\", "/"), {file: file.replace("\\", "/") for file in files}
    return [f for f in paths if paths[f] == name] or [f for f in paths if paths[f].endswith(f"/{name}")]


def short_name(file: str, files: Sequence[str]) -> str:
    parts = file.replace("\\", "/").split("/")
    ends = ("/".join(parts[-count:]) for count in range(1, len(parts) + 1))
    return next((end for end in ends if len(files_called(end, files)) <= 1), file)


def _short(place: str, files: Sequence[str]) -> str:
    file = max((file for file in files if place.startswith((f"{file}:", f"{file}, "))), key=len, default=place)
    return short_name(file, files) + place[len(file) :]
