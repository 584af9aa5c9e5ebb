"""Tests whole runs of GRPO and distillation on a tiny model, through kills, notices and failing rewards."""

import json
import shutil
from collections import Counter

import numpy as np
import psutil
import pytest
from safetensors.numpy import load_file, save_file

from orch import list_checkpoints
from orchestrator.evaluation.samples import keeps_samples, read_samples
from orchestrator.runs.streams.metrics import read_other_metrics
from tests.support import orch, orch_json
from tests.trainers.inference import environments
from tests.trainers.train.test_loop import assert_same_run
from trainers.inference import vllm

pytestmark = pytest.mark.slow
PROMPTS = 18  # Three more are held out.
# A random output layer gives small logits, which adapters can steer only at a low temperature.
LEARNING = ["train.steps=30", "grpo.temperature=0.25"]
# The function notes each call, so that a test can tell which prompts were answered. A file beside its notes makes it
# act once at the next call of the step that the file names.
REWARD = """\
import os, pathlib, signal, time

notes = pathlib.Path(os.environ["NOTES"])


def letters(answer, number, **row):
    with (notes / "calls").open("a") as calls:
        print(number, file=calls)
    if (order := notes / f"at-call-{len((notes / 'calls').read_text().split())}").exists():
        what = order.read_text()
        order.unlink()
        if what == "raise":
            raise KeyError("no such thing")
        os.kill(os.getppid(), getattr(signal, what))
        time.sleep(0.5)
    return sum(char.isascii() and char.islower() for char in answer) / 10
"""


@pytest.fixture
def prompts(tmp_path):
    """Writes prompts, and returns the settings that every run here shares."""
    for name, numbers in (("prompts", range(PROMPTS)), ("held-out", range(100, 103))):
        rows = [{"prompt": f"Say {number}.", "number": number} for number in numbers]
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    data = {"path": f"{tmp_path}/prompts.jsonl", "eval_path": f"{tmp_path}/held-out.jsonl"}
    return [f"data={json.dumps(data)}", "train.batch_size=3", "train.steps=6", "train.eval_every_steps=6"]


class GrpoRuns:
    def __init__(self, runs, folder, sets):
        (folder / "rewards.py").write_text(REWARD)
        grpo = {"reward": f"{folder}/rewards.py:letters", "samples": 4, "max_new_tokens": 12}
        self.runs, self.folder, self.sets = runs, folder, [*sets, "objective=grpo", f"grpo={json.dumps(grpo)}"]

    def launch(self, name, *sets, orders=(), **options):
        """`orders` maps steps to what the function does in them. The trial on this computer makes 21 calls first."""
        (notes := self.folder / name).mkdir()
        for step, what in dict(orders).items():
            (notes / f"at-call-{21 + 3 + 12 * (step - 1) + 2}").write_text(what)
        return self.runs.launch(name, *self.sets, f"env.NOTES={notes}", *sets, **options)

    def trained_prompts(self, name):
        numbers = map(int, (self.folder / name / "calls").read_text().split()[21:])
        return [number for number in numbers if number < PROMPTS]

    def metric(self, run, name):
        return read_other_metrics(self.runs.store, run, 10**6, 20)[name][1]

    def assert_same(self, name, reference):
        (exports := self.folder / f"{name}-exports").mkdir()
        assert_same_run(self.runs, name, reference, exports)
        np.testing.assert_array_equal(self.metric(name, "reward"), self.metric(reference, "reward"))


@pytest.fixture
def grpo(runs, prompts, tmp_path):
    return GrpoRuns(runs, tmp_path, prompts)


def test_grpo_keeps_its_bits_and_its_prompts_through_a_kill_and_a_notice_while_sampling(grpo, runs, tmp_path):
    status = grpo.launch("grpo")
    broken = grpo.launch("grpo-broken", orders={4: "SIGTERM"}, options=["--preempt-at", "5"])

    # The notice came in step 4, and step 3 was saved for it although no save was due.
    assert [attempt["from_step"] for attempt in broken["attempts"]] == [0, 3, 4]
    grpo.assert_same("grpo-broken", "grpo")
    assert Counter(grpo.trained_prompts("grpo")) == dict.fromkeys(range(PROMPTS), 4)
    assert status["reward"] == grpo.metric("grpo", "reward")[-1] > 0 < status["answer_tokens"] <= 12
    assert status["eval_loss"] == -grpo.metric("grpo", "eval_reward")[-1]

    shown = " ".join(orch("status", "grpo", "--store", runs.store.url).stdout.split())
    assert all(
        text in shown for text in ("reward 0.", "answers 1", "cut off ", "eval reward", "Step 1: Say", "Step 6: Say")
    )
    assert "loss" not in shown
    orch("report", "grpo", "--out", tmp_path / "report.html", "--store", runs.store.url)
    page = (tmp_path / "report.html").read_text()
    titles = ("Reward", "Sample answers", "Answer length, tokens", "Share of answers cut off")
    assert all(f"<h2>{title}</h2>" in page for title in titles) and "<h2>Loss</h2>" not in page


def test_a_reward_that_raises_names_its_row_and_loses_no_step(grpo, runs, tmp_path):
    status = grpo.launch("grpo-raises", orders={4: "raise"}, code=1)
    assert status["checkpoint_step"] == 3 and len(status["attempts"]) == 1
    for text in ("rewards.py:letters raised", "KeyError: 'no such thing'", 'The row: {"prompt": "Say ', "orch resume"):
        assert text in status["message"]


@pytest.mark.long
@pytest.mark.parametrize(("what", "code"), [("raise", 1), ("SIGTERM", 0)])
def test_a_step_is_saved_if_its_evaluation_is_broken_off(grpo, what, code):
    """The call that would begin step 4 is the second of the evaluation after step 3."""
    status = grpo.launch(f"grpo-eval-{code}", "train.eval_every_steps=3", orders={4: what}, code=code)
    assert (status["checkpoint_step"] if code else status["attempts"][1]["from_step"]) == 3


@pytest.mark.long
def test_the_best_step_is_chosen_afresh_under_another_reward(grpo, runs, tmp_path):
    grpo.launch("grpo-rescaled", "train.eval_every_steps=2", "train.early_stop=9")
    (tmp_path / "rewards.py").write_text("def letters(answer, **row):\n    return len(answer) - 1000\n")
    resume = ["resume", "grpo-rescaled", "--store", runs.store.url, "--set", "train.steps=10"]
    assert "only for a function" in orch(*resume, "--set", "grpo.reward=number", code=2).stderr
    assert "no file" in orch(*resume, "--set", "grpo.reward=typo.py:f", code=2).stderr
    orch(*resume)
    assert all(loss > 900 for _, loss in list_checkpoints(runs.store, "grpo-rescaled")[-1].ranking.lowest)


@pytest.mark.long
def test_a_resume_uploads_the_corrected_function(grpo, runs, tmp_path):
    grpo.launch("grpo-corrected", orders={4: "raise"}, code=1)
    (tmp_path / "rewards.py").write_text("def letters(answer, **row):\n    return 7\n")
    status = orch_json("resume", "grpo-corrected", "--store", runs.store.url)
    assert status["state"] == "succeeded" and grpo.metric("grpo-corrected", "reward")[3:].tolist() == [7] * 3


def test_a_run_with_nothing_to_learn_stops_at_once_and_says_why(runs, tmp_path):
    (tmp_path / "sums.csv").write_text("question,answer\n" + "".join(f"{n} + 1?,{n + 1}\n" for n in range(200)))
    sets = [
        "objective=grpo",
        "grpo={reward: number, samples: 2, max_new_tokens: 4}",
        f"data={{path: {tmp_path}/sums.csv}}",
    ]
    status = runs.launch("grpo-flat", *sets, "train.steps=500", "train.batch_size=32", code=1)
    assert status["step"] == 1 and len(status["attempts"]) == 1
    assert "for 64 of the first 64 prompts, all 2 answers got the same reward" in status["message"]
    assert "cut off at 4 tokens. Raise grpo.max_new_tokens" in status["message"]


@pytest.mark.long
@pytest.mark.parametrize(
    ("method", "precision"), [("lora", "bf16"), ("qlora", "fp32"), ("full", "fp32"), ("full", "bf16")]
)
def test_every_method_learns_and_keeps_its_bits_through_kills(grpo, runs, method, precision, tmp_path):
    name, sets = f"grpo-{method}-{precision}", [f"method={method}", f"train.precision={precision}", *LEARNING]
    grpo.launch(name, *sets)
    status = grpo.launch(f"{name}-killed", *sets, orders={4: "SIGKILL"}, options=["--preempt-at", "9"])
    assert len(status["attempts"]) == 3 and status["eval_loss"] < status["eval_loss_before"]
    grpo.assert_same(f"{name}-killed", name)
    rewards = grpo.metric(name, "reward")
    assert rewards[-5:].mean() > 1.5 * rewards[:5].mean()
    runs.export(name, tmp_path / "whole", *["--merge"] * (method != "full"))
    assert str(tmp_path) not in (tmp_path / "whole/README.md").read_text()


@pytest.mark.long
@pytest.mark.parametrize("sets", [["method=lora"], ["method=full", "train.zero_stage=2"]], ids=["ddp", "zero2"])
def test_several_ranks_share_the_answers_out_and_give_the_rewards_of_one(grpo, sets, request):
    name = f"grpo-{request.node.callspec.id}"
    grpo.launch(f"{name}-1", sets[0])
    grpo.launch(f"{name}-3", *sets, options=["--ranks", "3,2", "--preempt-at", "3"])
    np.testing.assert_allclose(grpo.metric(f"{name}-3", "reward"), grpo.metric(f"{name}-1", "reward"))
    np.testing.assert_allclose(*(grpo.runs.metrics(f"{name}-{ranks}").grad_norm for ranks in (3, 1)), rtol=1e-3)


@pytest.mark.long
def test_a_notice_to_one_rank_stops_all_of_them_at_the_step_before(grpo):
    status = grpo.launch("grpo-notice", orders={4: "SIGTERM"}, options=["--ranks", "2"])
    assert [attempt["from_step"] for attempt in status["attempts"]] == [0, 3]


@pytest.mark.long
def test_a_chain_a_sweep_and_an_evaluation(grpo, runs, tmp_path):
    parent = grpo.launch("grpo-parent", *LEARNING)
    child = grpo.launch(
        "grpo-child", "model=run:grpo-parent", "lora=", f"eval.path={tmp_path}/prompts.jsonl", "eval.max_rows=4"
    )
    assert child["eval_loss_before"] == pytest.approx(parent["eval_loss"])

    scores = orch_json(
        "eval",
        "grpo-parent",
        "--path",
        tmp_path / "held-out.jsonl",
        "--store",
        runs.store.url,
        "--yes",
        env={"NOTES": str(tmp_path)},
    )
    assert scores["tuned"]["reward"] == pytest.approx(-parent["eval_loss"], abs=0.11)
    assert scores["tuned"]["reward"] > scores["base"]["reward"]

    sweep = "sweep={parameters: {train.learning_rate: [1e-9, 0.01]}, steps: 30, early_stop: false}"
    sets = [f"--set={setting}" for setting in (*grpo.sets, f"env.NOTES={tmp_path}", sweep, *LEARNING)]
    result = orch_json("sweep", runs.folder / "counting.yaml", "--provider", "local", "--name", "grpo-sweep", *sets)
    assert result["trials"][0]["values"] == {"train.learning_rate": "0.01"}
    orch("report", "grpo-sweep", "--out", tmp_path / "sweep.html", "--store", runs.store.url)
    assert "Best held-out reward" in (tmp_path / "sweep.html").read_text()


@pytest.mark.long
def test_a_function_gets_its_requirements(grpo, tmp_path):
    import zipfile

    with zipfile.ZipFile(tmp_path / "bonus-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("bonus.py", "VALUE = 5\n")
        wheel.writestr("bonus-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: bonus\nVersion: 1\n")
        wheel.writestr("bonus-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("bonus-1.dist-info/RECORD", "")
    (tmp_path / "requirements.txt").write_text(f"--no-index\n{tmp_path}/bonus-1-py3-none-any.whl\n")
    source = "try:\n    from bonus import VALUE\nexcept ImportError:\n    VALUE = 0\nletters = lambda answer: VALUE\n"
    (tmp_path / "rewards.py").write_text(source)
    assert grpo.launch("grpo-needs", "requirements=requirements.txt", "grpo.min_varied_share=0")["reward"] == 5


@pytest.mark.long
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("method", ["lora", "full"])
def test_vllm_samples_from_each_steps_weights_and_goes_on_after_a_kill(grpo, runs, method, monkeypatch):
    for name, value in (environments.CPU_VARIABLES | {vllm.ENVIRONMENT_VARIABLE: environments.for_cpu()}).items():
        monkeypatch.setenv(name, str(value))
    wide = grpo.folder / "wide"  # vLLM has no kernel for the tiny model's heads.
    config = json.loads((runs.model / "config.json").read_text()) | {"num_attention_heads": 1, "num_key_value_heads": 1}
    shutil.copytree(runs.model, wide)
    weights = load_file(wide / "model.safetensors")
    weights |= {
        name: np.tile(weight, (2, 1)) for name, weight in weights.items() if "k_proj" in name or "v_proj" in name
    }
    save_file(weights, wide / "model.safetensors", {"format": "pt"})
    (wide / "config.json").write_text(json.dumps(config))

    name, sets = f"grpo-vllm-{method}", [f"method={method}", f"model={wide}", "train.sampler=vllm", *LEARNING]
    grpo.launch(name, *sets, options=["--preempt-at", "16"])

    assert "Sampling with transformers" not in orch("logs", name, "--store", runs.store.url).stdout
    rewards = grpo.metric(name, "reward")
    assert rewards[-5:].mean() > 1.5 * rewards[:5].mean()
    # From stale weights, vLLM would give its answers other probabilities than the trained model does.
    np.testing.assert_allclose(grpo.metric(name, "importance"), 1, atol=0.05)
    assert Counter(grpo.trained_prompts(name)) == dict.fromkeys(range(PROMPTS), 4 * 5)
    assert not [
        process for process in psutil.process_iter(["cmdline"]) if str(wide) in " ".join(process.info["cmdline"] or ())
    ]


@pytest.fixture
def distill(prompts):
    return [*prompts, "objective=distill", "distill.max_new_tokens=12", "train.steps=12", "train.learning_rate=0.003"]


def test_distillation_from_a_run_lowers_the_divergence_through_a_kill(runs, distill):
    teacher = runs.unbroken("lora")
    status = runs.launch(
        "distill", "method=full", f"distill.teacher=run:{teacher}", *distill, options=["--preempt-at", "5"]
    )
    assert 0 < status["eval_loss"] < 0.6 * status["eval_loss_before"]
    steps = [stored.step for stored in read_samples(runs.store, "distill", 12, 100)]
    assert steps == list(filter(keeps_samples, range(1, 13))) == [1, 2, 3, 4, 6, 8, 12]


@pytest.mark.long
@pytest.mark.parametrize("kind", ["run:lora", "run:full", "run:full@8", "run:lora@8", "adapter", "folder"])
def test_a_teacher_is_anything_that_a_model_can_be(runs, distill, kind, tmp_path):
    """A student that is its own teacher has no divergence, and one that starts from the base has some."""
    method = "full" if "full" in kind or kind == "folder" else "lora"
    runs.unbroken(method)
    if not kind.startswith("run:"):
        runs.export(method, tmp_path / kind)
    model, name = (
        kind if kind.startswith("run:") else tmp_path / kind,
        f"distill-{kind.replace(':', '-').replace('@', '-')}",
    )
    sets = [f"distill.teacher={model}", *distill, "train.steps=2", "lora="]
    assert runs.launch(f"{name}-itself", f"model={model}", *sets)["eval_loss_before"] == pytest.approx(0, abs=1e-5)
    assert runs.launch(name, *sets)["eval_loss_before"] > 0.01


@pytest.mark.long
def test_distillation_keeps_its_bits_and_its_teacher(runs, distill, tmp_path):
    runs.launch("teacher", "method=full")
    sets = ["distill.teacher=run:teacher", *distill]
    runs.launch("student", *sets, options=["--ranks", "2"])
    runs.launch("student-killed", *sets, options=["--ranks", "2", "--preempt-at", "3,7"])
    assert_same_run(runs, "student-killed", "student", tmp_path)
    orch("delete", "teacher", "--yes", "--store", runs.store.url)
    result = orch("resume", "student", "--set", "train.steps=20", "--store", runs.store.url, code=2)
    assert "starts from teacher" in result.stderr


def test_kto_learns_its_labels_and_keeps_its_bits_through_a_kill(runs, tmp_path):
    rows = [
        {"prompt": f"After {n}?", "completion": "No idea!" if n % 4 else "It is next.", "label": not n % 4}
        for n in range(40)
    ]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    sets = ["objective=kto", f"data.path={tmp_path}/rows.jsonl", "train.learning_rate=0.003"]
    status = runs.launch("kto", *sets)
    runs.launch("kto-killed", *sets, options=["--preempt-at", "5"])
    assert_same_run(runs, "kto-killed", "kto", tmp_path)
    assert status["eval_loss"] < 0.8 * status["eval_loss_before"]


@pytest.mark.long
@pytest.mark.parametrize("loss", ["ipo", "simpo", "orpo"])
def test_each_preference_loss_learns_under_zero3(runs, pairs, loss):
    options = ["--ranks", "3,2", "--preempt-at", "5"]
    status = runs.launch(
        f"dpo-{loss}", *pairs, f"dpo.loss={loss}", "method=full", "train.zero_stage=3", options=options
    )
    assert status["eval_loss"] < 0.9 * status["eval_loss_before"]


@pytest.mark.long
@pytest.mark.parametrize("objective", ["grpo", "distill"])
def test_a_smoke_test_passes(grpo, runs, objective, prompts, tmp_path):
    sets = grpo.sets if objective == "grpo" else [*prompts, "objective=distill", f"distill.teacher={runs.model}"]
    sets = [f"--set={setting}" for setting in (*sets, f"env.NOTES={tmp_path}")]
    status = orch_json("launch", runs.folder / "counting.yaml", "--smoke", *sets, cwd=tmp_path)
    assert [attempt["ended"] for attempt in status["attempts"]] == ["preempted", "succeeded"]
    assert status["eval_loss"] != 0 or objective == "grpo"
