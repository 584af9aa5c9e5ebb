"""How a run asks its trainer for a checkup of the machine, and where the answer is."""

from collections.abc import Iterable

from pydantic import TypeAdapter

from orchestrator.runs.records.codec import Value

VARIABLE = "ORCH_CHECKUP"
_MARK = "Checkup: "


class Check(Value):
    name: str
    problem: str = ""
    skipped: bool = False
    notes: tuple[str, ...] = ()  # What was skipped, or ran more slowly than it should.


_CHECKS = TypeAdapter(list[Check])


def as_line(checks: list[Check]) -> str:
    return _MARK + _CHECKS.dump_json(checks, exclude_defaults=True).decode()


def in_log(lines: Iterable[str]) -> list[Check]:
    found = next((line.partition(_MARK)[2] for line in lines if _MARK in line), "[]")
    return _CHECKS.validate_json(found)
