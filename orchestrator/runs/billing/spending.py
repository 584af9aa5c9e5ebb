"""What a whole store has cost over a period, by run, person and provider, and what is billing now."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from typing import Any

from orchestrator.messages.errors import InputError
from orchestrator.recipe.values import parse_duration_s
from orchestrator.runs.billing import ledger
from orchestrator.runs.journal import is_run, run_names
from orchestrator.runs.records import codec, layout
from orchestrator.runs.status import Status, read_status
from orchestrator.storage.base import Missing, Store
from orchestrator.system.threads import in_parallel

STORAGE, TRANSFER, UNKNOWN_PERSON = "storage", "transfer", "unknown"


@dataclass(frozen=True)
class Period:
    since: float = -math.inf
    until: float = math.inf


class Expense(codec.Value):
    """An amount that accrued evenly from `began_at` to `ended_at`."""

    to: str  # The money went to this provider, or to STORAGE or TRANSFER.
    began_at: float
    ended_at: float
    usd: float

    def usd_in(self, period: Period) -> float:
        if self.ended_at <= self.began_at:
            return self.usd * (period.since <= self.began_at < period.until)
        overlap_s = min(self.ended_at, period.until) - max(self.began_at, period.since)
        return self.usd * max(0.0, overlap_s) / (self.ended_at - self.began_at)


class Receipt(codec.Record):
    """What one run has cost. It is stored only when the run is deleted, so that the totals still hold its money."""

    run: str
    created_at: float
    ended_at: float
    state: str
    launched_by: str | None = None
    usd_per_million_tokens: float | None = None  # This covers the whole run, whatever period is asked for.
    expenses: tuple[Expense, ...] = ()

    def usd_in(self, period: Period) -> float:
        return sum((expense.usd_in(period) for expense in self.expenses), 0.0)


def period_of(since: str | None, until: str | None, now: float) -> Period:
    """Parses `--since` and `--until`. The period includes both of the days that they name."""
    period = Period(
        -math.inf if since is None else _parse_time(since, "--since", now, days_later=0),
        math.inf if until is None else _parse_time(until, "--until", now, days_later=1),
    )
    if period.since >= period.until:
        raise InputError("--since must be earlier than --until.")
    return period


def _parse_time(text: str, flag: str, now: float, days_later: int) -> float:
    """Parses a time ago, a day or a time. A day is in UTC, as on invoices, and is moved on by `days_later`."""
    if (ago_s := parse_duration_s(text)) is not None:
        return max(now - ago_s, 0.0)
    with suppress(ValueError, OverflowError):
        day = date.fromisoformat(text.strip()) + timedelta(days=days_later)
        return datetime(day.year, day.month, day.day, tzinfo=UTC).timestamp()
    with suppress(ValueError, OverflowError):
        return datetime.fromisoformat(text.strip()).timestamp()
    raise InputError(f"{flag} takes a time ago like 30d, a day like 2027-03-01, or a time, not {text!r:.60}.")


def receipt_of(status: Status) -> Receipt:
    spec, state = status.spec, status.state
    ended_at = state.updated_at if state.finished else status.at
    return Receipt(
        run=state.run,
        created_at=spec.created_at,
        ended_at=ended_at,
        state=state.state,
        launched_by=spec.launched_by,
        usd_per_million_tokens=ledger.bill(spec, state, status.at).usd_per_million_tokens,
        expenses=tuple(expense for expense in _expenses(status, ended_at) if expense.usd),
    )


def _expenses(status: Status, ended_at: float) -> Iterator[Expense]:
    spec, state, now = status.spec, status.state, status.at
    for machine in state.machines:
        usd, until = ledger.machine_usd(machine, now), machine.billed_until or now
        yield Expense(to=machine.offer.provider, began_at=machine.began_at, ended_at=until, usd=usd)
    for attempt in (*state.attempts, *state.standbys):
        usd = ledger.transfer_usd(attempt) - ledger.soft_delete_usd(attempt)
        yield Expense(to=TRANSFER, began_at=attempt.started_at, ended_at=attempt.ended_at or now, usd=usd)
    yield Expense(to=STORAGE, began_at=spec.created_at, ended_at=ended_at, usd=ledger.storage_usd(spec, state, now))


def store_receipt(store: Store, status: Status) -> None:
    """Stores the receipt of a run that is about to be deleted, unless it cost nothing or its spec is lost."""
    if (receipt := receipt_of(status).replace(state="deleted")).expenses and not status.spec.lost:
        codec.write(store, f"{layout.RECEIPTS}{receipt.run}.{status.spec.run_uid}.json", receipt)


def spending(store: Store, period: Period) -> dict[str, Any]:
    """Returns the report that `orch cost --json` prints. Its warnings name each run that could not be read."""
    problems: list[str] = []

    def status_of(run: str) -> Status | None:
        with _left_out_if_unreadable(run, problems):
            return read_status(store, run) if is_run(store, run) else None
        return None

    def receipt_at(key: str) -> Receipt | None:
        with _left_out_if_unreadable(key, problems):
            return codec.read(store, key, Receipt)
        return None

    statuses = list(filter(None, in_parallel(status_of, run_names(store))))
    keys = [entry.key for entry in store.list(layout.RECEIPTS) if entry.key.endswith(".json")]
    stored_receipts = filter(None, in_parallel(receipt_at, keys))
    # A deletion that was cut short leaves both a receipt and its run.
    all_receipts = (*stored_receipts, *map(receipt_of, statuses))
    receipts = {(receipt.run, receipt.created_at): receipt for receipt in all_receipts}.values()
    in_period = [
        receipt
        for receipt in sorted(receipts, key=lambda receipt: -receipt.usd_in(period))
        if receipt.usd_in(period) or (receipt.created_at < period.until and receipt.ended_at >= period.since)
    ]
    by_person, by_provider = defaultdict[str, float](float), defaultdict[str, float](float)
    for receipt in in_period:
        by_person[receipt.launched_by or UNKNOWN_PERSON] += receipt.usd_in(period)
        for expense in receipt.expenses:
            by_provider[expense.to] += expense.usd_in(period)
    billing = list(_billing_now(statuses))
    return {
        "store": store.url,
        "since": period.since if math.isfinite(period.since) else None,
        "until": period.until if math.isfinite(period.until) else None,
        "total_usd": sum(by_person.values(), 0.0),
        "runs": [
            receipt.model_dump(include={"run", "state", "launched_by", "created_at", "usd_per_million_tokens"})
            | {"total_usd": receipt.usd_in(period)}
            for receipt in in_period
        ],
        "people": _largest_first("person", by_person),
        "providers": _largest_first("provider", {name: usd for name, usd in by_provider.items() if usd}),
        "billing_now": billing,
        "usd_per_hour_now": sum((machine["usd_per_hour"] for machine in billing), 0.0),
        "warnings": sorted(problems) + [line for status in statuses for line in status.damage],
    }


@contextmanager
def _left_out_if_unreadable(name: str, problems: list[str]) -> Iterator[None]:
    try:
        yield
    except (codec.DamagedRecord, codec.NewerFormat) as error:
        problems.append(f"The total leaves out {name}. {error}")
    except (Missing, InputError):  # The run has been deleted meanwhile.
        pass


def _largest_first(key: str, totals: dict[str, float]) -> list[dict[str, Any]]:
    return [{key: name, "total_usd": usd} for name, usd in sorted(totals.items(), key=lambda pair: -pair[1])]


def _billing_now(statuses: list[Status]) -> Iterator[dict[str, Any]]:
    for status in statuses:
        for machine in status.state.live_machines:
            if machine.offer.capabilities.billed and machine.may_exist:
                yield {
                    "run": status.state.run,
                    "launched_by": status.spec.launched_by,
                    "machine": machine.name,
                    "offer": str(machine.offer),
                    "usd_per_hour": machine.offer.total_usd_per_hour,
                    "supervised": status.supervised,
                }
