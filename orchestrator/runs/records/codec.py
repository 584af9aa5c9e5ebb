"""Reads and writes records as versioned JSON in a store."""

from collections.abc import Callable
from typing import Any, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, WrapValidator
from pydantic_core import from_json

from orchestrator.messages.errors import OrchError
from orchestrator.storage.base import Missing, Store, TooLarge

FORMAT = 1
MAX_RECORD_BYTES = 64_000_000


class Value(BaseModel):
    """A frozen part of a record. Unknown keys are ignored, so adding one needs no new format."""

    model_config = ConfigDict(
        frozen=True, ser_json_inf_nan="strings", defer_build=True, validate_by_name=True, serialize_by_alias=True
    )

    def replace(self, **changes: Any) -> Self:
        """Returns a copy with these fields changed. A misspelt name raises, where pydantic would ignore it."""
        if unknown := changes.keys() - type(self).__pydantic_fields__.keys():
            raise TypeError(f"{type(self).__name__} has no field {', '.join(sorted(unknown))}.")
        return self.model_copy(update=changes)


class Record(Value):
    """A value that is stored as a JSON object of its own, with a format version."""

    format: int = FORMAT


def stored_as(key: str) -> Any:
    """Returns the annotation for a field whose key in stored JSON differs from its name. A stored key never changes."""
    return Field(alias=key)


def or_fallback(fallback: object) -> WrapValidator:
    """Returns a validator that gives `fallback` in place of an unknown value.

    Use it for a choice to which a later version may add, so that this version can still show and cancel that version's
    runs.
    """

    def validate(value: object, validate_strictly: Callable[[object], object]) -> object:
        try:
            return validate_strictly(value)
        except ValidationError:
            return fallback

    return WrapValidator(validate)


class DamagedRecord(OrchError):
    """A stored record is empty, cut short or invalid."""


class NewerFormat(OrchError):
    """A record was written by a later version of orch, which this version cannot fully understand."""


R = TypeVar("R", bound=Record)


def encode(record: Record) -> bytes:
    return record.model_dump_json(exclude_none=True).encode()


def decode(record_type: type[R], data: bytes, where: str) -> R:
    """Parses a record. `where` names its location in error messages."""
    try:
        fields = from_json(data)  # This parser refuses deep nesting without recursing in Python.
    except ValueError as error:
        raise DamagedRecord(f"{where} is damaged: {error}.") from error
    version = fields.get("format") if isinstance(fields, dict) else None
    if not isinstance(version, int):
        raise DamagedRecord(f"{where} is damaged: it has no format version.")
    if version > FORMAT:
        raise NewerFormat(f"{where} has format {version}, and this orch reads up to format {FORMAT}. Upgrade orch.")
    try:
        return record_type.model_validate(fields)
    except ValidationError as error:
        first_error = error.errors()[0]
        raise DamagedRecord(
            f"{where} is damaged: {'.'.join(map(str, first_error['loc']))}: {first_error['msg']}."
        ) from error


def write(store: Store, key: str, record: Record) -> None:
    store.put(key, encode(record))


def read(store: Store, key: str, record_type: type[R]) -> R:
    try:
        return decode(record_type, store.get(key, MAX_RECORD_BYTES), f"{store.url}/{key}")
    except TooLarge as error:
        raise DamagedRecord(str(error)) from error


def read_optional(store: Store, key: str, record_type: type[R]) -> R | None:
    """Returns None if the record is missing. A damaged record still raises."""
    try:
        return read(store, key, record_type)
    except Missing:
        return None


def read_if_intact(store: Store, key: str, record_type: type[R]) -> R | None:
    """Returns None if the record is missing or damaged. Use it for records that are rewritten or optional."""
    try:
        return read_optional(store, key, record_type)
    except DamagedRecord:
        return None
