"""Provides the conformance stages, which take one architecture through the real planner, launch, trainer and export.

An attempt that will be killed runs in a fork of this process, which saves importing torch again. It gets a real
SIGKILL.
"""

import json
import os
import signal
import threading
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from peft import PeftModel
from safetensors.torch import load_file
from torch.nn.functional import cross_entropy
from transformers.pytorch_utils import Conv1D

from orchestrator.checkpoints.catalog import list_checkpoints
from orchestrator.checkpoints.outputs import get_output
from orchestrator.data.prepared.reader import PackedData
from orchestrator.defaults.model import model_facts
from orchestrator.launch.create import create_run
from orchestrator.launch.options import LaunchOptions
from orchestrator.launch.prepare import prepare_launch
from orchestrator.models.images import LAYOUTS
from orchestrator.models.weights import WeightFiles
from orchestrator.planning import planner
from orchestrator.planning.performance.activations import LayerMemory
from orchestrator.recipe.load import load_recipe
from orchestrator.recipe.schema import Recipe
from orchestrator.runs.records.layout import AttemptKeys, attempt_id
from orchestrator.runs.records.messages import AttemptSpec
from tests import vision
from tests.planning.builders import HEADER, row
from tests.tiny import write_tiny_recipe
from tests.trainers.train.builders import base_in
from trainers.export import check
from trainers.export.run_folders import export_checkpoint
from trainers.session.link import Assignment, Link
from trainers.session.session import Session
from trainers.train.batches import examples_of, unpack
from trainers.train.loop import train
from trainers.train.modeling.quantised import load_in_4_bits
from trainers.train.modeling.stored_weights import distinct_tensors

VARIANT_FILE = "variant"  # The runner writes the name of the architecture here, in its model's folder.
STEPS, SAVED_STEP, KILLED_STEP = 6, 3, 5
SETTINGS = (
    *(f"train.steps={STEPS}", f"checkpoint.every_steps={SAVED_STEP}", "train.batch_size=1", "data.seq_len=80"),
    *("data.eval_fraction=0.04", "train.weight_decay=0.1", "train.schedule=constant"),
)


class RecordingLink(Link):
    """Appends the trainer's reports to a file, and kills this process at step `kill_at` once a checkpoint is saved."""

    def __init__(self, path, kill_at):
        self._path, self._kill_at, self._saved = path, kill_at, threading.Event()

    def send(self, report):
        if report.values or report.outcome:
            with self._path.open("a") as file:
                print(report.model_dump_json(), file=file)
        if report.status.get("checkpoint_step"):
            self._saved.set()
        if self._kill_at and report.step == self._kill_at:
            self._saved.wait(60)
            os.kill(os.getpid(), signal.SIGKILL)


def _train(assignment, link):
    """Runs the trainer in this process, and returns its exit code."""
    try:
        with Session(assignment, link) as session:
            train(session)
    except SystemExit as ending:
        return ending.code
    return 0


class InProcessRun:
    """Creates a tiny run in a folder store, and runs its attempts without a supervisor or a worker."""

    def __init__(self, model, folder, *sets, smoke=False):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.model, self._attempts = folder, model, 0
        recipe = load_recipe(write_tiny_recipe(folder, model), [*SETTINGS, *sets])
        self.launch_plan = prepare_launch(
            recipe, LaunchOptions(store=str(folder / "store"), provider="local", smoke=smoke)
        )
        self.spec, self.store = create_run(self.launch_plan), self.launch_plan.store

    def attempt(self, kill_at=None):
        """Runs the next attempt, and returns its metrics by step."""
        self._attempts += 1
        self.keys = AttemptKeys(self.spec.name, attempt_id(self._attempts, "abcdef"))
        attempt = AttemptSpec(
            id=self.keys.attempt, machine="m", candidate=self.spec.candidates[0], ranks=1, heartbeat_s=1
        )
        scratch = self.folder / self.keys.attempt
        scratch.mkdir()
        (reports := scratch / "reports").touch()
        assignment = Assignment(store_url=self.store.url, spec=self.spec, attempt=attempt, scratch=scratch)
        if not kill_at:
            code = _train(assignment, RecordingLink(reports, None))
        elif child := os.fork():
            code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        else:
            try:
                _train(assignment, RecordingLink(reports, kill_at))
            finally:
                os._exit(1)
        recorded, metrics = list(map(json.loads, reports.read_text().splitlines())), {}
        assert code == (-signal.SIGKILL if kill_at else 0), (
            recorded[-1]["outcome"]["message"].strip().splitlines()[-1] if recorded else code
        )
        for report in recorded:
            metrics.setdefault(report["step"], {}).update(report["values"])
        return metrics

    def train_through_a_kill(self):
        """Kills one attempt, finishes the run in a second, and returns the held-out loss.

        The steps that both attempts run must give the same bits.
        """
        killed, resumed = self.attempt(KILLED_STEP), self.attempt()
        assert min(filter(None, resumed)) > 1
        for step in filter(None, killed.keys() & resumed.keys()):
            assert [killed[step][key] - resumed[step][key] for key in ("loss", "grad_norm")] == [0, 0], (
                "Not the same bits."
            )
        return resumed[STEPS]["eval_loss"]

    def download_output(self):
        """Downloads the output of the latest attempt, and returns its folder."""
        if not (folder := self.folder / "delivered").exists():
            get_output(self.store, self.keys, folder, pytest.fail)
        return folder

    def export_last_checkpoint(self, *, merge=False):
        """Exports the last checkpoint, and returns the folder of the export."""
        last, folder = list_checkpoints(self.store, self.spec.name)[-1], self.folder / f"converted-{merge}"
        self.check_summary = export_checkpoint(self.store, self.spec, last, folder, merge=merge)
        return folder

    @torch.no_grad()
    def held_out_loss(self, model):
        """Returns the loss on the held-out data as the model's own code computes it, one example at a time."""
        info, total, count = self.spec.data, 0.0, 0
        for sequence in PackedData(self.store, info, self.folder / "data").eval(0, info.eval_sequences):
            for tokens, trained in (map(torch.from_numpy, example[:2]) for example in unpack(sequence)):
                logits = (
                    model.eval()(input_ids=tokens[None].long().to(model.device), use_cache=False).logits[0, :-1].cpu()
                )
                total += cross_entropy(
                    logits[trained[1:]].float(), tokens[1:][trained[1:]].long(), reduction="sum"
                ).item()
                count += int(trained[1:].sum())
        return total / count


def load_with_transformers(folder, like=None, **options):
    """Loads the model without orch, in the class named by the config.json in `like`, or else in `folder`."""
    (name,) = json.loads((Path(like or folder) / "config.json").read_text())["architectures"]
    model, report = getattr(transformers, name).from_pretrained(folder, output_loading_info=True, **options)
    assert not report["missing_keys"]
    return model


# This decorator makes every model count as large, so that the export's own check runs only the first layer.
check_first_layer_only = mock.patch.object(check, "CHECKED_BYTES", 1)


def plan(model, folder):
    """Checks the planner's parameter count, and that its estimate of activation memory is not too low."""
    folder.mkdir()
    (folder / "prices.csv").write_text(f"{HEADER}\n{row('L40S', 1)}\n")
    result = planner.plan(load_recipe(write_tiny_recipe(folder, model), ["method=full"]), prices=folder / "prices.csv")
    assert result.ranked, result.problem
    planned, real = (
        result.job.work.model,
        sum(map(torch.numel, distinct_tensors(load_with_transformers(model)).values())),
    )
    assert 0.95 < planned.params / real < 1.25, f"{planned.params:,} parameters are planned, and it has {real:,}."
    if not planned.family:
        work = replace(result.job.work, seq_len=64)
        estimated = sum(count * LayerMemory(work, layer, 4, 4).kept for layer, count in planned.kinds) * 64
        assert estimated > _kept_for_backward(load_with_transformers(model).train(), 64), "The estimate is not safe."


def _kept_for_backward(model, tokens):
    """Returns the bytes of activations that a forward pass over `tokens` tokens saves for the backward pass."""
    weights, kept = {weight.untyped_storage().data_ptr() for weight in (*model.parameters(), *model.buffers())}, {}

    def record(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        output = model(input_ids=torch.arange(10, 10 + tokens)[None], use_cache=False)
    assert output.logits.requires_grad
    return sum(size for address, size in kept.items() if address not in weights)


def _adapter_settings(model):
    """Turns dropout off for a mixture, whose experts then get adapters as they do by default."""
    return ["lora.dropout=0"] * model_facts(Recipe(name="x", model=str(model))).has_adaptable_experts


def smoke(model, folder):
    """Checks that a `--smoke` run trains through a kill."""
    InProcessRun(model, folder, smoke=True).train_through_a_kill()


@check_first_layer_only
def lora(model, folder):
    """Checks that a LoRA run trains through a kill, and that its adapter and its merged model give the trained loss."""
    run = InProcessRun(model, folder, "method=lora", *_adapter_settings(model))
    trained_loss = pytest.approx(run.train_through_a_kill(), rel=2e-5)
    assert run.held_out_loss(load_with_transformers(model)) != trained_loss, "The adapter has learnt nothing."
    assert (
        run.held_out_loss(PeftModel.from_pretrained(load_with_transformers(model), run.download_output()))
        == trained_loss
    )
    merged = run.export_last_checkpoint(merge=True)
    assert run.held_out_loss(load_with_transformers(merged, like=model)) == trained_loss
    assert_same_names(merged, model)
    assert (run.export_last_checkpoint() / "SHA256SUMS").read_text() == (
        run.download_output() / "SHA256SUMS"
    ).read_text()


@check_first_layer_only
def full(model, folder):
    """Checks that a full fine-tune trains through a kill, and that its output gives the trained loss."""
    run = InProcessRun(model, folder, "method=full", "train.learning_rate=1e-3")
    trained_loss = pytest.approx(run.train_through_a_kill(), rel=2e-5)
    exported = run.download_output()
    assert run.held_out_loss(load_with_transformers(exported, like=model)) == trained_loss
    assert_same_names(exported, model)


def qlora(model, folder):
    """Checks that a QLoRA adapter gives the trained loss on a base whose weights are rounded to nf4 as in training."""
    run = InProcessRun(model, folder, "method=qlora", *_adapter_settings(model))
    trained_loss = pytest.approx(run.attempt()[STEPS]["eval_loss"], rel=2e-4)
    base, rounded = replace(base_in(model), setup=run.spec.setup), load_with_transformers(model)
    quantised = load_in_4_bits(base, torch.float32, torch.device("cpu"), {}, sharded=False).state_dict()
    for name, weight in rounded.named_parameters():
        if quantised[name].dtype == torch.uint8:
            matrix = (
                weight.data.T if isinstance(rounded.get_submodule(name.rpartition(".")[0]), Conv1D) else weight.data
            )
            matrix.copy_(
                dequantize_4bit(*quantize_4bit(matrix.contiguous(), compress_statistics=True, quant_type="nf4"))
            )
    assert torch.uint8 in {tensor.dtype for tensor in quantised.values()}
    assert run.held_out_loss(PeftModel.from_pretrained(rounded, run.download_output())) == trained_loss


def images(model, folder):
    """Checks that runs on images train through a kill, and that transformers gives their exports the trained loss.

    The exports are read by their own processor. A frozen tower is tried under `full`, and a trained one with adapters.
    """
    if (name := (model / VARIANT_FILE).read_text()).partition("/")[0] not in LAYOUTS:
        return
    base, rows = vision.write_vision_model(name, folder / "base"), vision.write_rows(folder / "rows", 24)
    sets = [f"data.path={folder}/rows/rows.jsonl", "data.seq_len=400", "data.eval_fraction=0.2"]
    sets += ["data.max_image_pixels=6000", "train.batch_size=2", f"train.eval_every_steps={STEPS}"]
    adapters = ["method=lora", "train.freeze_vision_tower=false", *_adapter_settings(base)]
    for more in (["method=full", "train.learning_rate=1e-3"], adapters):
        run = InProcessRun(base, folder / more[0], *sets, *more)
        trained_loss, output = pytest.approx(run.train_through_a_kill(), rel=5e-5), run.download_output()
        if more is adapters:
            assert any("vis" in name for name in load_file(output / "adapter_model.safetensors"))
            merged = load_with_transformers(run.export_last_checkpoint(merge=True), like=base)
            models = [PeftModel.from_pretrained(load_with_transformers(base), output), merged]
        else:
            assert_same_names(output, base)
            models = [load_with_transformers(output, like=base)]
        held_out = examples_of(PackedData(run.store, run.spec.data, run.folder / "data").eval(0, 100))
        assert any(example.images for example in held_out)
        inputs = vision.own_inputs_by_tokens(
            vision.own_processor(output, name.partition("/")[0]), rows, folder / "rows"
        )
        with torch.no_grad():
            assert [float(vision.own_loss(one.eval(), inputs, held_out)) for one in models] == [trained_loss] * len(
                models
            )


def assert_same_names(exported, base):
    assert sorted(WeightFiles(str(exported), None).names()) == sorted(WeightFiles(str(base), None).names())


STAGES = {stage.__name__: stage for stage in (plan, smoke, lora, full, qlora, images)}
