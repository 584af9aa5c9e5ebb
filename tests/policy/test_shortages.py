"""What follows a lack of memory, a full disk, a slow link or an error that is not recognised."""

import pytest

from orchestrator.policy.actions import Conclude, Launch, Release
from orchestrator.policy.decide import decide
from orchestrator.runs.records.messages import Outcome
from orchestrator.runs.records.offers import THIS_COMPUTER, ExecutionConfig, Fallback
from orchestrator.runs.records.state import Event
from tests.policy.cases import BIG, NOW, SPOT, attempt, candidate, heartbeat, observation, spec

ZERO2, ZERO3 = (
    ExecutionConfig(micro_batch_size=1, activation_checkpointing=True, zero_stage=stage) for stage in (2, 3)
)
SHARDABLE = candidate(
    micro=4, fallbacks=(Fallback(execution=ZERO2, slowdown=1.1), Fallback(execution=ZERO3, slowdown=1.2))
)


def ended(number, on, kind, cause=None, *, gone=True, from_step=0, **fields):
    last = heartbeat(outcome=Outcome(kind=kind, cause=cause), **fields)
    ending = "failed" if kind == "error" else kind
    return attempt(number, on, ending, heartbeat=last, gone=gone, from_step=from_step, message="It broke.")


def fail_until_concluded(run, kind, cause=None, **fields):
    """Ends every attempt in the same way, and returns the candidates that were tried and the final action."""
    events = []
    while isinstance(action := decide(observation(*events, run=run, now=NOW + 700)), Launch):
        events.append(ended(len(events) + 1, action.candidate, kind, cause, **fields))
        assert len(events) < 20
    return [event.attempt.candidate for event in events], action


def settings(chosen):
    return (
        chosen.gpu_gib,
        chosen.execution.micro_batch_size,
        chosen.execution.activation_checkpointing,
        chosen.execution.zero_stage,
    )


def with_ram(original, ram_gib, **execution):
    return original.replace(
        offer=original.offer.replace(ram_gib=ram_gib), execution=original.execution.replace(**execution)
    )


def test_out_of_memory_tries_a_smaller_micro_batch_then_checkpointing_then_sharding_then_a_bigger_gpu():
    candidates, end = fail_until_concluded(
        spec([SHARDABLE, candidate("b", price=9, gib=80, micro=1)]), "out_of_memory", phase="training"
    )
    assert list(map(settings, candidates)) == [
        (24, 4, False, 0),
        (24, 2, False, 0),
        (24, 1, False, 0),
        (24, 1, True, 0),
        (24, 1, True, 2),
        (24, 1, True, 3),
        (80, 1, False, 0),
        (80, 1, True, 0),
    ]
    assert candidates[5].work_hours == pytest.approx(1.2 * SHARDABLE.work_hours)
    assert "no bigger GPU is allowed" in end.message


def test_out_of_memory_while_loading_is_not_answered_with_smaller_batches():
    candidates, _ = fail_until_concluded(spec([SHARDABLE, BIG]), "out_of_memory", phase="downloading")
    assert list(map(settings, candidates)) == [(24, 4, False, 0), (24, 1, True, 2), (24, 1, True, 3), (80, 8, False, 0)]


TILED = ZERO2.replace(zero_stage=0, tiled_mlp=True)
OFFLOADED, SHARED = TILED.replace(activation_offload=True), TILED.replace(activation_offload=True, context_parallel=2)
LONG = candidate(
    micro=1, fallbacks=tuple(Fallback(execution=lean, slowdown=1.2) for lean in (TILED, OFFLOADED, SHARED))
)


def test_out_of_memory_goes_on_to_tiles_then_activation_offload_then_shared_sequences():
    candidates, end = fail_until_concluded(spec([LONG]), "out_of_memory", phase="training")
    tried = [chosen.execution.replace(precision=None) for chosen in candidates]
    assert tried[1:] == [TILED.replace(tiled_mlp=False), TILED, OFFLOADED, SHARED]
    assert "leanest settings" in end.message


def test_a_machine_that_shares_sequences_is_tried_after_tiles_and_offload_overflowed():
    one = SPOT.replace(execution=OFFLOADED)
    sharing = candidate("b", price=9).replace(execution=ZERO2.replace(zero_stage=0, context_parallel=8))
    assert fail_until_concluded(spec([one, sharing]), "out_of_memory", phase="training")[0] == [one, sharing]


def test_offloaded_activations_that_overfill_the_ram_are_halved():
    offloading = with_ram(SPOT, 32, micro_batch_size=4, activation_checkpointing=True, activation_offload=True)
    candidates, _ = fail_until_concluded(spec([offloading]), "out_of_memory", "ram")
    assert [chosen.execution.micro_batch_size for chosen in candidates] == [4, 2, 1]


def test_out_of_memory_while_loading_is_not_answered_with_fewer_activations():
    assert fail_until_concluded(spec([LONG]), "out_of_memory", phase="downloading")[0] == [LONG]


def test_a_host_that_offloaded_activations_overfilled_is_followed_by_one_that_needs_no_offload():
    offloading, plain = with_ram(SPOT.replace(execution=OFFLOADED), 32), with_ram(BIG, 32)
    assert fail_until_concluded(spec([offloading, plain]), "out_of_memory", "ram")[0] == [offloading, plain]
    assert (
        "train.activation_offload=false" in fail_until_concluded(spec([offloading]), "out_of_memory", "ram")[1].message
    )


def test_checkpointing_that_the_recipe_turned_off_stays_off():
    candidates, _ = fail_until_concluded(
        spec([candidate(micro=2)], train={"activation_checkpointing": False}), "out_of_memory"
    )
    assert list(map(settings, candidates)) == [(24, 2, False, 0), (24, 1, False, 0)]


def test_a_script_can_only_take_a_bigger_gpu():
    candidates, _ = fail_until_concluded(
        spec([candidate(micro=None), candidate("b", price=9, gib=80, micro=None)], command="x"), "out_of_memory"
    )
    assert list(map(settings, candidates)) == [(24, None, False, 0), (80, None, False, 0)]


def test_a_host_that_runs_out_of_ram_is_followed_by_more_ram_and_the_same_batches():
    same, bigger_gpu = with_ram(candidate(zone="z2", price=1.1), 32), with_ram(candidate("b", price=1.2, gib=80), 32)
    roomy = with_ram(candidate("c", price=1.3), 64)
    candidates, end = fail_until_concluded(spec([with_ram(SPOT, 32), same, bigger_gpu, roomy]), "out_of_memory", "ram")
    assert candidates == [with_ram(SPOT, 32), roomy]
    assert "Out of RAM" in end.message


def test_a_machine_with_no_more_ram_is_tried_if_it_needs_no_offload():
    offloading, plain = with_ram(SPOT, 32, zero_stage=2, offload=True), with_ram(BIG, 32)
    assert fail_until_concluded(spec([offloading, plain]), "out_of_memory", "ram")[0] == [offloading, plain]


def test_without_a_gpu_smaller_batches_do_save_ram():
    here = SPOT.replace(offer=SPOT.offer.replace(gpu_count=0), execution=ExecutionConfig(micro_batch_size=2))
    assert [settings(tried)[1:3] for tried in fail_until_concluded(spec([here]), "out_of_memory", "ram")[0]] == [
        (2, False),
        (1, False),
        (1, True),
    ]


def test_a_full_disk_is_doubled_twice_unless_the_recipe_sets_its_size():
    candidates, end = fail_until_concluded(spec([candidate(disk_gb=100)]), "error", "disk")
    assert ([tried.disk_gb for tried in candidates], end) == ([100, 200, 400], Conclude("failed", "It broke."))
    assert len(fail_until_concluded(spec([candidate(disk_gb=100)], compute={"disk_gb": 100}), "error", "disk")[0]) == 1


def test_after_two_slow_links_the_planned_link_speed_is_no_longer_required():
    candidates, _ = fail_until_concluded(spec([candidate(least_link_gb_s=90)]), "bad_host", "link")
    assert [tried.least_link_gb_s for tried in candidates[:3]] == [90, 90, 0]


@pytest.mark.parametrize(
    ("cause", "fields", "machines"),
    [
        ("machine", {"step": 40}, 2),
        ("unknown", {"training_since": None}, 2),
        ("unknown", {"step": 40}, 1),
        ("unknown", {"training_since": NOW - 7200}, 1),  # This is a script that reports no steps.
        (None, {"training_since": None}, 1),
    ],
)
def test_an_error_that_may_be_the_machines_fault_gets_one_more_machine(cause, fields, machines):
    candidates, end = fail_until_concluded(spec(), "error", cause, **fields)
    assert (len({tried.offer for tried in candidates}), len(candidates)) == (machines, machines)
    assert end == Conclude("failed", "It broke.")


def test_a_machine_that_may_have_caused_an_error_is_not_used_again():
    assert isinstance(decide(observation(ended(1, SPOT, "error", "machine", gone=False))), Release)


def test_each_stretch_of_saved_progress_earns_another_machine():
    first, saved = ended(1, SPOT, "error", "machine", step=120), Event(checkpoint_step=100)
    again = ended(2, BIG, "error", "machine", from_step=100, step=320)
    assert isinstance(decide(observation(first, saved, again)), Conclude)
    assert isinstance(decide(observation(first, saved, again, Event(checkpoint_step=300))), Launch)


def test_the_users_own_computer_has_no_other_to_try():
    here = SPOT.replace(offer=SPOT.offer.replace(capabilities=THIS_COMPUTER))
    assert len(fail_until_concluded(spec([here]), "error", "machine")[0]) == 1
