"""Finds the files that a run's reward functions need, and tries the rewards on this computer before any is rented."""

import ast
import importlib.metadata
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from itertools import islice
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from orchestrator.data.formats.row import Row
from orchestrator.data.preparation import Inputs
from orchestrator.data.prepared import shards
from orchestrator.data.prepared.reader import PackedSequence
from orchestrator.data.tokenizing.objective_encoders import encoder_for
from orchestrator.data.tokenizing.stream import rows_of
from orchestrator.evaluation.prompts import attached_prompt, thought_marks
from orchestrator.evaluation.records import Prompt
from orchestrator.evaluation.rewards import RewardError, Rewards, reward_folder
from orchestrator.evaluation.scoring import grade
from orchestrator.launch import workdir
from orchestrator.messages.errors import InputError
from orchestrator.messages.units import list_some
from orchestrator.providers.packages import pinned_requirements
from orchestrator.recipe.schema import Recipe
from orchestrator.runs.jobs.base import CHART_PACKAGES, RAW_DATA_PACKAGES

_ROWS_CHECKED, _ROWS_TRIED = 200, 4  # Of each source, so many rows must have a reference, and so many are scored.
_MAX_UNJUDGED_SHARE = 0.1
_FEW_TOKENS_TO_THINK = 512
_UNLIKELY_ANSWERS = ("", "I am not sure. What do you think?")
_OTHER_FILES_ADVICE = "Only Python files are uploaded with it. If it reads others, set `workdir` to their folder."


def has_reward_files(recipe: Recipe) -> bool:
    """Returns whether the recipe has reward functions, and all of their files are on this computer."""
    return bool(recipe.grpo.functions) and all(Path(reward.file).is_file() for reward in recipe.grpo.functions)


def reward_files(recipe: Recipe) -> tuple[Path, list[Path]]:
    """Returns the folder and the files to upload: all of `workdir`, or else the functions and what they import."""
    folder, own = Path(reward_folder(recipe)), [Path(reward.file) for reward in recipe.grpo.functions]
    if missing := next((file for file in own if not file.is_file()), None):
        raise InputError(f"grpo.reward: there is no file {missing}.")
    if recipe.workdir:
        needed, files = own, workdir.select_for_command(recipe)[0]
    else:
        needed = [*_imports_of(own)[0], *([folder / recipe.requirements] if recipe.requirements else [])]
        if missing := next((file for file in needed if not (file.is_file() and file.is_relative_to(folder))), None):
            raise InputError(f"{missing} is not a file in {folder}, from which the reward is uploaded.")
        files = workdir.without_key_files(folder, needed)[0]
    if left_out := next((file for file in needed if file not in files), None):
        raise InputError(
            f"The reward needs {left_out}, which would not be uploaded: it holds a secret, is ignored, or lies outside "
            f"{folder}. A function can read a secret from a variable that `secrets` names."
        )
    return folder, sorted(set(files))


def check_reward_packages(recipe: Recipe) -> None:
    """Raises InputError if a function imports a package that this computer has and a rented machine would lack."""
    if recipe.requirements or not recipe.grpo.functions:
        return
    owners, installed = importlib.metadata.packages_distributions(), _packages_on_machines()
    modules = _imports_of([Path(reward.file) for reward in recipe.grpo.functions])[1] & owners.keys()
    lacking = {owners[name][0] for name in modules if installed.isdisjoint(map(canonicalize_name, owners[name]))}
    if lacking:
        raise InputError(
            f"The reward imports {list_some(sorted(lacking))}, which a rented machine lacks. List it in a file beside "
            "the function, and set `requirements: requirements.txt`."
        )


def try_loading(recipe: Recipe) -> None:
    with _as_uploaded(recipe) as folder, _naming("", recipe):
        Rewards(recipe, None, folder).close()


def try_rewards(recipe: Recipe) -> list[str]:
    """Scores some answers to each source's first rows, and returns warnings. Raises InputError if that fails."""
    inputs, warnings = Inputs.of(recipe), []
    marks = thought_marks(inputs.tokenizer)
    with _as_uploaded(recipe) as folder, _naming("", recipe), closing(Rewards(recipe, marks, folder)) as rewards:
        for prompts in _first_prompts(inputs):
            for metric in recipe.grpo.metrics:
                if unjudged := [where for where, prompt in prompts if grade("", prompt, metric, marks) is None]:
                    problem = (
                        f"grpo.reward: {len(unjudged):,} of {len(prompts):,} rows that were tried, like {unjudged[0]}, "
                        f"have no right answer that `{metric}` can compare with."
                    )
                    if len(unjudged) > _MAX_UNJUDGED_SHARE * len(prompts):
                        raise InputError(f"{problem} Name its column with data.completion, or use another reward.")
                    warnings.append(f"{problem} Every answer to them counts as wrong.")
            warnings += _signs_of_no_reward(recipe, [prompt for _, prompt in prompts])
            for where, prompt in prompts[:_ROWS_TRIED]:
                for answer in dict.fromkeys([prompt.reference or prompt.text, *_UNLIKELY_ANSWERS]):
                    with _naming(f"{where}: ", recipe):
                        rewards.score(prompt, answer, cut_off=False)
    return list(dict.fromkeys(warnings))


def _signs_of_no_reward(recipe: Recipe, prompts: list[Prompt]) -> Iterator[str]:
    """Yields warnings of what would make nearly every answer wrong, so that the run would stop early."""
    worked = sum("\n" in (prompt.reference or "").strip() and not prompt.options for prompt in prompts)
    if (by_text := {"exact", "contains"} & set(recipe.grpo.metrics)) and worked > len(prompts) / 2:
        yield (
            f"grpo.reward: most references have several lines, and `{min(by_text)}` wants all of that text. "
            "For worked solutions that end in a number, use `number`."
        )
    if recipe.new_tokens < _FEW_TOKENS_TO_THINK and any(prompt.begins_thought for prompt in prompts):
        yield f"The model reasons first, often for over {recipe.new_tokens:,} tokens. Raise grpo.max_new_tokens."


@contextmanager
def _naming(place: str, recipe: Recipe) -> Iterator[None]:
    """Reports a function's failure as a mistake in the user's input, at this place."""
    try:
        yield
    except RewardError as error:
        may_lack_file = "FileNotFoundError" in str(error) and not recipe.workdir
        raise InputError(f"{place}{error}" + f"\n{_OTHER_FILES_ADVICE}" * may_lack_file) from None


@contextmanager
def _as_uploaded(recipe: Recipe) -> Iterator[Path | None]:
    """Yields a folder with only the files that a machine gets. A whole `workdir` may be large, and is not copied."""
    if not recipe.grpo.functions:
        yield None
        return
    folder, files = reward_files(recipe)
    with tempfile.TemporaryDirectory() as copy:
        for file in () if recipe.workdir else files:
            (target := copy / file.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, target)
        yield folder if recipe.workdir else Path(copy)


def _first_prompts(inputs: Inputs) -> Iterator[list[tuple[str, Prompt]]]:
    """Yields each source's first prompts with their places, as the trainer will get them."""
    encoder = encoder_for(
        inputs.tokenizer, inputs.data.seq_len or (inputs.room and inputs.room.example) or 0, inputs.objective
    )
    for feed in inputs.feeds:
        for files, source in ((feed.train, feed.source), (feed.held_out, feed.held_out_source)):
            rows = (row for file in files for row in rows_of(file, source, lambda note: None, few=True))
            prompts = []
            for row in islice(rows, min(_ROWS_CHECKED, source.max_rows or _ROWS_CHECKED)):
                if isinstance(row, Row) and (chunk := encoder.rows([row], source)).attachments:
                    sequence = PackedSequence.from_flagged(shards.attach(chunk.flagged_tokens, chunk.attachments[0]))
                    prompts.append((row.where, attached_prompt(sequence, inputs.tokenizer)))
            yield prompts


def _imports_of(files: list[Path]) -> tuple[list[Path], set[str]]:
    """Returns these files with the modules beside them that they import, and the names of the other imports."""
    found, others, waiting = set[Path](), set[str](), [(file, file.parent) for file in files]
    while waiting:
        file, root = waiting.pop()
        found.add(file)
        for level, names in _imported_names(file):
            start = root if not level else Path(os.path.normpath(file.joinpath(*[".."] * level)))
            modules = (start.joinpath(*names[: count + 1]) for count in range(len(names)))
            own = [path for at in modules for path in (Path(f"{at}.py"), at / "__init__.py") if path.is_file()]
            waiting += [(path, root) for path in own if path not in found]
            others |= set() if own or level else {names[0]}
    return sorted(found), others - sys.stdlib_module_names


def _imported_names(file: Path) -> Iterator[tuple[int, list[str]]]:
    """Yields, for each import, the number of its leading dots and the parts of its dotted name."""
    try:
        tree = ast.parse(file.read_bytes(), file)
    except (SyntaxError, ValueError) as error:
        raise InputError(f"grpo.reward: {file} is not valid Python: {error}") from None
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((0, alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((node.level, f"{node.module or ''}.{alias.name}".strip(".").split(".")) for alias in node.names)


def _packages_on_machines() -> set[str]:
    """Returns the packages that a trainer's machine has, as far as this computer knows what each one requires."""
    names = {canonicalize_name(Requirement(line).name) for line in pinned_requirements("train")}
    waiting, found = list(names - CHART_PACKAGES - RAW_DATA_PACKAGES), set[str]()
    while waiting:
        found.add(name := waiting.pop())
        with suppress(importlib.metadata.PackageNotFoundError):
            needs = map(Requirement, importlib.metadata.requires(name) or ())
            waiting += {canonicalize_name(need.name) for need in needs if "extra" not in str(need.marker)} - found
    return found
