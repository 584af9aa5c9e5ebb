"""Tests that nothing is left at a provider once a machine is gone, or was never made."""

import sys
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from orchestrator.providers.base import CleanupIncomplete, LaunchError
from orchestrator.providers.skypilot import listing, machine_launch, sdk
from orchestrator.providers.skypilot.provider import SkyPilotProvider
from orchestrator.runs.records.offers import Offer
from orchestrator.runs.records.refusals import Scope

HANDLE = {"name": "ours", "settings": '{"resource_group": "ours-eastus"}', "ssh": "192.0.2.1:22"}


@pytest.fixture(autouse=True)
def _no_skypilot(monkeypatch):
    monkeypatch.setattr(sdk, "load", lambda: None)
    monkeypatch.setattr(listing, "known_cluster", lambda _: None)


def test_azures_resource_group_is_deleted_even_if_no_machine_is_listed(machine, monkeypatch):
    provision = Mock(query_instances=Mock(return_value={}))
    monkeypatch.setitem(sys.modules, "sky.provision", provision)
    assert not SkyPilotProvider().release(machine.replace(offer=Offer(provider="azure"), handle=HANDLE))
    provision.terminate_instances.assert_called_once_with("azure", "ours", {"resource_group": "ours-eastus"})


def test_a_pod_that_yotta_lists_as_terminated_is_gone(machine, monkeypatch):
    pod = {"status": "PAUSED"}
    client = SimpleNamespace(list_instances=lambda _: {7: pod})
    monkeypatch.setitem(sys.modules, "sky.provision.yotta.yotta_utils", SimpleNamespace(yotta_client=client))
    provision = SimpleNamespace(terminate_instances=lambda *_: pod.update(status="TERMINATED"))
    monkeypatch.setitem(sys.modules, "sky.provision", provision)
    assert SkyPilotProvider().release(machine.replace(offer=Offer(provider="yotta"), handle=HANDLE))


def test_a_machine_in_a_state_that_skypilot_does_not_know_is_deleted_all_the_same(machine, monkeypatch):
    provision = Mock(query_instances=Mock(side_effect=[KeyError("fail"), {}]))
    monkeypatch.setitem(sys.modules, "sky.provision", provision)
    assert SkyPilotProvider().release(machine.replace(offer=Offer(provider="cudo"), handle=HANDLE))
    provision.terminate_instances.assert_called_once()


def test_a_resource_that_cannot_be_deleted_is_told_apart_from_a_machine_that_cannot(machine, monkeypatch):
    provision = Mock(query_instances=Mock(return_value={}), terminate_instances=Mock(side_effect=OSError("Locked.")))
    monkeypatch.setitem(sys.modules, "sky.provision", provision)
    monkeypatch.setattr("orchestrator.providers.skypilot.provider._TIDY_WAIT_S", 0)
    with pytest.raises(CleanupIncomplete, match="Locked"):
        SkyPilotProvider().release(machine.replace(offer=Offer(provider="azure"), handle=HANDLE))


def test_a_stored_run_rents_nothing_more_at_a_provider_that_is_left_out(machine, make_job):
    with pytest.raises(LaunchError, match="arbitrary machine") as raised:
        SkyPilotProvider().launch(machine.replace(offer=Offer(provider="vast")), make_job())
    assert (raised.value.scope, raised.value.never_asked) == (Scope(), True)


def test_nothing_is_created_where_nothing_can_be_listed(machine, make_job, monkeypatch):
    monkeypatch.setitem(sys.modules, "sky.provision", Mock(query_instances=Mock(side_effect=OSError("AuthFailure"))))
    monkeypatch.setattr(listing, "provision_log", lambda _: "")
    monkeypatch.setattr(machine_launch.task, "prepare_server", lambda _: None)
    monkeypatch.setattr(machine_launch.task, "submit_launch", pytest.fail)
    with pytest.raises(LaunchError, match="AuthFailure") as raised:
        SkyPilotProvider().launch(machine.replace(offer=Offer(provider="oci", region="far"), handle=HANDLE), make_job())
    assert (raised.value.scope, raised.value.never_asked, raised.value.unconfirmed) == (
        Scope(region="far"),
        True,
        False,
    )
