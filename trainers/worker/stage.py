"""Fetches what a job needs from the internet to a cluster's shared disk, since its nodes may reach nothing else.

It runs on the login node as `python -m trainers.worker.stage`, with the worker's arguments, before the submission.
"""

import os
import subprocess
import sys
from pathlib import Path

from orchestrator.messages.errors import OrchError
from orchestrator.models.download import download_model
from orchestrator.recipe.secrets import job_env, redactor_for
from orchestrator.runs.records.identity import find_spec
from trainers.worker.__main__ import argument_parser, read_context
from trainers.worker.commands import STAGED_PACKAGES_VARIABLE, make_overlay
from trainers.worker.preparation import WorkerContext, fetch_upload, pip_install


def stage_models(context: WorkerContext) -> None:
    """Downloads the hub models of the run, of its teacher, and of the run whose result it uses."""
    source_spec = find_spec(context.store, source.run) if (source := context.spec.job.source) else None
    for spec in filter(None, (context.spec, context.spec.teacher, source_spec)):
        recipe = spec.recipe
        if recipe.model and "model" not in spec.uploads:
            has_own_weights = recipe.training.from_scratch or (recipe.start.weights and not recipe.training.adapter)
            download_model(recipe.model, recipe.revision, weights=not has_own_weights)


def stage_requirements(context: WorkerContext, requirements: str) -> None:
    """Installs the recipe's packages where each node's own environment sees them, so that pip there fetches nothing."""
    python = make_overlay(Path(os.environ.pop(STAGED_PACKAGES_VARIABLE)))
    workdir = fetch_upload(context.store, context, "workdir")
    result = subprocess.run(
        pip_install(python, requirements),
        cwd=workdir,
        env=os.environ | job_env(context.spec.recipe),
        capture_output=True,
    )
    if result.returncode:
        raise OrchError(f"The recipe's requirements failed. {result.stderr.decode(errors='replace')[-1000:]}")


def main() -> int:
    args = argument_parser("Fetch what a job at a cluster will need.").parse_args()
    context = None
    try:
        context = read_context(args.store, args.run, args.attempt, Path(os.environ["ORCH_SCRATCH"]))
        recipe = context.spec.recipe
        os.environ.update({name: value for name, value in job_env(recipe).items() if name.startswith("HF_")})
        stage_models(context)
        if recipe.requirements:
            stage_requirements(context, recipe.requirements)
    except OrchError as error:
        print(redactor_for(context.spec.recipe)(str(error)) if context else error, file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
