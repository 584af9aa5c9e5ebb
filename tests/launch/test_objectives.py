"""Tests what is checked on this computer before GRPO or distillation rents anything, and what is uploaded."""

import json
import shutil
from contextlib import closing

import pytest

from orchestrator.evaluation.records import Prompt
from orchestrator.evaluation.rewards import Rewards
from orchestrator.experiments.sweep.space import section_of
from orchestrator.launch import rewards
from orchestrator.launch.teacher import check_teacher, check_teacher_context
from orchestrator.launch.uploads import find_uploads
from orchestrator.messages.errors import InputError
from orchestrator.recipe.load import load_recipe, override, read_stored
from orchestrator.scaffold.starter import write_starter


@pytest.fixture
def grpo(tiny_recipe):
    """Returns a function that writes rewards.py, and loads a recipe whose reward is its function `score`."""

    def load(source, *sets):
        (tiny_recipe.parent / "rewards.py").write_text(source)
        return load_recipe(tiny_recipe, ["objective=grpo", "grpo.reward=rewards.py:score", *sets])

    return load


def score(recipe, answer="It is 4.", cut_off=False, **fields):
    with closing(Rewards(recipe, None)) as scorer:
        parts = scorer.score(Prompt(text="2 + 2?", tokens=(), **fields), answer, cut_off=cut_off)
        return parts, scorer.total(parts)


@pytest.mark.parametrize(
    "reward",
    [
        "[number, {rewards.py:score: 0.5}, {reward: exact, weight: 1}]",
        "{Number: 1, 'rewards.py:score': 0.5, exact: 1}",
    ],
)
def test_rewards_are_weighted_and_a_metric_counts_an_unfinished_answer_as_wrong(grpo, reward):
    recipe = grpo("def score(answer):\n    return len(answer)\n", f"grpo.reward={reward}")
    assert score(recipe, reference="4") == ([1, 8, 0], 5)
    assert score(recipe, reference="4", cut_off=True) == ([0, 8, 0], 4)
    assert score(recipe, "<think>4", reference="4")[0] == [0, 8, 0]
    assert score(recipe, "(B)", options=("3", "4"), right_option=1)[0] == [1, 3, 1]
    assert override(recipe, ["train.steps=3"]).grpo == recipe.grpo


@pytest.mark.parametrize(
    "source",
    [
        "def score(answer, **row):\n    return row['original_answer'] + row['a b']",
        "def score(text, answer):\n    return answer + 2",
        "def score(answer, /, **row):\n    print('noise')\n    return row['answer'] + 2",
        "async def score(answer, missing=9):\n    return missing",
        "import sys, numpy\ndef score(answer):\n    return numpy.float32(9) + len(sys.stdin.read())",
    ],
)
def test_a_function_gets_the_columns_that_it_takes(grpo, source):
    assert score(grpo(source), columns={"answer": 7, "a b": 2})[0] == [9]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return answer.split()[0] == 'It'", r"raised an error:\n.*line 3, in score\n.*IndexError.*The answer: ''"),
        ("return float('nan')", "returned nan, and not a finite number"),
        ("return '1'", "returned '1', and not a finite number"),
        ("pass", "returned None"),
        ("re.match('(a+)+$', 'a' * 99 + 'b')", "did not return within 0.5 s.*grpo.reward_timeout_seconds"),
        ("os._exit(3)", "ended its process, with status 3"),
        ("sys.exit()", "SystemExit"),
        ("return len(open('words.txt').read())", "FileNotFoundError.*set `workdir`"),
    ],
)
def test_a_function_that_fails_is_named_with_its_row(grpo, tmp_path, body, message):
    (tmp_path / "words.txt").write_text("here, but not uploaded")
    recipe = grpo(f"import os, re, sys\ndef score(answer, **row):\n    {body}\n", "grpo.reward_timeout_seconds=0.5")
    with pytest.raises(InputError, match=rf"(?s)sums.jsonl:1: The reward rewards.py:score .*{message}") as caught:
        rewards.try_rewards(recipe)
    assert 'The row: {"prompt": "What is 0 plus 0?", "completion": "It is 0."}' in str(caught.value)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def scor(answer): pass", "(?s)loading rewards.py:score raised.*no attribute 'score'"),
        ("def score(answer:", "is not valid Python"),
        ("import no_such_module", "(?s)loading .*No module named 'no_such_module'"),
    ],
)
def test_a_function_that_cannot_be_loaded_is_refused(grpo, source, message):
    with pytest.raises(InputError, match=message):
        rewards.try_rewards(grpo(source))


def test_only_the_function_and_its_imports_are_uploaded_unless_there_is_a_workdir(grpo, tmp_path):
    (tmp_path / "lib").mkdir()
    for name in ("helper.py", "lib/__init__.py", "lib/late.py", "unrelated.py", "words.txt"):
        (tmp_path / name).write_text("")
    source = "import json, helper\ndef score(answer):\n    from lib import late\n    return 1\n"

    def uploaded(recipe):
        folder, files = find_uploads(recipe).folders["workdir"]
        assert not rewards.try_rewards(recipe)
        return {file.relative_to(folder).as_posix() for file in files}

    assert uploaded(grpo(source)) == {"rewards.py", "helper.py", "lib/__init__.py", "lib/late.py"}
    assert {"unrelated.py", "words.txt"} < uploaded(grpo(f"{source}open('words.txt')", f"workdir={tmp_path}"))


def test_a_function_that_holds_a_secret_is_not_uploaded(grpo, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", key := "k9Zq2" * 6)
    with pytest.raises(InputError, match=r"rewards\.py, which would not be uploaded: it holds a secret"):
        find_uploads(grpo(f"KEY = '{key}'\ndef score(answer): return 1"))


def test_a_package_that_a_machine_would_lack_needs_requirements(grpo):
    source = "import numpy, sympy, math_verify\ntry:\n    import no_such_module\nexcept ImportError:\n    pass\n"
    rewards.check_reward_packages(grpo(source))
    with pytest.raises(InputError, match="imports hypothesis, which a rented machine lacks"):
        rewards.check_reward_packages(grpo(f"{source}def score(answer):\n    import hypothesis"))
    rewards.check_reward_packages(grpo("import hypothesis", "requirements=requirements.txt"))


@pytest.mark.parametrize(("unanswered", "is_refused"), [(1, False), (9, True)])
def test_a_metric_needs_references(grpo, tmp_path, unanswered, is_refused):
    rows = [{"prompt": f"{n}?", "answer": "none" if n < unanswered else n} for n in range(20)]
    (tmp_path / "sums.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    recipe, message = (
        grpo("", "grpo.reward=number"),
        f"{unanswered} of 20 rows that were tried, like {tmp_path}/sums.jsonl:1,",
    )
    if is_refused:
        with pytest.raises(InputError, match=message):
            rewards.try_rewards(recipe)
    else:
        assert message in rewards.try_rewards(recipe)[0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tokenizer: tokenizer["model"]["vocab"].update(a=68, b=67), "token 6.* is '.' to the model, and"),
        (lambda tokenizer: tokenizer["model"]["vocab"].pop("z"), "is 'z' to the model, and unknown to the teacher"),
    ],
)
def test_a_teacher_with_another_tokenizer_is_refused(tiny_recipe, tiny_model, tmp_path, change, message):
    teacher = shutil.copytree(tiny_model, tmp_path / "teacher")
    recipe = load_recipe(tiny_recipe, ["objective=distill", "distill.teacher=teacher"])
    check_teacher(recipe, with_weights=True)
    check_teacher_context(recipe, 2048 - 256)
    with pytest.raises(InputError, match="the teacher has a context of 2,048"):
        check_teacher_context(recipe, 2048 - 255)
    change(tokenizer := json.loads((teacher / "tokenizer.json").read_text()))
    (teacher / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(InputError, match=f"does not share the tokenizer of .*{message}"):
        check_teacher(recipe, with_weights=True)


def test_a_teachers_folder_is_uploaded_for_a_rented_machine(tiny_recipe, tiny_model):
    sets = ["objective=distill", f"distill.teacher={tiny_model}", "compute.providers=aws"]
    assert find_uploads(load_recipe(tiny_recipe, sets)).folders.keys() == {"model", "teacher-model"}
    assert find_uploads(load_recipe(tiny_recipe, sets), stored=["teacher-model"]).folders.keys() == {"model"}


@pytest.mark.parametrize(
    ("sets", "message"),
    [
        ("objective=grpo", "grpo.reward is missing"),
        ("objective=grpo grpo.reward=rewards:score", "must be exact, contains, number, or a function like"),
        ("objective=grpo grpo.reward=exact grpo.samples=1", "grpo.samples must be greater than or equal to 2"),
        ("objective=grpo grpo.reward=exact grpo.num_generations=4", "Did you mean grpo.samples"),
        ("objective=grpo grpo.reward=exact train.zero_stage=3", "train.zero_stage: 3 does not go with grpo"),
        ("objective=grpo grpo.reward=exact workdir=.", "workdir applies only to a recipe with a command or a reward"),
        ("objective=distill", "distill.teacher is missing"),
        ("grpo.reward=exact", "grpo applies only with `objective: grpo`"),
        ("train.sampler=vllm", "only with `objective: grpo` or `objective: distill`"),
        ("objective=kto data.pack=true", "data.pack does not go with `objective: kto`"),
        ("objective=kto train.batch_size=1", "train.batch_size must be 2 or more"),
        ("objective=dpo dpo.simpo_gamma=1", "only with dpo.loss: simpo"),
    ],
)
def test_a_recipes_mistakes_are_named(tiny_recipe, sets, message):
    with pytest.raises(InputError, match=message):
        load_recipe(tiny_recipe, sets.split())


def test_a_mistyped_objective_is_the_only_mistake_named(tiny_recipe):
    with pytest.raises(InputError, match=r"Did you mean grpo\?$") as caught:
        load_recipe(tiny_recipe, ["objective=grop", "grpo.reward=exact"])
    assert "applies only" not in str(caught.value)


def test_an_evaluation_judges_as_the_training_did_unless_told_otherwise(grpo):
    sets = "grpo.reward=number", "grpo.max_new_tokens=900", "eval.path=sums.jsonl"
    assert (grpo("", *sets).eval.metric, grpo("", *sets).eval.max_new_tokens) == ("number", 900)
    assert override(grpo("", *sets, "eval.metric=exact"), ["train.steps=3"]).eval.metric == "exact"


def test_a_stored_run_of_another_objective_can_be_changed_although_it_has_a_dpo_beta():
    recipe, unknown = read_stored({"name": "old", "model": "a/b", "data": {"path": "c/d"}, "dpo": {"beta": 0.1}})
    assert not unknown and override(recipe, ["train.steps=9"]).train.steps == 9


@pytest.mark.parametrize(
    "setting", ["grpo.reward=number", "grpo.reward=a.py:f,exact", "distill.teacher=run:big", "dpo.loss=sigmoid"]
)
def test_init_writes_a_recipe_for_each_objective(tiny_recipe, tiny_model, tmp_path, monkeypatch, setting):
    monkeypatch.chdir(tmp_path)
    objective, path = setting.partition(".")[0], tmp_path / "new.yaml"
    write_starter(path, str(tiny_model), "sums.jsonl", "qlora", sets := [f"objective={objective}", setting])
    written = load_recipe(path)
    assert written.training.name == f"qlora {objective}" and str(tmp_path) not in path.read_text().replace(
        str(tiny_model), ""
    )
    assert getattr(written, objective) == getattr(load_recipe(tiny_recipe, sets), objective)


def test_imports_are_followed_into_folders_with_or_without_an_init_file(grpo, tmp_path):
    needed = {
        "utils/m.py": "from . import n",
        "utils/n.py": "import pack",
        "pack/__init__.py": "from .a import *",
        "pack/a.py": "import pack",
    }
    for name, source in (needed | {"utils/other.py": "", "json/rows.jsonl": ""}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(source)
    recipe = grpo("import json\nfrom utils.m import n\nscore = len\n")
    assert set(rewards.reward_files(recipe)[1]) == {tmp_path / name for name in (*needed, "rewards.py")}
    assert rewards.try_rewards(recipe) == []


def test_a_metric_that_wants_a_whole_worked_solution_is_warned_of(grpo, tmp_path):
    (tmp_path / "worked.jsonl").write_text(json.dumps({"question": "2 + 2?", "answer": "Add them.\n#### 4"}))
    exact, number = (grpo("", f"grpo.reward={name}", "data={path: worked.jsonl}") for name in ("exact", "number"))
    assert "use `number`" in rewards.try_rewards(exact)[0] and not rewards.try_rewards(number)


def test_an_evaluation_reads_the_columns_that_the_training_does(grpo):
    assert grpo("", "data.completion=truth.value", "eval.path=test.jsonl").eval.completion == "truth.value"


@pytest.mark.parametrize(("key", "values"), [("dpo.loss", "[sigmoid, simpo]"), ("dpo.beta", "[0.1, 0.5]")])
def test_a_key_that_changes_the_scale_of_the_loss_cannot_be_swept(tiny_recipe, key, values):
    recipe = load_recipe(tiny_recipe, ["objective=dpo", "dpo.loss=ipo", f"sweep={{parameters: {{{key}: {values}}}}}"])
    with pytest.raises(InputError, match="could not be ranked"):
        section_of(recipe)
