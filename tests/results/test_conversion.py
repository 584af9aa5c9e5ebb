"""Tests which conversions this computer takes on, and which are refused before any work."""

from types import SimpleNamespace

import pytest

from orchestrator.messages.errors import InputError, OrchError
from orchestrator.models.builtin import builtin_config
from orchestrator.models.export_formats import format_named
from orchestrator.planning import cpu_machines
from orchestrator.planning.market.transfer import StoreSite
from orchestrator.recipe.schema import Compute, Recipe
from orchestrator.results import conversion
from orchestrator.results.conversion import Conversion
from orchestrator.results.export import export_run
from orchestrator.runs.records.offers import Offer
from tests.conformance.checkpoints import write_checkpoint
from tests.conformance.stages import InProcessRun
from tests.support import orch

LLAMA_8B, LLAMA_70B = "meta-llama/Llama-3.1-8B", "meta-llama/Llama-3.3-70B"


def conversion_of(model, format_name):
    spec = SimpleNamespace(name="sft", recipe=Recipe(name="sft", model=model), uploads={})
    return Conversion.of(spec, 10, format_named(format_name), {"config": builtin_config(model), "precision": "bf16"})


@pytest.fixture
def laptop(monkeypatch):
    """Returns a function that gives this computer so much RAM and free disk."""

    def resize(ram_gib, disk_gb):
        monkeypatch.setattr(conversion.resources, "total_bytes", lambda: ram_gib * 2**30)
        monkeypatch.setattr(conversion.shutil, "disk_usage", lambda path: SimpleNamespace(free=disk_gb * 1e9))

    return resize


@pytest.mark.parametrize(
    ("model", "format_name", "ram_gib", "disk_gb", "lacks"),
    [
        (LLAMA_8B, "gguf:q4_k_m", 16, 60, ""),
        (LLAMA_8B, "gguf:q4_k_m", 16, 30, "on the disk"),
        (LLAMA_8B, "transformers", 16, 36, ""),
        (LLAMA_70B, "transformers", 32, 200, "on the disk"),
        (LLAMA_70B, "transformers", 32, 400, ""),
        (LLAMA_70B, "gguf:q8_0", 32, 2000, "of RAM"),
    ],
)
def test_a_laptop_converts_what_it_has_room_for(laptop, tmp_path, model, format_name, ram_gib, disk_gb, lacks):
    laptop(ram_gib, disk_gb)
    shortage = conversion_of(model, format_name).shortage(tmp_path / "new")
    assert lacks in shortage and bool(shortage) == bool(lacks)


def test_nothing_is_rented_for_a_result_that_could_not_be_downloaded(laptop, tmp_path):
    laptop(32, 60)
    conversion_of(LLAMA_70B, "gguf:q4_k_m").require_room_for_result(tmp_path)
    with pytest.raises(OrchError, match=r"takes about 75\.0 GB"):
        conversion_of(LLAMA_70B, "gguf:q8_0").require_room_for_result(tmp_path)


def test_a_rented_machine_has_the_ram_and_the_disk():
    offers = [Offer(provider="aws", vcpus=16, ram_gib=gib, usd_per_hour=gib / 100) for gib in (32, 128)]
    work = conversion_of(LLAMA_70B, "gguf:q8_0").work
    (candidate,) = cpu_machines.cpu_candidates(work, offers, Compute(), StoreSite())
    assert candidate.offer.ram_gib == 128 and candidate.disk_gb > 3 * 141


@pytest.mark.slow
def test_an_architecture_that_llama_cpp_lacks_is_refused_before_any_work(tmp_path):
    run = InProcessRun(write_checkpoint("opt", tmp_path / "model"), tmp_path)
    run.attempt()
    with pytest.raises(InputError, match=r"is a OPTForCausalLM, which llama\.cpp cannot convert"):
        export_run(run.store, run.spec.name, tmp_path / "out", format_name="gguf", progress=pytest.fail)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [(["--gguf", "q4"], "q4 is not a type for GGUF"), (["--gguf", "f16", "--no-merge"], "merges")],
)
def test_wrong_options_are_refused(tmp_path, options, message):
    assert message in orch("export", "sft", tmp_path / "out", *options, code=2).stderr
