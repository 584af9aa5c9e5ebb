"""The rules of a replay, checked against bills that are worked out by hand."""

import pytest

from orchestrator.policy.deadline.job_state import Decision
from orchestrator.replay.market import Zone, moves
from orchestrator.replay.playback import policy_for, replay
from tests.replay.markets import case_in, trace_of


def test_a_launch_is_billed_from_its_start_until_the_work_is_done():
    trace = trace_of(a="2222")
    result = replay(trace, case_in(trace, 2.25, 4), policy_for("on-demand"))
    assert (result.usd, result.finished_h, result.met_deadline) == (27.5, 2.75, True)


def test_spot_pays_each_ticks_price_and_a_preemption_loses_no_progress():
    trace = trace_of(a="23..4555")
    result = replay(trace, case_in(trace, 3, 5), policy_for("spot"))
    assert (result.usd, result.finished_h, result.met_deadline) == (2 + 3 + 4 + 5, 6, False)
    assert [(machine.from_h, machine.to_h, machine.preempted) for machine in result.machines] == [
        (0, 2, True),
        (4, 6, False),
    ]


def test_a_cold_start_that_is_cut_short_begins_again():
    trace = trace_of(a="1.1111")
    assert replay(trace, case_in(trace, 1, 6, cold_start_h=1.5), policy_for("spot")).finished_h == 4.5


def test_a_move_between_regions_costs_money_and_time_but_the_first_launch_does_not():
    trace = trace_of(a="1.......", b="22222222")
    result = replay(trace, case_in(trace, 1.5, 8, checkpoint_gb=1000), policy_for("spot"))
    megabits, overseas_mbit_per_s, in_region_mbit_per_s, egress_usd = 1000 * 8192, 3590, 9720, 1000 * 0.02
    transfer_h = megabits * (1 / overseas_mbit_per_s - 1 / in_region_mbit_per_s) / 3600
    assert result.usd == pytest.approx(1 + egress_usd + 2 * (0.5 + transfer_h + 1))


def test_a_moves_cost_and_time_depend_on_its_two_regions():
    zones = [Zone(name, name, "us", 1) for name in ("us-east-1", "us-east-2", "us-west-2")]
    table = moves(zones, 100)
    assert (table["us-east-2", "us-east-1"].usd, table["us-east-1", "us-west-2"].usd) == (1, 2)
    assert table["us-east-1", "us-west-2"].hours * 3600 == pytest.approx(15.623, abs=1e-3)


def test_a_policy_sees_the_last_listed_price_and_no_zone_that_has_listed_none():
    trace, seen = trace_of(a="34...", b="...2."), []

    def watch(now, _):
        seen.append([rental.usd_per_hour for rental in now.rentals if rental.spot])
        return Decision()

    result = replay(trace, case_in(trace, 1, 2.5, start_h=2), watch)
    assert seen == [[4], [4, 2], [4, 2]]
    assert (result.usd, result.finished_h, result.met_deadline) == (0, None, False)


@pytest.mark.parametrize(("work_h", "markets"), [(11, [True, False]), (12, [False])])
def test_auto_is_the_12_hour_rule_with_on_demand_as_the_fallback(work_h, markets):
    trace = trace_of(a="111" + "." * 20)
    assert [
        machine.spot for machine in replay(trace, case_in(trace, work_h, 20), policy_for("auto")).machines
    ] == markets
