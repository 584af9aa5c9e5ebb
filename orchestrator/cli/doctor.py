"""`orch doctor`: checks the set-up, prints the policies that it needs, or tries it on a rented GPU."""

import tempfile
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator import __version__
from orchestrator.cli import common, output
from orchestrator.messages.errors import InputError
from orchestrator.messages.units import duration, usd
from orchestrator.text.cleaning import strip_control_codes

if TYPE_CHECKING:
    from orchestrator.launch.checks import Finding
    from orchestrator.recipe.schema import Recipe

_ACCOUNTS = ("aws", "gcp", "bucket")
_OTHER_POLICIES = {
    "aws": "AWS needs a policy too, which `orch doctor --policy` prints.",
    "gcp": "GCP needs a role too, which `orch doctor --policy --provider gcp` prints.",
    "bucket": "The bucket's key needs a policy too, which `orch doctor --policy --provider local` prints.",
}
_STYLES = {"ok": "green", "warning": "yellow", "failed": "bold red"}


def doctor(
    recipe: Annotated[Path | None, typer.Argument(metavar="[RECIPE]", help="Also check its model and data.")] = None,
    sets: common.SetOpt = None,
    store: common.StoreOpt = None,
    provider: common.ProviderOpt = None,
    rent: Annotated[bool, typer.Option("--rent", help="Also prove the whole path on a GPU, for under $1.")] = False,
    detach: Annotated[bool, typer.Option("--detach", help="With --rent, supervise from a rented machine.")] = False,
    policy: Annotated[bool, typer.Option("--policy", help="Print the least IAM policy that it needs.")] = False,
    yes: common.YesOpt = False,
    as_json: common.JsonOpt = False,
) -> None:
    """Check the set-up, and say how to fix what is missing."""
    from orchestrator.lineage.resolve import resolve_recipe
    from orchestrator.recipe.load import load_recipe

    if sets and not recipe:
        raise InputError("--set changes a recipe. Name one: orch doctor RECIPE --set ...")
    if detach and not rent:
        raise InputError("--detach changes what --rent tries. Add --rent.")
    if policy and rent:
        raise InputError("--policy only prints. Run `orch doctor --rent` afterwards.")
    if policy:
        _show_policy(load_recipe(recipe, sets or ()) if recipe else None, store, provider)
        return
    loaded_recipe = resolve_recipe(load_recipe(recipe, sets or ()), store) if recipe else None
    with output.show_progress("Checking the set-up"):
        from orchestrator.launch.checks import run_checks

        findings = run_checks(loaded_recipe, store=store, provider=provider)
    if rent:
        from orchestrator.doctor.canary import redact_identity

        findings += (
            [] if _failed_checks(findings) else _run_canary(loaded_recipe, store, provider, yes=yes, detach=detach)
        )
        findings = [replace(finding, message=redact_identity(finding.message)) for finding in findings]
    if as_json:
        output.show_json({"ok": not _failed_checks(findings), "checks": list(map(_as_json, findings))})
    else:
        _show(findings)
    if _failed_checks(findings):
        raise typer.Exit(1)


def _show_policy(recipe: "Recipe | None", store: str | None, provider: str | None) -> None:
    """Prints one policy and nothing else on stdout, so that it can be piped to the provider's own command."""
    from orchestrator.doctor.least_policy import least_policies

    policies = least_policies(recipe, store, provider)
    shown = "gcp" if "gcp" in policies and (provider or "").lower() == "gcp" else min(policies, key=_ACCOUNTS.index)
    output.show_json(policies.pop(shown))
    for other in policies:
        typer.echo(_OTHER_POLICIES[other], err=True)


def _run_canary(
    user_recipe: "Recipe | None", store: str | None, provider: str | None, *, yes: bool, detach: bool
) -> list["Finding"]:
    from orchestrator.cli import live
    from orchestrator.doctor.canary import prepare_canary, run_canary

    with tempfile.TemporaryDirectory(prefix="orch-") as folder:
        with output.show_progress("Finding the cheapest GPU") as progress:
            launch_plan = prepare_canary(Path(folder), user_recipe, store, provider, progress, detach=detach)
        candidate = launch_plan.spec.candidates[0]
        output.say(
            f"This trains a small model on {candidate.offer} ({usd(candidate.offer.total_usd_per_hour)}/h), "
            "or on the next cheapest GPU in stock. "
            "It kills and resumes the job, checks the export and deletes the machine."
        )
        output.say_sent_secrets(launch_plan.sent_secrets)
        output.confirm_renting(launch_plan.spec.budget_usd or 0, yes=yes)
        output.say(f"Ctrl-C deletes the machine. So does `orch cancel {launch_plan.spec.name}`, from any computer.")
        with live.live_view() as observer:
            return run_canary(launch_plan, observer, detach=detach)


def _failed_checks(findings: list["Finding"]) -> list[str]:
    """Returns the names of the checks that failed."""
    return list(dict.fromkeys(finding.check for finding in findings if finding.status == "failed"))


def _as_json(finding: "Finding") -> dict[str, object]:
    return {key: value for key, value in asdict(finding).items() if key != "bad_input" and value is not None}


def _show(findings: list["Finding"]) -> None:
    from rich.text import Text

    stages = [finding for finding in findings if finding.seconds is not None]
    table = output.table(("", "", *(">", ">") * bool(stages), ""), ())
    table.show_header = False
    for finding in findings:
        figures = ("", "") if finding.seconds is None else (duration(finding.seconds), f"${finding.usd:.3f}")
        status = Text(finding.status, _STYLES[finding.status])
        table.add_row(status, finding.check, *figures * bool(stages), Text(strip_control_codes(finding.message)))
    output.console().print(table)
    if stages:
        seconds, spent_usd = sum(stage.seconds or 0 for stage in stages), sum(stage.usd or 0 for stage in stages)
        output.show(f"\nThe trial took {duration(seconds)} and cost ${spent_usd:.3f}, with orch {__version__}.")
    failed = _failed_checks(findings)
    output.show(f"\nFix before launching: {', '.join(failed)}." if failed else "\nReady to launch.", "bold")
