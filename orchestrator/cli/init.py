"""`orch init`: writes a recipe for a model and data, from a shipped recipe, or from another tool's file."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from orchestrator.cli import common, output
from orchestrator.messages.errors import InputError

_USAGE = "Give --model and --data, or copy a shipped recipe with --from NAME"


def init(
    file: Annotated[
        Path | None, typer.Argument(metavar="[FILE]", help="Default: recipe.yaml, or the shipped recipe's name.")
    ] = None,
    model: Annotated[str | None, typer.Option("--model", metavar="ID", help="A hub id or a folder.")] = None,
    data: Annotated[str | None, typer.Option("--data", metavar="PATH", help="A file, folder, s3:// or hub id.")] = None,
    method: Annotated[
        str | None, typer.Option("--method", metavar="M", help="lora (the default), qlora, full or pretrain.")
    ] = None,
    objective: Annotated[
        str | None, typer.Option("--objective", metavar="O", help="sft (the default), dpo, kto, grpo or distill.")
    ] = None,
    reward: Annotated[
        str | None, typer.Option("--reward", metavar="R", help="For grpo: exact, contains, number or FILE.py:FUNCTION.")
    ] = None,
    teacher: Annotated[
        str | None, typer.Option("--teacher", metavar="ID", help="For distill: a model or run:NAME.")
    ] = None,
    shipped: Annotated[
        str | None, typer.Option("--from", metavar="NAME", help="Copy a shipped recipe, or repeat run:NAME exactly.")
    ] = None,
    imported_file: Annotated[
        Path | None,
        typer.Option("--import", metavar="THEIRS", help="Convert an axolotl, LLaMA-Factory or SkyPilot file."),
    ] = None,
    gpus: Annotated[
        int | None, typer.Option("--gpus", metavar="N", min=1, help="With --import: the GPUs that it ran on.")
    ] = None,
    listing: Annotated[bool, typer.Option("--list", help="List the shipped recipes.")] = False,
    schema: Annotated[bool, typer.Option("--schema", help="Print the recipes' JSON Schema, for editors.")] = False,
    store: common.StoreOpt = None,
) -> None:
    """Write a commented recipe, for your model and data or from a shipped one."""
    from orchestrator.recipe.values import RUN_PREFIX
    from orchestrator.scaffold.json_schema import recipe_schema
    from orchestrator.scaffold.repeat import write_repeat
    from orchestrator.scaffold.shipped import copy_shipped, shipped_recipes
    from orchestrator.scaffold.starter import write_starter

    # A reward or a teacher says which objective is meant.
    objective = objective or ("grpo" if reward else "distill" if teacher else None)
    if schema:
        output.show_json(recipe_schema())
    elif listing:
        output.show_table(("name", "what it does"), shipped_recipes().items())
    elif (imported_file and (shipped or model or data or method or objective)) or (gpus and not imported_file):
        raise InputError("--import takes all from the other tool's file, and --gpus goes only with it.")
    elif imported_file:
        _import(file or Path("recipe.yaml"), imported_file, gpus)
    elif shipped and (model or data or method or objective):
        raise InputError(f"{_USAGE}, but not both.")
    elif shipped and shipped.startswith(RUN_PREFIX):
        _show_written(write_repeat(file, shipped.removeprefix(RUN_PREFIX).strip(), store))
    elif shipped:
        _show_written(copy_shipped(shipped, file))
    elif model and data:
        with output.show_progress("Looking at the model and the data"):
            settings = {"objective": objective, "grpo.reward": reward, "distill.teacher": teacher}
            sets = [f"{key}={value}" for key, value in settings.items() if value]
            starter = write_starter(file or Path("recipe.yaml"), model, data, method or "lora", sets)
        if starter.read_as:
            output.show(f"The data reads as: {starter.read_as}")
        _show_written(starter.files)
        for warning in starter.warnings:
            output.warn(warning)
    else:
        raise InputError(f"{_USAGE}: {', '.join(shipped_recipes())}.")


def _import(file: Path, imported_file: Path, gpus: int | None) -> None:
    from orchestrator.scaffold.importing.importer import import_recipe

    with output.show_progress(f"Reading {imported_file}"):
        imported = import_recipe(file, imported_file, gpus)
    output.show(f"{imported_file} is a file for {imported.tool}.")
    for text in imported.replaced:
        output.show(f"  {text}")
    if imported.left_out:
        output.warn(f"Not carried over: {', '.join(imported.left_out)}.")
    _show_written(imported.files)


def _show_written(files: list[Path]) -> None:
    recipe = shlex.quote(files[0].as_posix())
    output.show(f"Wrote {', '.join(map(str, files))}. Next:")
    output.show(f"  orch doctor {recipe}\n  orch plan {recipe}\n  orch launch {recipe}")
