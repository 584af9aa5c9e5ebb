"""What the simulated providers charge for spot machines, disks and addresses, independently of orch's own tariffs."""

import random

from tests.simulation.world import START

ON_DEMAND_USD = {("aws", 24): 0.7, ("nebius", 24): 0.8, ("aws", 80): 1.1, ("nebius", 80): 1.2}
ADDRESS_USD_PER_HOUR = {"aws": 0.005}
MOVES_EVERY_S = 900


def disk_usd_per_hour(provider, gb):
    return {"aws": 0.08 * gb + 6.22, "nebius": 0.071 * gb}.get(provider, 0.0) / 730


class Market:
    """Moving spot prices. Each starts near its listed price, and stays between 10% and 100% of the on-demand price."""

    def __init__(self, seed):
        self._seed, self._zone_prices = seed, {}
        rng = random.Random(f"market {seed}")
        self.spot_share = rng.choice([0.6, 0.6, 0.3])  # This is the listed spot price over the on-demand price.
        self.price_pattern = rng.choice(["still", "drifting", "drifting", "jumpy", "spiky", "rising"])
        self._phase_s = rng.uniform(0, MOVES_EVERY_S)
        self.shows_history = rng.random() < 0.7
        self.random = rng

    def with_fixed_prices(self):
        self.price_pattern, self.spot_share = "still", 0.6
        return self

    def next_move_at(self, now):
        return START - self._phase_s + (self._period(now) + 1) * MOVES_EVERY_S

    def spot_usd_per_hour(self, offer, at):
        zone, period = (offer.provider, offer.zone, offer.gpu), self._period(at)
        if zone not in self._zone_prices:
            self._zone_prices[zone] = random.Random(f"{self._seed} {zone}"), []
        rng, shares = self._zone_prices[zone]
        while len(shares) <= period:
            shares.append(min(1.0, max(0.1, self._next_share(rng, shares[-1] if shares else self.spot_share))))
        return shares[period] * self.on_demand_usd_per_hour(offer)

    def on_demand_usd_per_hour(self, offer):
        return ON_DEMAND_USD[offer.provider, int(offer.gpu[1:])]

    def _period(self, at):
        return int((at - START + self._phase_s + 1e-3) // MOVES_EVERY_S)

    def _next_share(self, rng, share):
        match self.price_pattern:
            case "drifting":
                return share * rng.uniform(0.95, 1.06)
            case "jumpy":
                return share * rng.uniform(0.7, 1.4)
            case "spiky":
                return 1.0 if rng.random() < 0.3 else self.spot_share
            case "rising":
                return share * rng.uniform(1.0, 1.3)
        return share
