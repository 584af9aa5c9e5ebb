"""A run's share of its group's budget. Pure."""

from collections.abc import Sequence

_OVERRUN = 3.0  # With money to spare, a run may cost this many times its estimate.


def share_usd(free_usd: float, estimates_usd: Sequence[float], open_lanes: int) -> float | None:
    """The budget of the first waiting run, out of what is neither spent nor reserved; None if that cannot pay for it.

    It leaves room for the runs that can start beside it, and one runaway run cannot take all.
    """
    own_usd, lanes = estimates_usd[0], min(len(estimates_usd), open_lanes)
    if free_usd <= own_usd:
        return None
    if not own_usd:
        return free_usd / len(estimates_usd)
    # A run that runs out of money is wasted, so short money goes to fewer at a time.
    lanes = max(1, min(lanes, int(free_usd / (_OVERRUN * own_usd))))
    return min(free_usd / lanes, max(free_usd * own_usd / sum(estimates_usd), _OVERRUN * own_usd))
