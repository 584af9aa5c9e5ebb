"""Finds the folders on this computer that a run's machines will need, so that they can be uploaded to its store."""

import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from orchestrator.data.tokenizing.tokenizer import load_tokenizer
from orchestrator.evaluation.prompts import build_request, write_request
from orchestrator.launch import workdir
from orchestrator.launch.rewards import has_reward_files, reward_files
from orchestrator.lineage import adapters
from orchestrator.lineage.results import model_digest
from orchestrator.messages.errors import require_extra
from orchestrator.models.files import needed_paths
from orchestrator.providers import wandb_login
from orchestrator.providers.registry import capabilities_of
from orchestrator.recipe.schema import Recipe
from orchestrator.runs.records.spec import TEACHER

Folders = dict[str, tuple[Path, list[Path]]]  # Each kind of upload has its folder and the files that are sent.


@dataclass(frozen=True)
class Uploads:
    """The folders to upload for a run, and warnings such as for files that were left out."""

    folders: Folders
    warnings: list[str]


def find_uploads(recipe: Recipe, *, smoke: bool = False, stored: Collection[str] = ()) -> Uploads:
    """Returns the folders to upload, except the kinds in `stored`, which are in the store already.

    The workdir is always sent again, since it may have changed.
    """
    is_remote = [capabilities.remote for capabilities in capabilities_of(recipe)]
    folders: Folders = {}
    warnings = [warning] if (warning := wandb_login.missing_login(recipe)) else []
    if recipe.workdir and os.path.isdir(recipe.workdir):
        files, left_behind = workdir.select_for_command(recipe)
        folders["workdir"] = Path(recipe.workdir), files
        warnings += left_behind
    elif has_reward_files(recipe):
        folders["workdir"] = reward_files(recipe)
    if teacher := recipe.teacher:
        of_teacher = find_uploads(teacher, stored=[kind.removeprefix(TEACHER) for kind in stored if TEACHER in kind])
        folders |= {TEACHER + kind: folder for kind, folder in of_teacher.folders.items()}
        warnings += of_teacher.warnings
    if "model" not in stored and any(is_remote) and (model := _model_folder(recipe)):
        files, left_behind = workdir.without_key_files(*model)
        folders["model"] = model[0], files
        warnings += left_behind
    if "adapter" not in stored and os.path.isdir(adapter := recipe.start.adapter or ""):
        folders["adapter"] = Path(adapter), [Path(adapter, name) for name in (adapters.CONFIG, adapters.WEIGHTS)]
    if "eval" not in stored and recipe.wants_evaluation and not recipe.command:
        if recipe.eval.tasks and not (smoke or all(is_remote)):
            require_extra("lm-eval", "lm_eval", "eval.tasks")
        # A smoke test checks the prompts, but does not answer them.
        order = build_request(recipe.eval_as_read, load_tokenizer(recipe), recipe.training.objective)
        folders |= {} if smoke else {"eval": write_request(order)}
    return Uploads(folders, warnings)


def digest_of_model_in_place(recipe: Recipe) -> str | None:
    """Returns the digest of a local model folder that is not uploaded, by which a resume notices changed files."""
    if recipe.command or any(capabilities.remote for capabilities in capabilities_of(recipe)):
        return None
    return model_digest(*model) if (model := _model_folder(recipe)) else None


def _model_folder(recipe: Recipe) -> tuple[Path, list[Path]] | None:
    if not (recipe.model and os.path.isdir(recipe.model)):
        return None
    return Path(recipe.model), needed_paths(Path(recipe.model), weights=not recipe.training.from_scratch)
