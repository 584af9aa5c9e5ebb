"""Tests what is committed of a checkpoint folder as different libraries write it. Each test acts as the script."""

import json
import os
import pickle
import shutil
import time
import zipfile

import psutil
import pytest

from orchestrator.checkpoints.catalog import list_checkpoints
from orchestrator.recipe.schema import Recipe
from orchestrator.runs.records.layout import attempt_id
from orchestrator.runs.records.messages import AttemptSpec
from orchestrator.runs.records.spec import RunSpec
from orchestrator.storage.open import open_store
from tests.trainers.worker.harness import LOCAL, RUN
from trainers.worker.nodes import Nodes
from trainers.worker.preparation import WorkerContext
from trainers.worker.progress import Progress
from trainers.worker.scratch import Scratch
from trainers.worker.script_checkpoints import checkpointer as checkpointer_module
from trainers.worker.script_checkpoints.names import number_in


class Attempt:
    """Holds one attempt's `ScriptCheckpointer`, and writes to its checkpoint folder as a script would."""

    def __init__(self, folder, clock, number=1, **rules):
        recipe = Recipe(name=RUN, command="true", checkpoint={"keep": 99, **rules})
        spec = RunSpec(recipe=recipe, created_at=0, orch_version="")
        attempt = AttemptSpec(id=attempt_id(number, "aa"), machine="", candidate=LOCAL, ranks=1, heartbeat_s=1)
        self._folder, self._clock, self.scratch = folder, clock, Scratch(folder.resolve() / f"scratch-{number}")
        self.store, self.root = open_store(str(folder / "store")), self.scratch.checkpoints
        self.progress = Progress(lambda *row: None, lambda text: None)
        self.checkpointer = checkpointer_module.ScriptCheckpointer(
            WorkerContext(self.store, spec, attempt, Nodes(), self.scratch), self.progress
        )
        self.checkpointer.restore()

    def write(self, *names, text="state"):
        """Writes these files. A name with one of torch's suffixes gets a zip file, as torch would write."""
        for name in names:
            path = self.root / name
            path.parent.mkdir(parents=True, exist_ok=True)
            time.sleep(0.005)  # File times are coarse.
            if path.suffix in (".pt", ".ckpt", ".bin"):
                with zipfile.ZipFile(path, "w") as file:
                    file.writestr("data.pkl", text)
            else:
                path.write_text("{}" if path.suffix == ".json" and text == "state" else text)

    def steps_after(self, seconds):
        """Lets the script idle for `seconds`, and returns the steps that are then committed."""
        for tick_s in (0.15, seconds, 0.15, 0.15):
            self._clock.now += tick_s
            self.checkpointer.poll(lambda: [psutil.Process()])
            self.checkpointer._uploader.wait()
        return self.steps()

    def steps_after_exit(self, *, clean):
        """Ends the script, and returns the steps that are then committed."""
        self.checkpointer.finish(None, clean_exit=clean)
        return self.steps()

    def steps(self):
        return [manifest.step for manifest in list_checkpoints(self.store, RUN)]

    def successor(self):
        """Returns the next attempt, which has restored the latest checkpoint."""
        return Attempt(self._folder, self._clock, 2)

    def files(self):
        return sorted(path.relative_to(self.root).as_posix() for path in self.root.rglob("*") if not path.is_dir())


class Clock:
    now = 1000.0

    def monotonic(self):
        return self.now

    thread_time = monotonic


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(checkpointer_module, "time", clock := Clock())
    return clock


@pytest.fixture
def script(tmp_path, clock):
    return Attempt(tmp_path, clock)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("checkpoint-500", 500),
        ("epoch=3-step=1200-val_loss=0.25.ckpt", 1200),
        ("global_step80", 80),
        ("iter_0001000", 1000),
        ("000700", 700),
        ("checkpoint-00001-of-00002.safetensors", None),
        ("rng_state_1.pth", None),
        ("version_0", None),
        ("gpt2.pt", None),
    ],
)
def test_only_a_count_of_progress_is_a_checkpoints_number(name, value):
    assert getattr(number_in(name), "value", None) == value


@pytest.mark.parametrize("partial", ["tmp-step-2", "step-2.partial", ".step-2", "staging", "../outside"])
def test_a_folder_counts_once_it_is_renamed_into_place(script, partial):
    script.write(f"{partial}/weights")
    assert script.steps_after(999) == []
    (script.root / partial).rename(script.root / "step-2")
    assert script.steps_after_exit(clean=False) == [2]
    assert script.successor().files() == ["step-2/weights"]


@pytest.mark.parametrize("marker", ["step-{}/DONE", "step-{}/.complete", "step-{}/_SUCCESS", "step-{}.done"])
def test_after_one_marker_a_folder_without_it_is_never_committed(script, marker):
    script.write("step-1/weights", marker.format(1), "step-2/weights")
    assert script.steps_after(0) == script.steps_after(999) == script.steps_after_exit(clean=False) == [1]
    successor = script.successor()
    successor.write("step-2/weights")
    assert successor.steps_after(999) == successor.steps_after_exit(clean=True) == [1]


def test_a_marker_that_the_recipe_names_is_required_from_the_first_save(tmp_path, clock):
    script = Attempt(tmp_path, clock, marker="meta.json")
    script.write("step-1/weights", "step-1/DONE")
    assert script.steps_after(999) == []
    script.write("step-1/meta.json")
    assert script.steps_after(0) == [1]


def test_the_marker_of_the_save_before_proves_nothing(script):
    script.write("state/a", "state/b", "state/DONE", text="1")
    assert script.steps_after(0) == [1]
    script.write("state/a", text="2")
    assert script.steps_after(999) == script.steps_after_exit(clean=False) == [1]
    assert (script.successor().root / "state" / "a").read_text() == "1"


def test_a_folder_that_is_being_deleted_or_swapped_is_no_checkpoint(script):
    script.write("tmp/a", "tmp/b", "notes.txt")
    (script.root / "tmp").rename(script.root / "latest")
    assert script.steps_after(2) == [1]
    (script.root / "latest" / "a").unlink()
    assert script.steps_after(999) == [1]
    shutil.rmtree(script.root / "latest")
    script.write("notes.txt", text="changed")
    assert script.steps_after(2) == script.steps_after_exit(clean=False) == [1]


def test_a_trainer_or_axolotl_checkpoint_counts_once_its_state_file_is_written(script):
    script.write("config.json", "tokenizer.json", "README.md", "runs/Dec25/events.out.tfevents.1.host")
    assert script.steps_after(999) == []
    for step in (10, 20, 30):
        script.write(*(f"checkpoint-{step}/{name}" for name in ("weights", "training_args.bin", "optimizer.pt")))
        assert step not in script.steps_after(999)
        state = json.dumps({"best_model_checkpoint": "/elsewhere/checkpoint-10"})
        script.write(f"checkpoint-{step}/trainer_state.json", text=state)
        assert script.steps_after(0)[-1] == step
    successor = script.successor()
    tops = {"checkpoint-10", "checkpoint-30", "config.json", "tokenizer.json", "README.md", "runs"}
    assert {name.partition("/")[0] for name in successor.files()} == tops
    assert (successor.progress.heartbeat.from_step, successor.steps_after(999)) == (30, [10, 20, 30])


def test_a_lightning_checkpoint_counts_only_when_all_its_files_are_complete(script):
    folder = "lightning_logs/version_0/checkpoints"
    script.write("lightning_logs/version_0/hparams.yaml", f"{folder}/epoch=0-step=5.ckpt", f"{folder}/last.ckpt")
    assert script.steps_after(0) == [5]
    script.write(f"{folder}/epoch=1-step=10.ckpt")
    (script.root / folder / "epoch=0-step=5.ckpt").unlink()
    os.truncate(script.root / folder / "last.ckpt", 30)
    assert script.steps_after(999) == [5]
    script.write(f"{folder}/last.ckpt", text="ten")
    assert script.steps_after(0) == [5, 10]
    assert [name.rpartition("/")[2] for name in script.successor().files()] == [
        "epoch=1-step=10.ckpt",
        "last.ckpt",
        "hparams.yaml",
    ]


def test_deepspeeds_pointer_and_a_link_keep_what_they_point_to(script):
    for step in (1, 2, 3):
        script.write(f"global_step{step}/model.pt")
    script.write("latest", text="global_step2")
    (script.root / "best").symlink_to(script.root / "global_step1")
    assert script.steps_after_exit(clean=True) == [3]
    successor = script.successor()
    assert sorted(os.listdir(successor.root)) == ["best", "global_step1", "global_step2", "global_step3", "latest"]
    assert os.readlink(successor.root / "best") == "global_step1"


def test_a_plain_folder_counts_after_a_pause_or_once_the_script_has_moved_on(script):
    script.write("step-1/weights")
    assert script.steps_after(5) == []
    assert script.steps_after(30) == [1]
    script.write("step-2/weights", "step-3/weights")
    assert script.steps_after(0) == script.steps_after_exit(clean=False) == [1, 2]
    time.sleep(0.01)
    script.scratch.metrics_file.write_text('{"step": 3}\n')
    assert script.steps_after(0) == [1, 2, 3]


def test_files_that_are_overwritten_are_committed_together_and_only_when_closed(script):
    script.write("model.pt", text="1")
    assert script.steps_after(0) == []
    with (script.root / "optimizer.state").open("w") as file:
        file.write("1")
        file.flush()
        assert script.steps_after(999) == []
    assert script.steps_after(0) == [1]
    script.write("model.pt", text="2")
    assert script.steps_after(0) == script.steps_after_exit(clean=False) == [1]


def test_a_file_that_a_kill_cut_short_is_not_committed(script):
    script.write("state.pt", text="1")
    assert script.steps_after(2) == [1]
    script.write("state.pt", text="2")
    assert script.steps_after(0) == [1, 2]
    script.write("state.pt", text="3")
    os.truncate(script.root / "state.pt", 40)
    assert script.steps_after(999) == script.steps_after_exit(clean=False) == [1, 2]


def test_a_script_that_has_saved_nothing_is_warned_after_some_minutes(script):
    script.write("train.log")
    script.steps_after(60)
    assert script.progress.heartbeat.warnings == ()
    script.steps_after(300)
    assert "lose everything" in script.progress.heartbeat.warnings[0]


def torch_file(path, state):
    with zipfile.ZipFile(path, "w") as file:
        file.writestr("archive/data.pkl", pickle.dumps(state, protocol=2))


@pytest.mark.parametrize(
    "state",
    [
        {"callbacks": {"one": {"best_model_path": ""}, "two": {"best_model_path": "/else/epoch=1-step=20.ckpt"}}},
        {"best_loss": 30, "best_epoch": 1},
        {"best_step": 20, "kth_best_model_path": "epoch=2-step=30.ckpt"},
    ],
)
def test_the_save_that_a_script_calls_its_best_comes_back_with_the_latest(script, state):
    script.write("epoch=0-step=10.ckpt", "epoch=1-step=20.ckpt", "epoch=2-step=30.ckpt")
    torch_file(script.root / "epoch=3-step=40.ckpt", state)
    assert script.steps_after(2) == [40]
    assert script.successor().files() == ["epoch=1-step=20.ckpt", "epoch=3-step=40.ckpt"]


@pytest.mark.parametrize(
    ("pointer", "text"), [("best.txt", "step-20.pt"), ("state.json", '{"best_step": 20}'), ("best-step-20.pt", "")]
)
def test_a_best_save_is_known_by_its_name_or_by_a_pointer(script, pointer, text):
    script.write(pointer, text=text)
    script.write("step-10.pt", "step-25.pt" if "20.pt" in pointer else "step-20.pt", "step-30.pt")
    assert script.steps_after(2)[-1] == 30
    assert set(script.successor().files()) == {pointer, "step-30.pt", *["step-20.pt"] * bool(text)}


def test_the_checkpoint_with_the_lowest_reported_loss_is_kept_across_attempts(tmp_path, clock):
    script = Attempt(tmp_path, clock, keep=1)
    for step, loss in enumerate([0.9, 0.1, 0.5, 0.6, 0.7], 1):
        script = Attempt(tmp_path, clock, 2, keep=1) if step == 4 else script
        script.progress.apply_metrics_line(json.dumps({"step": step, "eval_loss": loss}).encode())
        script.write(f"step-{step}.pt")
        script.steps_after(2)
    assert script.steps() == [2, 5]


def test_a_save_with_no_step_in_its_name_has_the_loss_that_was_reported_as_it_was_written(tmp_path, clock):
    script = Attempt(tmp_path, clock, keep=1)
    for step, loss in [(10, 0.9), (20, 0.1), (30, 0.5), (40, 0.6)]:
        script.progress.apply_metrics_line(json.dumps({"step": step, "eval_loss": loss}).encode())
        script.write("last.pt", text=str(step))
        script.progress.apply_metrics_line(json.dumps({"step": step + 1}).encode())
        script.steps_after(2)
    assert script.steps() == [21, 41]
