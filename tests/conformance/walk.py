"""Take one architecture through everything that a user does with it, with the real launch, trainer and export.

An attempt that is to die is a fork of this process, which saves importing torch again. It gets a real SIGKILL.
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
from torch.nn.functional import cross_entropy
from transformers.pytorch_utils import Conv1D

from orchestrator.checkpoints.catalog import list_checkpoints
from orchestrator.checkpoints.outputs import get_output
from orchestrator.data.prepared.reader import PackedData
from orchestrator.launch.create import create_run
from orchestrator.launch.options import LaunchOptions
from orchestrator.launch.prepare import prepare_launch
from orchestrator.models.weights import WeightFiles
from orchestrator.planning import planner
from orchestrator.planning.performance.activations import LayerMemory
from orchestrator.recipe.load import load_recipe
from orchestrator.runs.records.layout import AttemptKeys, attempt_id
from orchestrator.runs.records.messages import AttemptSpec
from tests.planning.kit import HEADER, row
from tests.tiny import write_tiny_recipe
from tests.trainers.train.parts import base_in
from trainers.export import check
from trainers.export.run_folders import export_checkpoint
from trainers.session.link import Assignment, Link
from trainers.session.session import Session
from trainers.train.batches import unpack
from trainers.train.loop import train
from trainers.train.modeling.quantised import load_in_4_bits
from trainers.train.modeling.stored_weights import distinct_tensors

STEPS, SAVED_STEP, KILLED_STEP = 6, 3, 5
SETTINGS = (
    *(f"train.steps={STEPS}", f"checkpoint.every_steps={SAVED_STEP}", "train.batch_size=1", "data.seq_len=80"),
    *("data.eval_fraction=0.04", "train.weight_decay=0.1", "train.schedule=constant"),
)


class Recorder(Link):
    """Writes down what a worker would be told, and pulls the plug."""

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
    try:
        with Session(assignment, link) as session:
            train(session)
    except SystemExit as ending:
        return ending.code
    return 0


class Run:
    def __init__(self, model, folder, *sets, smoke=False):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.model, self._attempts = folder, model, 0
        recipe = load_recipe(write_tiny_recipe(folder, model), [*SETTINGS, *sets])
        self.launch_plan = prepare_launch(
            recipe, LaunchOptions(store=str(folder / "store"), provider="local", smoke=smoke)
        )
        self.spec, self.store = create_run(self.launch_plan), self.launch_plan.store

    def attempt(self, kill_at=None):
        """Returns the metrics by step."""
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
            code = _train(assignment, Recorder(reports, None))
        elif child := os.fork():
            code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        else:
            try:
                _train(assignment, Recorder(reports, kill_at))
            finally:
                os._exit(1)
        told, metrics = list(map(json.loads, reports.read_text().splitlines())), {}
        assert code == (-signal.SIGKILL if kill_at else 0), (
            told[-1]["outcome"]["message"].strip().splitlines()[-1] if told else code
        )
        for report in told:
            metrics.setdefault(report["step"], {}).update(report["values"])
        return metrics

    def through_a_kill(self):
        """The steps that are done twice must give the same bits. Returns the held-out loss."""
        killed, resumed = self.attempt(KILLED_STEP), self.attempt()
        assert min(filter(None, resumed)) > 1
        for step in filter(None, killed.keys() & resumed.keys()):
            assert [killed[step][key] - resumed[step][key] for key in ("loss", "grad_norm")] == [0, 0], (
                "Not the same bits."
            )
        return resumed[STEPS]["eval_loss"]

    def delivered(self):
        if not (folder := self.folder / "delivered").exists():
            get_output(self.store, self.keys, folder, pytest.fail)
        return folder

    def converted(self, *, merge=False):
        last, folder = list_checkpoints(self.store, self.spec.name)[-1], self.folder / f"converted-{merge}"
        self.covered = export_checkpoint(self.store, self.spec, last, folder, merge=merge)
        return folder

    @torch.no_grad()
    def held_out_loss(self, model):
        """By the model's own code, one example at a time."""
        info, total, count = self.spec.data, 0.0, 0
        for sequence in PackedData(self.store, info, self.folder / "data").eval(0, info.eval_sequences):
            for tokens, trained in (map(torch.from_numpy, example) for example in unpack(sequence)):
                logits = (
                    model.eval()(input_ids=tokens[None].long().to(model.device), use_cache=False).logits[0, :-1].cpu()
                )
                total += cross_entropy(
                    logits[trained[1:]].float(), tokens[1:][trained[1:]].long(), reduction="sum"
                ).item()
                count += int(trained[1:].sum())
        return total / count


def load_plainly(folder, like=None, **options):
    """In the class that the config.json in `like` names."""
    (name,) = json.loads((Path(like or folder) / "config.json").read_text())["architectures"]
    model, report = getattr(transformers, name).from_pretrained(folder, output_loading_info=True, **options)
    assert not report["missing_keys"]
    return model


as_if_large = mock.patch.object(check, "CHECKED_BYTES", 1)  # The export's own check then runs only the first layer.


def plan(model, folder):
    folder.mkdir()
    (folder / "prices.csv").write_text(f"{HEADER}\n{row('L40S', 1)}\n")
    found = planner.plan(load_recipe(write_tiny_recipe(folder, model), ["method=full"]), prices=folder / "prices.csv")
    assert found.ranked, found.problem
    planned, real = found.job.work.model, sum(map(torch.numel, distinct_tensors(load_plainly(model)).values()))
    assert 0.95 < planned.params / real < 1.25, f"{planned.params:,} parameters are planned, and it has {real:,}."
    if not planned.family:
        work = replace(found.job.work, seq_len=64)
        estimated = sum(count * LayerMemory(work, layer, 4, 4).kept for layer, count in planned.kinds) * 64
        assert estimated > _kept_for_backward(load_plainly(model).train(), 64), "The estimate is not safe."


def _kept_for_backward(model, tokens):
    weights, kept = {each.untyped_storage().data_ptr() for each in (*model.parameters(), *model.buffers())}, {}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        output = model(input_ids=torch.arange(10, 10 + tokens)[None], use_cache=False)
    assert output.logits.requires_grad
    return sum(size for place, size in kept.items() if place not in weights)


def smoke(model, folder):
    Run(model, folder, smoke=True).through_a_kill()


@as_if_large
def lora(model, folder):
    run = Run(model, folder, "method=lora")
    trained = pytest.approx(run.through_a_kill(), rel=2e-5)
    assert run.held_out_loss(load_plainly(model)) != trained, "The adapter has learnt nothing."
    assert run.held_out_loss(PeftModel.from_pretrained(load_plainly(model), run.delivered())) == trained
    merged = run.converted(merge=True)
    assert run.held_out_loss(load_plainly(merged, like=model)) == trained
    assert_same_names(merged, model)
    assert (run.converted() / "SHA256SUMS").read_text() == (run.delivered() / "SHA256SUMS").read_text()


@as_if_large
def full(model, folder):
    run = Run(model, folder, "method=full", "train.learning_rate=1e-3")
    trained = pytest.approx(run.through_a_kill(), rel=2e-5)
    exported = run.delivered()
    assert run.held_out_loss(load_plainly(exported, like=model)) == trained
    assert_same_names(exported, model)


def qlora(model, folder):
    """On the base with the same weights rounded to nf4."""
    run = Run(model, folder, "method=qlora")
    trained = pytest.approx(run.attempt()[STEPS]["eval_loss"], rel=2e-4)
    base, rounded = replace(base_in(model), setup=run.spec.setup), load_plainly(model)
    narrow = load_in_4_bits(base, torch.float32, torch.device("cpu"), {}, shardable=False).state_dict()
    for name, weight in rounded.named_parameters():
        if narrow[name].dtype == torch.uint8:
            matrix = (
                weight.data.T if isinstance(rounded.get_submodule(name.rpartition(".")[0]), Conv1D) else weight.data
            )
            matrix.copy_(
                dequantize_4bit(*quantize_4bit(matrix.contiguous(), compress_statistics=True, quant_type="nf4"))
            )
    assert torch.uint8 in {each.dtype for each in narrow.values()}
    assert run.held_out_loss(PeftModel.from_pretrained(rounded, run.delivered())) == trained


def assert_same_names(exported, base):
    assert sorted(WeightFiles(str(exported), None).names()) == sorted(WeightFiles(str(base), None).names())


STAGES = {stage.__name__: stage for stage in (plan, smoke, lora, full, qlora)}
