"""`orch generate`: answers every row of a file with a run's model or a base model."""

import math
import os
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

from orchestrator.cli import common, output
from orchestrator.messages.errors import InputError


def generate(
    run: Annotated[
        str, typer.Argument(metavar="RUN", help="A run's name, or a base model's hub id or folder.", show_default=False)
    ],
    file: Annotated[str, typer.Argument(metavar="FILE", help="Anything that `data.path` can be.", show_default=False)],
    out: Annotated[Path, typer.Option("--out", metavar="OUT.jsonl", help="A new file.", show_default=False)],
    max_new_tokens: Annotated[
        int, typer.Option("--max-new-tokens", metavar="N", min=1, max=131_072, help="Where an answer is cut off.")
    ] = 1024,
    temperature: Annotated[
        float, typer.Option("--temperature", metavar="T", min=0, max=100, help="0 takes the likeliest token.")
    ] = 0.0,
    top_p: Annotated[
        float,
        typer.Option("--top-p", metavar="P", min=1e-6, max=1, help="Draw from tokens with this much probability."),
    ] = 1.0,
    top_k: Annotated[
        int, typer.Option("--top-k", metavar="K", min=0, help="Draw from this many tokens; 0 is all.")
    ] = 0,
    seed: Annotated[int, typer.Option("--seed", metavar="N", min=0, help="Seeds the draws.")] = 0,
    prompt: Annotated[
        str | None, typer.Option("--prompt", metavar="COLUMN", help="The prompt's column, where it is not recognised.")
    ] = None,
    subset: Annotated[str | None, typer.Option("--subset", metavar="NAME", help="As `data.subset`.")] = None,
    split: Annotated[str, typer.Option("--split", metavar="NAME", help="As `data.split`.")] = "train",
    images: Annotated[str | None, typer.Option("--images", metavar="COLUMNS", help="As `data.images`.")] = None,
    image_folder: Annotated[
        str | None, typer.Option("--image-folder", metavar="DIR", help="As `data.image_folder`.")
    ] = None,
    fetch_urls: Annotated[bool, typer.Option("--fetch-urls", help="Download the images that are URLs.")] = False,
    step: common.StepOpt = None,
    sets: common.SetOpt = None,
    store: common.StoreOpt = None,
    provider: common.ProviderOpt = None,
    prices: common.PricesOpt = None,
    yes: common.YesOpt = False,
    as_json: common.JsonOpt = False,
) -> None:
    """Answer every row of a file, and write the rows with their answers."""
    from orchestrator.cli.inference import finished_run
    from orchestrator.evaluation.generation import Sampling
    from orchestrator.evaluation.rows import AskedSource
    from orchestrator.launch.options import LaunchOptions
    from orchestrator.recipe.load import absolute_location
    from orchestrator.results.generate import Answerer, Generation, check_output
    from orchestrator.runs.locate import find_store
    from orchestrator.system.cache import cache_dir

    is_base, out = "/" in run or os.sep in run, out.expanduser()
    if is_base and step is not None:
        raise InputError(f"--step is for a run, and {run} is a model. Leave it out.")
    if math.isnan(temperature + top_p):
        raise InputError("--temperature and --top-p must be numbers.")
    if not temperature and (top_p != 1 or top_k or seed):
        output.warn("--top-p, --top-k and --seed have no effect without a --temperature above 0.")
    check_output(out)
    sampling = Sampling(max_new_tokens=max_new_tokens, temperature=temperature, top_p=top_p, top_k=top_k, seed=seed)
    if image_folder and "://" not in image_folder:
        image_folder = os.path.abspath(os.path.expanduser(image_folder))
    settings = {"prompt": prompt, "subset": subset, "split": split, "images": images, "image_folder": image_folder}
    given = {key: value for key, value in settings.items() if value}
    source = AskedSource.model_validate({"path": absolute_location(file), "fetch_urls": fetch_urls} | given)
    opened_store, options = find_store(store, None if is_base else run), LaunchOptions(provider=provider, prices=prices)
    with TemporaryDirectory(dir=cache_dir("data")) as scratch:
        with output.show_progress(f"Reading {file}") as progress:
            answerer = (
                Answerer.of_base(absolute_location(run))
                if is_base
                else Answerer.of_run(opened_store, run, step, Path(scratch))
            )
            rows = Generation(answerer, source, sampling, Path(scratch), progress, output.warn, out)
        answered = finished_run(opened_store, rows.run, rows.plan, options, sets or (), yes=yes)
        with answered, output.show_progress(f"Writing {out}"):
            rows.write(opened_store, out, output.warn)
    if as_json:
        output.show_json({"run": run, "path": str(out.resolve()), "rows": rows.request.rows})
    else:
        output.show(f"Wrote {rows.request.rows:,} rows with their answers to {out}.")
