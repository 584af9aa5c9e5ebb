"""Reads prices again while a run lasts: those of its offers, and those of its spot machines."""

import math
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

from orchestrator.messages.units import usd
from orchestrator.policy import actions
from orchestrator.pricing import spot
from orchestrator.providers.base import ProviderError
from orchestrator.providers.registry import Providers
from orchestrator.runs.journal import Journal
from orchestrator.runs.records.machines import Machine
from orchestrator.runs.records.offers import Offer
from orchestrator.runs.records.spec import RunSpec
from orchestrator.runs.records.state import Event
from orchestrator.supervisor.fleet import Submit

_OFFERS_EVERY_S = 3600.0
_FRESH_S = 120.0  # A launch may rely on prices that were asked for up to this long ago.
# After waiting this long, a launch goes ahead on the last known prices. Its price ceiling still holds.
_MAX_WAIT_S = 90.0
# A spot machine's price is read at an interval in this range, most often near the end of its allowance, which a reading
# can extend.
_MACHINES_EVERY_S = (30.0, 300.0)
_NOTABLE_CHANGE = 0.05
_RECORD_EVERY_S = 3600.0


# A function of this type returns the machine with a new reading of its price applied.
_PriceUpdate = Callable[[Machine], Machine]


class PriceReader:
    """Asks the providers for prices in the background. A price that cannot be read stays as it was last known."""

    def __init__(self, spec: RunSpec, journal: Journal, providers: Providers, submit: Submit) -> None:
        self.quotes: dict[str, Offer] = {}  # This holds each offer at its latest price, by its key.
        self._offers = [candidate.offer for candidate in spec.candidates if not candidate.offer.capabilities.owned]
        self._journal, self._providers, self._submit, self._clock = journal, providers, submit, journal.lease.clock
        self._pending_quotes: Future[list[Offer]] | None = None
        self._asked_at = -math.inf
        self._readings: dict[str, Future[_PriceUpdate | None]] = {}
        self._read_at: dict[str, float] = {}  # Each machine's price was last asked for at this time.

    def must_wait(self, action: actions.Action) -> bool:
        """Returns whether the action must wait for fresh prices, and asks for them if needed.

        Nothing is rented, and no run is ended, on old prices.
        """
        rents = (
            isinstance(action, actions.Launch) and action.on is None and not action.candidate.offer.capabilities.owned
        )
        gives_up = isinstance(action, actions.Conclude) and action.verdict == "over_budget"
        now = self._clock.now()
        if rents or gives_up:
            self._ask_offers(unless_within_s=_FRESH_S)
            if self._pending_quotes and now - self._asked_at < _MAX_WAIT_S:
                return True
        is_reading = any(now - self._read_at[name] < _MAX_WAIT_S for name in self._readings)
        return is_reading and (gives_up or isinstance(action, actions.Finish))

    def refresh(self) -> None:
        """Asks for the prices that are due, and applies the answers that have arrived."""
        self.collect()
        state, now = self._journal.state, self._clock.now()
        if not state.verdict:
            self._ask_offers(unless_within_s=_OFFERS_EVERY_S)
        for machine in () if state.finished else state.machines:
            if machine.offer.spot and machine.name not in self._readings and self._is_due(machine, now):
                self._read_at[machine.name] = now
                self._readings[machine.name] = self._submit(partial(self._read, machine, now))
        self.collect()

    def collect(self) -> bool:
        """Applies the answers that have arrived, and returns whether there were any."""
        answer, done = self._pending_quotes, [name for name, reading in self._readings.items() if reading.done()]
        if answer and answer.done():
            self.quotes |= {} if answer.exception() else {offer.key: offer for offer in answer.result()}
            self._pending_quotes = None
        for name in done:
            reading = self._readings[name]
            if not reading.exception() and (update := reading.result()) and name in self._journal.state.offers:
                self._record_price(self._journal.state.machine(name), update)
            del self._readings[name]
        return bool(done) or answer is not self._pending_quotes

    def _ask_offers(self, unless_within_s: float) -> None:
        now, offers = self._clock.now(), self._offers
        if offers and not 0 <= now - self._asked_at < unless_within_s:
            self._asked_at, self._pending_quotes = (
                now,
                self._submit(lambda: self._providers.of(offers[0]).quotes(offers)),
            )

    def _is_due(self, machine: Machine, now: float) -> bool:
        if not (spot.movement_of(machine.offer) and (machine.billed_from or machine.created_at)):
            return False
        asked_at = max(machine.priced_until, self._read_at.get(machine.name, -math.inf))
        if machine.billed_until:  # A machine that has ended gets one last reading, for its last minutes.
            return asked_at < (machine.gone_by or machine.billed_until)
        least_s, most_s = _MACHINES_EVERY_S
        wait_s = max(least_s, min(most_s, ((machine.expires_at or math.inf) - now) / 4))
        return machine.priced and now - asked_at >= wait_s

    def _read(self, machine: Machine, now: float) -> _PriceUpdate | None:
        """Reads a machine's price, from the provider's exact history if there is one.

        Today's price says little about a machine that is long gone, so such a machine gets no reading.
        """
        provider, movement = self._providers.of(machine.offer), spot.movement_of(machine.offer)
        with suppress(ProviderError):
            if history := provider.price_history(machine, machine.priced_until):
                return partial(spot.with_history, history=history, at=now)
        if movement and machine.billed_until and now - machine.priced_until > movement.min_interval_s:
            return None
        price = provider.price(machine)
        return partial(spot.with_reading, usd_per_hour=price, at=now) if price else None

    def _record_price(self, machine: Machine, update: _PriceUpdate) -> None:
        """Applies a price reading to the run's state.

        An unremarkable reading costs no request, because it reaches the store with the next event's summary.
        """
        journal, old_price, machine = self._journal, machine.offer.usd_per_hour, update(machine)
        price = machine.offer.usd_per_hour
        if abs(price - old_price) >= _NOTABLE_CHANGE * old_price and not machine.billed_until:
            moved = "risen" if price > old_price else "fallen"
            text = f"The price of {machine.offer} has {moved} from {usd(old_price)}/h to {usd(price)}/h."
            journal.record(Event(machine=machine, text=text))
        elif machine.billed_until or self._clock.now() - journal.state.updated_at >= _RECORD_EVERY_S:
            journal.record(Event(machine=machine))
        else:
            machines = tuple(machine if other.name == machine.name else other for other in journal.state.machines)
            journal.state = journal.state.replace(machines=machines)
