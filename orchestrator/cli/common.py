"""The arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

from orchestrator.messages.errors import InputError

RecipeArg = Annotated[Path, typer.Argument(metavar="RECIPE", help="A recipe file.", show_default=False)]
RunArg = Annotated[str, typer.Argument(metavar="RUN", help="The run's name.", show_default=False)]
StoreOpt = Annotated[str | None, typer.Option("--store", metavar="URL", help="s3://bucket/prefix, or a folder.")]
SetOpt = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a recipe key.")]
JsonOpt = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
YesOpt = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")]
NameOpt = Annotated[str | None, typer.Option("--name", metavar="RUN", help="The run's name.")]
ProviderOpt = Annotated[
    str | None, typer.Option("--provider", metavar="P", help="Use only this provider; `local` is this computer.")
]
PricesOpt = Annotated[
    Path | None, typer.Option("--prices", metavar="CSV", help="Take offers from this file, not the catalogs.")
]
PreemptAtOpt = Annotated[
    str | None, typer.Option("--preempt-at", metavar="STEPS", help="Local only: kill the worker after steps like 7,19.")
]
RanksOpt = Annotated[
    str | None, typer.Option("--ranks", metavar="COUNTS", help="Local only: each attempt's processes, like 3,2.")
]
DetachOpt = Annotated[
    bool, typer.Option("--detach", help="Supervise from elsewhere, so that this computer can be off.")
]
KeepFailedOpt = Annotated[
    float | None,
    typer.Option("--keep-failed", metavar="MINUTES", help="If the run fails, keep its machine so long for `orch ssh`."),
]
StepOpt = Annotated[int | None, typer.Option("--step", metavar="N", help="Use this step's checkpoint.")]
AnyRunArg = Annotated[str | None, typer.Argument(metavar="[RUN]", help="Default: every run.", show_default=False)]


def parse_numbers(text: str | None, flag: str) -> tuple[int, ...]:
    """Parses a list of positive integers like `7,19`, which was given for `flag`."""
    parts = (text or "").replace(",", " ").split()
    if not all(part.isdecimal() and len(part) < 10 and int(part) > 0 for part in parts):
        raise InputError(f"{flag} takes whole numbers above zero, like 7,19, not {text!r:.80}.")
    return tuple(map(int, parts))
