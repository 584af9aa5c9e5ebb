"""`orch export`: writes a run's model to a folder, and can upload it to the hub."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator.cli import common, output
from orchestrator.messages.errors import InputError
from orchestrator.messages.units import size
from orchestrator.models.export_formats import EXPORT_FORMATS, GGUF, format_named

if TYPE_CHECKING:
    from orchestrator.results.conversion import Conversion

_EXPORT_FORMAT_NAMES = ", ".join(f"`{export_format.name}`" for export_format in EXPORT_FORMATS)


def export(
    run: common.RunArg,
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.", show_default=False)],
    step: common.StepOpt = None,
    best: Annotated[
        bool, typer.Option("--best", help="Use the kept checkpoint with the lowest held-out loss.")
    ] = False,
    merge: Annotated[
        bool | None, typer.Option("--merge/--no-merge", help="Merge the adapter into its base model.")
    ] = None,
    format_name: Annotated[
        str | None, typer.Option("--format", metavar="NAME", help=f"{_EXPORT_FORMAT_NAMES}. Default: as trained.")
    ] = None,
    gguf: Annotated[
        str | None,
        typer.Option("--gguf", metavar="TYPE", help="A GGUF file for llama.cpp and Ollama, like q8_0, q4_k_m or f16."),
    ] = None,
    repo: Annotated[str | None, typer.Option("--push", metavar="OWNER/NAME", help="Also upload it to the hub.")] = None,
    public: Annotated[bool, typer.Option("--public", help="Let anyone see what --push uploads.")] = False,
    sets: common.SetOpt = None,
    store: common.StoreOpt = None,
    provider: common.ProviderOpt = None,
    yes: common.YesOpt = False,
    as_json: common.JsonOpt = False,
) -> None:
    """Write a run's model as a Hugging Face or PEFT folder, or as GGUF."""
    from orchestrator.providers.registry import Providers, names_in_flag
    from orchestrator.results import publish
    from orchestrator.results.export import Elsewhere, best_step, export_run
    from orchestrator.runs.locate import find_store

    if best and step is not None:
        raise InputError("--best and --step exclude each other. Keep one.")
    if gguf is not None and (format_name or merge is False):
        raise InputError("--gguf always merges an adapter, and is a format itself. Leave out --format and --no-merge.")
    if gguf is not None:
        format_name, merge = format_named(f"{GGUF.name}:{gguf}").full_name, None
    if format_name and merge is not None:
        raise InputError("--format says whether the adapter is merged. Leave out --merge and --no-merge.")
    if public and not repo:
        raise InputError("--public is for --push OWNER/NAME. Add that, or leave it out.")
    if repo:
        publish.check_repository(repo)
    named = Providers().group_by_kind(names_in_flag(provider))
    stays_here = named and not any(kind.capabilities.remote for kind in named)
    opened_store, folder, url = find_store(store, run), folder.expanduser(), None
    with ExitStack() as spinner:
        progress = spinner.enter_context(output.show_progress(f"Exporting {run}"))

        @contextmanager
        def on_rented_machine(conversion: "Conversion", shortage: str) -> Iterator[None]:
            from orchestrator.cli.inference import finished_run
            from orchestrator.launch.options import LaunchOptions

            spinner.close()  # The plan and its question take the terminal.
            if shortage:
                output.say(f"This export needs {shortage}, so a rented machine is to make it.")
                output.say("To try it here all the same, add --provider local.")
            options = LaunchOptions(provider=provider)
            converted = finished_run(opened_store, conversion.run, conversion.plan, options, sets or (), yes=yes)
            with converted, output.show_progress("Downloading the export"):
                yield

        step = best_step(opened_store, run, output.warn) if best else step
        exported = export_run(
            opened_store,
            run,
            folder,
            step=step,
            merge=merge,
            format_name=format_name,
            name=repo,
            progress=progress,
            warn=output.warn,
            elsewhere=None if stays_here else Elsewhere(on_rented_machine, is_forced=bool(provider)),
        )
        if repo:
            progress(f"Uploading to {repo}")
            url = publish.push(folder, repo, f"Step {exported.step} of {run}", public=public, warn=output.warn)
    if as_json:
        document = {"run": run, "step": exported.step, "path": str(folder.resolve()), "bytes": exported.bytes}
        output.show_json(document | ({"url": url} if url else {}))
    else:
        output.show(
            f"Exported step {exported.step} of {run} to {folder} ({size(exported.bytes)}). {exported.checked}".rstrip()
        )
        if url:
            output.show(f"Uploaded it to {url}{'' if public else ', as a private model'}.")
