"""The planner as a whole: what fits, how fast and how costly it is, and which offer wins."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest

from orchestrator.defaults.training import derive_settings
from orchestrator.messages.errors import InputError, OrchError
from orchestrator.models.builtin import builtin_config
from orchestrator.planning import planner
from orchestrator.planning.guidance.explain import explain
from orchestrator.planning.history.measurements import Measurement, save_measurement
from orchestrator.planning.history.store_history import StoreHistory, median_boot_s
from orchestrator.planning.market import offers
from orchestrator.planning.market.offers import to_offers
from orchestrator.planning.market.prices import Listing
from orchestrator.planning.market.transfer import StoreSite
from orchestrator.planning.planner import MAX_CANDIDATES
from orchestrator.policy.deadline.live import likely_saving_usd
from orchestrator.policy.market import reason
from orchestrator.providers.skypilot import accounts, catalog
from orchestrator.recipe.load import load_recipe
from orchestrator.runs.journal import load_state
from orchestrator.runs.records import codec
from orchestrator.runs.records.layout import RunKeys
from orchestrator.runs.records.messages import Heartbeat
from orchestrator.runs.records.offers import Offer
from orchestrator.runs.records.state import Attempt, RunState
from orchestrator.runs.records.training_inputs import DataInfo
from orchestrator.storage.open import open_store
from tests.planning.builders import COMMAND, LLAMA, plan, row, write
from tests.report.synthetic_runs import SETUP_S, write_run

LLAMA_13B, LLAMA_70B = "model=meta-llama/Llama-2-13b-hf", "model=meta-llama/Llama-2-70b-hf"
RECIPES = Path(__file__).parents[2] / "recipes"


@pytest.fixture(autouse=True)
def _no_account(monkeypatch, tmp_path):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    # huggingface_hub reads the variable only once, when it is imported.
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


def gpus(result):
    return [candidate.offer.gpu for candidate in result.options]


def set_up_accounts(monkeypatch, *providers):
    monkeypatch.setattr(accounts, "ready_providers", lambda wanted=(): accounts.Accounts(list(providers), {}))


class TestFit:
    def test_7b_weights_are_about_14_gb(self, tmp_path):
        fit = plan(tmp_path, [row("L40S", 1)]).ranked[0].performance.fit
        assert fit.memory.weights * 2**30 == pytest.approx(13.6e9, rel=0.02)

    @pytest.mark.parametrize(
        ("gpu", "sets"),
        [("RTX4090", ["method=qlora"]), ("L40S", [LLAMA_13B]), ("A100-80GB", [LLAMA_70B, "method=qlora"])],
    )
    def test_known_points_fit(self, tmp_path, gpu, sets):
        assert gpus(plan(tmp_path, [row(gpu, 1)], *sets)) == [gpu]

    def test_70b_in_full_fits_8x80_only_with_offload(self, tmp_path):
        rows, sets = [row("H100-SXM", 20, count=8)], [LLAMA_70B, "method=full"]
        execution = plan(tmp_path, rows, *sets).options[0].execution
        assert (execution.zero_stage, execution.offload) == (3, True)
        refused = plan(tmp_path, rows, *sets, "train.offload=false")
        assert not refused.options
        assert "--set train.offload=null: fits 8x H100-SXM" in refused.problem

    @pytest.mark.parametrize(
        ("listed", "sets", "why"),
        [
            (row("T4", 1), [LLAMA_13B], r"needs 2\d\.\d GiB of GPU memory, has 14.7: 1\d\.\d GiB short"),
            (row("H100", 9, count=8, ram=500), [LLAMA_70B, "method=full"], "host RAM to offload, has 500.0: .* short"),
            (row("L40S", 1), ["compute.disk_gb=20"], "needs 60 GB of disk, compute.disk_gb gives 20: 40 GB short"),
            (row("T4", 1), ["method=qlora", "train.precision=bf16"], "has no bf16"),
            (row("L40S", 1), ["train.precision=fp8"], "has no fp8"),
            (row("L40S", 1, count=8), ["train.batch_size=6"], "leaves 2 of 8 GPUs idle"),
            (row("L40S", 1), ["compute.nodes=2"], "verda cannot join several nodes"),
            (row("Z9000", 1), [], "unknown GPU"),
        ],
    )
    def test_a_rejection_says_what_is_short(self, tmp_path, listed, sets, why):
        result = plan(tmp_path, [listed], *sets)
        assert not result.options
        assert re.search(why, result.rejected[0].why)

    def test_when_nothing_fits_each_remedy_works(self, tmp_path):
        rows, sets = (
            [row("RTX4090", 1, ram=32), row("L40S", 1, ram=32)],
            [LLAMA_13B, "method=full", "compute.gpus=RTX4090"],
        )
        problem = plan(tmp_path, rows, *sets).problem
        assert "--set method=qlora: fits 1x RTX4090" in problem
        assert "a machine that is not on offer here" in problem
        assert plan(tmp_path, rows, *sets, "method=qlora").options

    def test_settings_are_planned_unless_the_recipe_sets_them(self, tmp_path):
        rows = [row("RTX4090", 1), row("H200", 1)]
        executions = {candidate.offer.gpu: candidate.execution for candidate in plan(tmp_path, rows).options}
        assert executions["RTX4090"].activation_checkpointing
        assert not executions["H200"].activation_checkpointing
        fixed = plan(tmp_path, rows, "train.micro_batch_size=3", "train.activation_checkpointing=true").options
        assert {
            (candidate.execution.micro_batch_size, candidate.execution.activation_checkpointing) for candidate in fixed
        } == {(3, True)}

    def test_headroom_decides_a_close_fit(self, tmp_path):
        sets = ["train.micro_batch_size=1", "train.activation_checkpointing=false", "data.seq_len=3500"]
        sets += ["lora.dropout=0.05", "train.tiled_mlp=false"]
        assert not plan(tmp_path, [row("L40S", 1)], *sets).options
        assert plan(tmp_path, [row("L40S", 1)], *sets, "compute.headroom=0").options

    def test_an_old_gpu_trains_in_fp16_and_is_no_fallback_for_bf16(self, tmp_path):
        result = plan(tmp_path, [row("T4", 0.3), row("RTX4090", 0.4)], "method=qlora")
        assert [candidate.execution.precision for candidate in result.options] == ["bf16", "fp16"]
        assert [candidate.offer.gpu for candidate in result.candidates] == ["RTX4090"]


class TestSpeed:
    def test_gpus_without_a_fast_link_do_not_count_double(self, tmp_path):
        rows = [row(gpu, 1, count=count) for gpu in ("A100-80GB-PCIe", "A100-80GB-SXM") for count in (4, 8)]
        result = plan(tmp_path, rows, "method=full", "train.zero_stage=3", "train.batch_size=8")
        speed = {
            (candidate.offer.gpu[10:], candidate.offer.gpu_count): candidate.tokens_per_second
            for candidate in result.options
        }
        assert speed["PCIe", 8] < 1.5 * speed["PCIe", 4]
        assert speed["SXM", 8] > 2 * speed["PCIe", 8]

    def test_one_node_unless_none_fits(self, tmp_path):
        rows = [row("H100-SXM", 20, count=8, provider="lambda", ram=500)]
        assert plan(tmp_path, rows, "method=full").options[0].offer.nodes == 1
        several = plan(tmp_path, rows, LLAMA_70B, "method=full").options[0].offer
        assert several.nodes > 1
        assert several.usd_per_hour == 20 * several.nodes

    def test_short_examples_are_quicker_and_need_as_much_memory(self, tmp_path):
        info = {"fingerprint": "f", "rows": 1000, "skipped": 0, "truncated": 0, "eval_sequences": 0, "seq_len": 2048}
        data = DataInfo(**info, sequences=1000, tokens=512_000, trained_tokens=100_000)
        full, short = (
            plan(tmp_path, [row("L40S", 1)], "train.micro_batch_size=1", data=given).options[0]
            for given in (None, data)
        )
        assert short.work_hours < full.work_hours / 2
        assert short.peak_gib_per_gpu == full.peak_gib_per_gpu


class TestRanking:
    def measured(self, tmp_path, speeds):
        """Returns a store that holds a bench's measurement, in tokens a second, for each GPU in `speeds`."""
        store, recipe = open_store(str(tmp_path / "store")), load_recipe(write(tmp_path, [])[0])
        for gpu, speed in speeds.items():
            offer = Offer(provider="verda", gpu=gpu, gpu_count=1)
            save_measurement(
                store, derive_settings(recipe, None).recipe, Measurement(offer=offer, run="r", tokens_per_second=speed)
            )
        return store

    @pytest.mark.parametrize(("faster", "dearer", "winner"), [(1.35, 2.3, "A100-80GB"), (2.3, 1.5, "H100")])
    def test_the_cheapest_job_wins_not_the_cheapest_hour(self, tmp_path, faster, dearer, winner):
        store = self.measured(tmp_path, {"A100-80GB": 3000, "H100": 3000 * faster})
        result = plan(tmp_path, [row("A100-80GB", 1), row("H100", dearer)], store=store)
        assert gpus(result)[0] == winner
        assert all(candidate.measured for candidate in result.options)

    def test_a_measurement_corrects_its_card_and_only_its_job(self, tmp_path):
        rows, store = [row("H100", 1), row("H100", 2, count=2), row("L40S", 1)], self.measured(tmp_path, {"H100": 1000})

        def speeds(*sets, **options):
            candidates = plan(tmp_path, rows, *sets, **options).options
            return {
                (candidate.offer.gpu, candidate.offer.gpu_count): (candidate.tokens_per_second, candidate.measured)
                for candidate in candidates
            }

        after = speeds("train.steps=99", "train.learning_rate=1e-3", store=store)
        assert after["H100", 1] == (pytest.approx(1000), True)
        assert after["H100", 2] == (pytest.approx(2000, rel=0.05), False)
        assert after["L40S", 1] == speeds()["L40S", 1]
        assert speeds("data.seq_len=512", store=store) == speeds("data.seq_len=512")

    def test_optimize_time_and_limits_change_the_choice(self, tmp_path):
        rows = [row("L40S", 0.3), row("H100-SXM", 3), row("H100-SXM", 60, count=8)]

        def choice(*sets, **options):
            return plan(tmp_path, rows, *sets, **options).options[0].offer.usd_per_hour

        assert (choice(), choice(optimize="time")) == (0.3, 60)
        assert choice("limits.deadline=2h") == 3
        assert choice("limits.budget_usd=6", optimize="time") == 3
        assert "past limits.deadline" in plan(tmp_path, rows, "limits.deadline=2h").rejected[0].why

    def test_an_impossible_deadline_is_refused_with_the_earliest_finish(self, tmp_path):
        sets = ["compute.market=deadline", "limits.deadline=2h"]
        result = plan(tmp_path, [row("L40S", 1, 0.3)], *sets, settings=COMMAND)
        assert not result.options
        assert "cannot be met. The earliest finish is in 3.1 h" in result.problem

    def test_too_small_a_budget_fails_a_plan_and_warns_a_launch(self, tmp_path, monkeypatch):
        rows, sets = [row("L40S", 1)], ["limits.budget_usd=1"]
        # The job takes 3 h 5 min, at $1 an hour for the machine and 2.7 cents for its 100 GB of disk.
        assert "costs $3.17" in plan(tmp_path, rows, *sets, settings=COMMAND).problem
        set_up_accounts(monkeypatch, "verda")
        launch = plan(tmp_path, rows, *sets, settings=COMMAND, to_rent=True)
        assert launch.options
        assert "$2.17 over limits.budget_usd" in launch.notes[0]

    def test_spot_that_is_absent_or_no_cheaper_is_no_offer(self, tmp_path):
        rows = [row("L40S", 1, spot, region=f"r{spot}") for spot in ("0.00", "1", "1.2", "0.9")]
        assert [candidate.offer.region for candidate in plan(tmp_path, rows).options if candidate.offer.spot] == [
            "r0.9"
        ]

    def test_a_huge_catalog_keeps_its_best_offer_and_its_roomiest(self, tmp_path, monkeypatch):
        monkeypatch.setattr(offers, "_PRICED_IN_FULL", 20)
        rows = [row("H100-SXM", 9 + number / 100, count=8, ram=500, region=f"r{number}") for number in range(300)][::-1]
        rows.append(row("H100-SXM", 99, count=8, ram=2000))
        candidates = plan(tmp_path, rows).options
        assert (len(candidates), candidates[0].offer.region) == (21, "r0")
        assert plan(tmp_path, rows, LLAMA_70B, "method=full").options[0].offer.usd_per_hour == 99

    def test_candidates_cover_both_markets_every_provider_and_larger_gpus(self, tmp_path):
        rows = [row("L40S", 1, 0.3, region=f"r{number}") for number in range(300)]
        rows += [row("H100", 4, provider="lambda"), row("H200", 900, provider="aws")]
        result = plan(tmp_path, rows, "train.steps=5000")
        assert len(result.candidates) == MAX_CANDIDATES
        assert result.candidates[0] == result.options[0]
        kinds = {(candidate.offer.gpu, candidate.offer.spot) for candidate in result.candidates}
        assert kinds == {("L40S", True), ("L40S", False), ("H100", False)}
        assert result.default_budget_usd > max(candidate.total_usd() for candidate in result.candidates)


class TestTwelveHourRule:
    @pytest.mark.parametrize("settings", [COMMAND, LLAMA], ids=["command", "lora"])
    @pytest.mark.parametrize(("hours", "spot", "why"), [(11, True, "within"), (13, False, "over")])
    def test_11_hours_go_on_spot_and_13_on_demand(self, tmp_path, settings, hours, spot, why):
        rows = [row("L40S", 0.86, 0.26)]
        steps = round(500 * hours / plan(tmp_path, rows).options[0].work_hours)
        length = f"compute.hours={hours}" if settings is COMMAND else f"train.steps={steps}"
        result = plan(tmp_path, rows, length, settings=settings)
        assert result.options[0].offer.spot == spot
        assert result.options[0].hours() == pytest.approx(hours, abs=0.5)
        assert f"{why} the 12-hour rule" in reason(result.options[0], result.job.recipe.compute)
        assert any("A deadline would probably save $" in tip for tip in result.tips) != spot

    def test_the_deadline_tip_prices_the_deadline_that_it_proposes(self, tmp_path):
        result = plan(tmp_path, [row("L40S", 0.86, 0.26)], "compute.hours=20", settings=COMMAND)
        (tip,) = result.tips
        assert f"save ${likely_saving_usd(result.candidates, 1.5):.2f} " in tip
        assert tip.endswith("limits.deadline=31h")

    def test_a_faster_machine_brings_the_job_under_the_line(self, tmp_path):
        result = plan(tmp_path, [row("L40S", 0.9, 0.3), row("H100-SXM", 3, 1.4)], "train.steps=3000")
        assert [
            (candidate.offer.gpu, candidate.offer.spot) for candidate in result.options if candidate.offer.spot
        ] == [("H100-SXM", True)]

    def test_a_bench_is_suggested_from_50_hours(self, tmp_path):
        for steps, suggested in ((500, False), (50_000, True)):
            tips = plan(tmp_path, [row("L40S", 1)], f"train.steps={steps}").tips
            assert any("orch bench" in tip for tip in tips) == suggested


class TestCost:
    FULL = ("method=full", "train.steps=5000", "checkpoint.every_steps=1000")
    ROWS = (row("H100", 20, 8, count=8, provider="aws", region="us-east-1"),)

    def test_the_parts_add_up_to_the_total(self, tmp_path):
        for estimate in plan(tmp_path, self.ROWS, *self.FULL, store="s3://bucket").ranked:
            assert sum(estimate.parts_usd.values()) == pytest.approx(estimate.candidate.total_usd())
            assert (estimate.parts_usd["rework"] > 0) == estimate.candidate.offer.spot

    @pytest.mark.parametrize(
        ("site", "provider", "rates"),
        [
            (StoreSite("s3", "us-east-1"), "aws", (0, 0)),
            (StoreSite("s3", "eu-west-1"), "aws", (0.02, 0.02)),
            (StoreSite("s3", "us-east-1"), "runpod", (0, 0.09)),
            (StoreSite("r2"), "azure", (0.087, 0)),
            (StoreSite("r2"), "lambda", (0, 0)),
        ],
    )
    def test_transfer_prices_follow_the_bucket(self, site, provider, rates):
        assert site.rates(Offer(provider=provider, region="us-east-1")) == rates

    def test_transfers_that_rival_compute_are_named_with_a_fix_that_works(self, tmp_path, monkeypatch):
        monkeypatch.setenv("AWS_ENDPOINT_URL", "https://account.r2.cloudflarestorage.com")
        away = plan(tmp_path, self.ROWS, *self.FULL, store="s3://bucket")
        checkpoint_gb = 12 * 6.738
        assert away.ranked[0].parts_usd["checkpoint_egress"] == pytest.approx(5 * checkpoint_gb * 0.09, rel=0.01)
        assert "keep the bucket at aws in us-east-1 or save less often" in away.notes[0]
        monkeypatch.delenv("AWS_ENDPOINT_URL")
        monkeypatch.setenv("AWS_REGION", "us-east-1")
        assert plan(tmp_path, self.ROWS, *self.FULL, store="s3://bucket").ranked[0].parts_usd["checkpoint_egress"] == 0

    def test_auto_saves_cost_no_more_than_any_fixed_interval(self, tmp_path):
        def total(every):
            sets = ["method=full", "train.steps=200000", "compute.market=spot", f"checkpoint.every_steps={every}"]
            return plan(tmp_path, self.ROWS, *sets).options[0].total_usd()

        assert total("auto") <= 1.01 * min(map(total, (100, 3000, 10000, 20000, 40000)))

    def test_earlier_runs_lifetimes_raise_the_rework(self, tmp_path):
        rows, store = [row("L40S", 1, 0.3)], open_store(str(tmp_path / "store"))
        before = plan(tmp_path, rows, store=store).options[0]
        heartbeat = Heartbeat(count=1, at=1800, started_at=0)
        lost = Attempt(id="1", machine="m", candidate=before, started_at=0, ended="preempted", heartbeat=heartbeat)
        codec.write(store, RunKeys("old").summary, RunState(run="old", attempts=(lost,) * 8))
        after = plan(tmp_path, rows, store=store).options[0]
        assert after.preemptions_per_hour == pytest.approx(2, rel=0.1)
        assert after.rework_share > 10 * before.rework_share

    def test_a_store_that_is_down_is_named_and_not_fatal(self, tmp_path, monkeypatch):
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "key")
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "secret")
        result = plan(tmp_path, [row("L40S", 1)], store="s3://bucket")
        assert result.options
        assert "the store cannot be read" in result.notes[0]


class TestWhatCanBeRented:
    ROWS = (row("L40S", 0.9, 0.2, provider="runpod"), row("L40S", 0.3, 0.1, provider="vast"), row("L40S", 1, 0.5))

    def test_no_plan_has_runpods_spot_or_vast_and_each_says_so(self, tmp_path):
        result = plan(tmp_path, self.ROWS)
        offered = {(candidate.offer.provider, candidate.offer.spot) for candidate in result.candidates}
        assert offered == {("verda", True), ("verda", False), ("runpod", False)}
        assert "Left out vast: SkyPilot's query" in result.notes[0]
        assert "runpod, which sells no spot" in result.notes[1]

    def test_a_recipe_that_names_a_provider_which_cannot_run_it_is_told_why(self, tmp_path):
        with pytest.raises(OrchError, match=r"vast: .*an arbitrary machine at any price"):
            plan(tmp_path, self.ROWS, "compute.providers=vast")
        with pytest.raises(OrchError, match=r"verda: it cannot run compute\.image"):
            plan(tmp_path, self.ROWS, "compute.providers=verda", "compute.image=me/orch")
        assert {
            candidate.offer.provider for candidate in plan(tmp_path, self.ROWS, "compute.image=me/orch").options
        } == {"runpod"}

    def test_a_zones_spot_must_beat_its_regions_on_demand(self):
        machine = Listing("aws", "us-east-1", None, "g6e.xlarge", "L40S", 1, 4, 32, 1.86, None)
        zones = [
            machine._replace(zone=zone, on_demand_usd_h=None, spot_usd_h=usd)
            for zone, usd in (("use1-az1", 0.6), ("use1-az2", 1.86))
        ]
        offers = to_offers([machine, *zones], 1, None)
        assert sorted(map(str, offers)) == [
            "1x L40S on-demand at aws/us-east-1",
            "1x L40S spot at aws/us-east-1/use1-az1",
        ]

    def test_the_stores_requests_are_in_the_cost(self, tmp_path, monkeypatch):
        def storage_usd(site):
            monkeypatch.setattr("orchestrator.planning.planner.read_history", lambda *_: StoreHistory(site))
            return plan(tmp_path, [row("L40S", 1)], settings=COMMAND).ranked[0].parts_usd["storage"]

        assert (storage_usd(StoreSite("other")), storage_usd(StoreSite("s3"))) == (0, pytest.approx(3 * 0.012, rel=0.1))

    def test_a_providers_measured_boots_replace_the_usual_one(self, tmp_path):
        store, rows = open_store(str(tmp_path / "store")), [row("L40S", 1, provider="lambda"), row("L40S", 2)]
        write_run(store)
        result = plan(tmp_path, rows, settings=COMMAND, store=store)
        assert [estimate.candidate.setup_hours * 3600 for estimate in result.ranked] == pytest.approx(
            [SETUP_S - 40, 300]
        )
        assert result.ranked[0].boot_s == pytest.approx(SETUP_S - 40)
        assert "45 s to boot" in str(explain(result, replace(result.ranked[0], boot_s=45)))

        state = load_state(store, "run")
        reused = tuple(machine.replace(requested_at=machine.requested_at - 600) for machine in state.machines)
        assert not median_boot_s([state.replace(machines=reused)])


class TestInputs:
    def test_the_recipe_narrows_the_offers(self, tmp_path):
        rows = [row("L40S", 1), row("L40S", 2, count=2), row("H100", 3, provider="nebius", region='"Norway, NO, EU"')]
        assert gpus(plan(tmp_path, rows, "compute.regions=NO")) == ["H100"]
        assert gpus(plan(tmp_path, rows, "compute.providers=verda", "compute.gpus=l40s:2,H100")) == ["L40S"]
        assert "There are nebius, verda" in plan(tmp_path, rows, "compute.providers=aws").problem
        assert "There are H100:1, L40S:1, L40S:2" in plan(tmp_path, rows, "compute.gpus=L40S:4").problem
        assert "offered only on-demand" in plan(tmp_path, rows, "compute.market=spot").problem
        with pytest.raises(InputError, match="Did you mean L40S"):
            plan(tmp_path, rows, "compute.gpus=L40SS")

    def test_a_command_gets_one_gpu_of_the_kind_that_it_names(self, tmp_path):
        rows = [row("L40S", 0.1, count=2), row("L40S", 1), row("GH200", 2)]
        candidates = plan(tmp_path, rows, "compute.gpus=L40S,GH200", settings=COMMAND).options
        assert [(candidate.offer.usd_per_hour, candidate.work_hours) for candidate in candidates] == [(1, 3), (2, 3)]
        with pytest.raises(InputError, match=r"Set compute\.hours"):
            plan(tmp_path, rows, "compute.hours=null", settings=COMMAND)

    def test_extreme_lengths_plan_or_are_refused(self, tmp_path):
        rows = [row("L40S", 1, 0.3)]
        for hours in ("1e-300", "1e5"):
            assert plan(tmp_path, rows, f"compute.hours={hours}", settings=COMMAND).default_budget_usd >= 5
        assert plan(tmp_path, rows, "train.steps=1e9", "train.batch_size=1e9").options
        assert plan(tmp_path, rows, "data.seq_len=1e9", "method=pretrain", "extend_context=1e9").problem
        for settings, length in ((COMMAND, "compute.hours=1e300"), (LLAMA, "train.epochs=1e300")):
            with pytest.raises(InputError, match=length.partition("=")[0]):
                plan(tmp_path, rows, length, settings=settings)

    def test_epochs_count_the_data_that_is_at_hand(self, tmp_path, tiny_recipe):
        prices = write(tmp_path, [row("L4", 1)])[1]
        once, thrice = (planner.plan(load_recipe(tiny_recipe, [f"train.epochs={n}"]), prices=prices) for n in (1, 3))
        assert once.job.steps == -(-once.job.data.sequences // 4)
        assert thrice.job.steps > 2 * once.job.steps
        assert not once.notes

    def test_a_missing_data_file_is_named(self, tmp_path):
        (tmp_path / "rows.jsonl").touch()
        (note,) = plan(tmp_path, [row("L40S", 1)], f"data.path={tmp_path / 'row.jsonl'}").notes
        assert note.endswith("row.jsonl: no such data file or folder. Did you mean rows.jsonl?")

    def test_held_out_rows_do_not_make_a_step_cheaper(self, tmp_path):
        counts = {"rows": 1, "tokens": 700 * 2048, "trained_tokens": 700 * 2048, "skipped": 0, "truncated": 0}
        info = DataInfo(fingerprint="f", sequences=700, eval_sequences=0, seq_len=2048, **counts)
        whole, split = (
            plan(tmp_path, [row("L40S", 1)], data=data).options[0] for data in (info, info.replace(eval_sequences=300))
        )
        assert split.tokens_per_second == whole.tokens_per_second
        assert split.work_hours == pytest.approx(whole.work_hours * (1 + 11 * 300 / 32 / 3 / 500), rel=1e-3)

    @pytest.mark.parametrize(
        ("content", "message"), [(None, "no config.json"), ("{", "not valid JSON"), ("[]", "object")]
    )
    def test_a_bad_model_folder_is_refused(self, tmp_path, content, message):
        (tmp_path / "model").mkdir()
        if content:
            (tmp_path / "model" / "config.json").write_text(content)
        with pytest.raises(InputError, match=message):
            plan(tmp_path, [row("L4", 1)], f"model={tmp_path / 'model'}")

    def test_an_unfamiliar_architecture_is_announced(self, tmp_path):
        (tmp_path / "config.json").write_text(json.dumps(builtin_config(LLAMA["model"]) | {"model_type": "arcee"}))
        assert "no exact formula for arcee" in plan(tmp_path, [row("L40S", 1)], f"model={tmp_path}").notes[0]


class TestPrices:
    @pytest.mark.parametrize("path", sorted(RECIPES.glob("*.yaml")), ids=lambda path: path.stem)
    def test_shipped_recipes_plan_with_no_account_within_their_budgets(self, path):
        result = planner.plan(load_recipe(path))
        assert result.options, result.problem
        assert result.reference
        assert "nothing is rented at them" in result.notes[0]

    def test_nothing_is_rented_without_an_account(self, tmp_path, monkeypatch):
        recipe = load_recipe(write(tmp_path, [])[0])
        with pytest.raises(OrchError, match="No cloud provider is set up"):
            planner.plan(recipe, to_rent=True)
        set_up_accounts(monkeypatch, "lambda")
        result = plan(tmp_path, [row("L40S", 0.1), row("A100", 2, provider="lambda")], to_rent=True)
        assert [candidate.offer.provider for candidate in result.candidates] == ["lambda"]

    def test_a_stale_or_missing_catalog_is_named(self, tmp_path, monkeypatch):
        recipe, offer = (
            load_recipe(write(tmp_path, [])[0]),
            Offer(provider="aws", gpu="L40S", gpu_count=1, usd_per_hour=2),
        )
        set_up_accounts(monkeypatch, "aws", "gcp")
        monkeypatch.setattr(catalog, "list_offers", lambda providers: catalog.PriceList([offer], ["gcp is missing"]))
        result = planner.plan(recipe, to_rent=True)
        assert (result.options[0].offer.key, result.notes) == (offer.key, ["gcp is missing"])
        monkeypatch.setattr(catalog, "list_offers", lambda providers: catalog.PriceList([], ["gcp is missing"]))
        assert planner.plan(recipe).reference
        with pytest.raises(OrchError, match="gcp is missing"):
            planner.plan(recipe, to_rent=True)
