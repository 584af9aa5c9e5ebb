"""Small markets for replays, which are written out tick by tick or generated from a seed."""

import numpy as np

from orchestrator.replay.market import Case, Trace, Zone

ON_DEMAND = 10.0


def trace_of(tick_h=1.0, **zones):
    """Returns a trace in which each zone is its own region, and is given as a string with one character for each tick.

    A digit is the spot price, and '.' means that there is no capacity. A name's first letter is its continent.
    """
    prices = [[np.nan if char == "." else float(char) for char in ticks] for ticks in zones.values()]
    return Trace(tick_h, tuple(Zone(name, name, name[0], ON_DEMAND) for name in zones), np.array(prices).T)


def case_in(trace, work_h, deadline_h, cold_start_h=0.5, checkpoint_gb=0.0, start_h=0.0):
    return Case(
        "test", tuple(zone.name for zone in trace.zones), start_h, work_h, deadline_h, cold_start_h, checkpoint_gb
    )


def random_case(seed, kind="spells"):
    """Returns a random trace, and a case that can meet its deadline, often only just."""
    random = np.random.default_rng(seed)
    tick_h = random.choice([195, 600, 1800, 3600]) / 3600
    ticks, count = int(random.integers(20, 120)), int(random.integers(1, 6))
    cold_start_h = random.choice([0, 0.3, 1, 1.2, 3.7]) * tick_h
    up = np.cumsum(random.random((ticks, count)) < random.uniform(0.02, 0.5, count), axis=0) % 2 == 0
    prices = random.uniform(1, 6, count) * np.exp(np.cumsum(random.normal(0, 0.02, (ticks, count)), axis=0))
    if kind == "no spot":
        up[:] = False
    elif kind == "dies after every cold start":
        lifetime_ticks = max(1, int(np.ceil(cold_start_h / tick_h)))
        up = (np.arange(ticks)[:, None] + random.integers(0, 5, count)) % (lifetime_ticks + 1) < lifetime_ticks
    elif kind == "price spikes":
        prices *= np.where(random.random((ticks, count)) < 0.15, random.uniform(3, 50), 1)
    regions = random.integers(0, 3, count)
    zones = tuple(Zone(f"z{i}", f"r{r}", f"c{r % 2}", random.uniform(8, 12)) for i, r in enumerate(regions))
    trace = Trace(tick_h, zones, np.where(up, prices, np.nan))
    deadline_h = (ticks - random.random()) * tick_h
    work_h = (deadline_h - cold_start_h) * random.choice([1, 0.99, 0.95, 0.8, 0.5, 0.1])
    return trace, case_in(trace, work_h, deadline_h, cold_start_h, random.choice([0, 50, 2000]))
