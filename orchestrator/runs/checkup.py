"""The protocol of a checkup: an environment variable asks the trainer to test its machine, and it logs the result."""

from collections.abc import Iterable

from pydantic import TypeAdapter

from orchestrator.runs.records.codec import Value

ENV_VARIABLE = "ORCH_CHECKUP"
_LINE_PREFIX = "Checkup: "


class Check(Value):
    """The result of one test of the machine. It has passed unless it has a `problem` or was skipped."""

    name: str
    problem: str = ""
    skipped: bool = False
    notes: tuple[str, ...] = ()  # These say what was skipped, or ran more slowly than it should.


_CHECKS = TypeAdapter(list[Check])


def to_log_line(checks: list[Check]) -> str:
    """Returns the log line that reports these results."""
    return _LINE_PREFIX + _CHECKS.dump_json(checks, exclude_defaults=True).decode()


def from_log(lines: Iterable[str]) -> list[Check]:
    """Returns the results that a log reports, or none if it has no such line."""
    checks_json = next((line.partition(_LINE_PREFIX)[2] for line in lines if _LINE_PREFIX in line), "[]")
    return _CHECKS.validate_json(checks_json)
