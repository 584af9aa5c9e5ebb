"""Count what happened to the rows, so that none is dropped or changed without a warning."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from orchestrator.messages.units import list_some

# A remark reports what was done with the current row. It takes a clause, which becomes the warning "In 3 rows
# (data.jsonl:1, ...), CLAUSE."
Remark = Callable[[str], None]

_PLACES_SHOWN = 3
_MAX_KEPT = 20  # A tally keeps this many general warnings, shapes and column names.
_MAX_COUNTED_WARNINGS = 40  # A tally counts this many different warnings, and lumps further ones together.
_ROWS_PLACEHOLDER = "\0"  # This marks the spot in a warning where the count and the places of its rows go.


@dataclass
class Occurrences:
    """The number of rows that one warning applies to, and the file and line of the first few."""

    rows: int = 0
    places: list[str] = field(default_factory=list)


@dataclass
class Tally:
    """The counts and warnings of some rows. Tallies can be added, so rows can be encoded in any process.

    A dict with values of None serves as an ordered set. `StoredParts` stores the fields under their names.
    """

    rows: int = 0
    chat: bool = False  # Some row went through the chat template.
    skipped: int = 0
    unplaced: int = 0  # This many were skipped because the chat template refuses them or loses part of them.
    refused: int = 0  # This many of `unplaced` made the template raise, or lost the text of an answer.
    first_refusal: str = ""  # This is the message for the first of `refused`.
    too_long: int = 0  # This many were skipped because nothing to train fits in the sequence length.
    truncated: int = 0
    removed: int = 0  # This many are left out of training, as copies of evaluated rows.
    unsampled: int = 0  # `data.sample_rows` leaves out this many, which are not counted in `rows`.
    split: int = 0  # This many conversations became several examples.
    undesirable: int = 0  # This many are labelled false, for KTO.
    stop_tokens: set[int] = field(default_factory=set)
    # The rows' images were read from these folders, where they may change.
    image_folders: set[str] = field(default_factory=set)
    shapes: dict[str, None] = field(default_factory=dict)  # These are the names of the rows' shapes.
    unused_columns: dict[str, None] = field(default_factory=dict)
    # These unused columns have content that may matter.
    ignored_columns: dict[str, None] = field(default_factory=dict)
    general: dict[str, None] = field(default_factory=dict)  # These warnings are about no particular row.
    # These warnings about rows are keyed by their text.
    counted: dict[str, Occurrences] = field(default_factory=dict)

    def note(self, text: str) -> None:
        self.general[text if len(self.general) < _MAX_KEPT else "... and more of the kind."] = None

    def remark(self, where: str, clause: str) -> None:
        self._count(f"In {_ROWS_PLACEHOLDER}, {clause}.", where)

    def skip(self, where: str, reason: str) -> None:
        self.skipped += 1
        self._count(f"Skipped {_ROWS_PLACEHOLDER}: {reason}.", where)

    def truncate(self, where: str) -> None:
        self.truncated += 1
        self._count(f"Truncated {_ROWS_PLACEHOLDER}. Raise data.seq_len to train on all of the text.", where)

    def first_place_of(self, clause: str) -> str | None:
        """Returns the place of the first row that got this remark."""
        occurrences = self.counted.get(f"In {_ROWS_PLACEHOLDER}, {clause}.")
        return occurrences.places[0] if occurrences else None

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
            "undesirable",
        ):
            setattr(self, name, getattr(self, name) + getattr(other, name))
        self.chat |= other.chat
        self.first_refusal = self.first_refusal or other.first_refusal
        self.stop_tokens |= other.stop_tokens
        self.image_folders |= other.image_folders
        for name in ("shapes", "unused_columns", "ignored_columns"):
            kept = getattr(self, name)
            kept |= dict.fromkeys([key for key in getattr(other, name) if key not in kept][: _MAX_KEPT - len(kept)])
        for text in other.general:
            self.note(text)
        for sentence, added in other.counted.items():
            total = self._occurrences(sentence)
            total.rows, total.places = total.rows + added.rows, (total.places + added.places)[:_PLACES_SHOWN]

    def notes(self, files: Sequence[str] = ()) -> list[str]:
        """Returns the warnings. A row's path is shortened as far as still tells its file from the others in `files`."""
        notes = [*self.general]
        if names := [f"{name.strip():.40}" for name in self.ignored_columns]:
            notes.append(f"Nothing is trained from the column{'s' * (len(names) > 1)} {list_some(names, _MAX_KEPT)}.")
        if self.removed:
            rows = f"{self.removed:,} row{'s' * (self.removed > 1)}"
            notes.append(f"Removed {rows} from training, as the same rows are evaluated or held out.")
        for sentence, occurrences in sorted(self.counted.items(), key=lambda item: item[0][0]):
            places = ", ".join(_shorten_place(place, files) for place in occurrences.places) + (
                ", ..." if occurrences.rows > len(occurrences.places) else ""
            )
            notes.append(
                sentence.replace(
                    _ROWS_PLACEHOLDER, f"{occurrences.rows:,} row{'s' * (occurrences.rows > 1)} ({places})", 1
                )
            )
        return notes

    def _count(self, sentence: str, where: str) -> None:
        occurrences = self._occurrences(sentence)
        occurrences.rows += 1
        if len(occurrences.places) < _PLACES_SHOWN:
            occurrences.places.append(where)

    def _occurrences(self, sentence: str) -> Occurrences:
        if sentence not in self.counted and len(self.counted) >= _MAX_COUNTED_WARNINGS:
            sentence = f"There are more warnings like these, of {_ROWS_PLACEHOLDER}."
        return self.counted.setdefault(sentence, Occurrences())


def files_called(name: str, files: Sequence[str]) -> list[str]:
    """Returns the files whose path is `name`, or failing that, those whose path ends with it."""
    name, paths = name.replace("\\", "/"), {file: file.replace("\\", "/") for file in files}
    return [path for path in paths if paths[path] == name] or [
        path for path in paths if paths[path].endswith(f"/{name}")
    ]


def short_name(file: str, files: Sequence[str]) -> str:
    """Returns the shortest ending of a file's path that no other of the `files` has."""
    parts = file.replace("\\", "/").split("/")
    ends = ("/".join(parts[-count:]) for count in range(1, len(parts) + 1))
    return next((end for end in ends if len(files_called(end, files)) <= 1), file)


def _shorten_place(place: str, files: Sequence[str]) -> str:
    file = max((file for file in files if place.startswith((f"{file}:", f"{file}, "))), key=len, default=place)
    return short_name(file, files) + place[len(file) :]
