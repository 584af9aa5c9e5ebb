"""The one list of checks before a launch. `orch doctor` shows it, and a launch enforces it. Nothing is rented."""

import os
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from orchestrator.data.files import HubFile, LocalFile
from orchestrator.data.preparation import prepare, warnings_for
from orchestrator.data.sources import find_feeds
from orchestrator.data.tokenizer import load_tokenizer
from orchestrator.files import hub
from orchestrator.launch import workdir
from orchestrator.launch.smoke import SUBSTITUTES
from orchestrator.messages.errors import InputError, OrchError, require_extra
from orchestrator.messages.units import duration, size
from orchestrator.models.config import read_config
from orchestrator.models.support import check_trainable
from orchestrator.models.weights import WeightFiles
from orchestrator.providers import secrets, wandb_login
from orchestrator.providers.base import Need, Provider
from orchestrator.providers.registry import Providers, narrowed
from orchestrator.recipe.schema import Compute, Recipe
from orchestrator.recipe.values import deadline_time
from orchestrator.runs.journal import is_run
from orchestrator.runs.locate import DEFAULT_STORE, store_url
from orchestrator.runs.records.layout import RunKeys
from orchestrator.runs.records.spec import RunSpec
from orchestrator.storage.base import Store
from orchestrator.storage.open import open_store
from orchestrator.storage.probe import probe
from orchestrator.supervisor import webhook
from orchestrator.system.cache import cache_dir
from orchestrator.system.threads import in_background

LIMIT_S = 180.0  # GCP's first check takes a minute, and so may a new role.
_STORE_PATIENCE_S = 3.0
_SAMPLE_ROWS = 2000
_LOW_DISK_BYTES = 5e9
_WITHOUT_AN_ACCOUNT = (
    "To try orch on this computer, with no account:",
    "  orch launch recipes/quickstart.yaml --provider local    a small model, for real",
    "  orch launch RECIPE --smoke                              your recipe, shrunken, for a few steps",
)

Purpose = Literal["doctor", "launch", "smoke", "resume"]
# A check yields what it finds, and may end by raising one failure.
Results = Iterator[tuple[Literal["ok", "warning"], str] | OrchError]


@dataclass(frozen=True)
class Finding:
    check: str
    status: Literal["ok", "warning", "failed"]
    message: str  # Unless all is well, with the fix.
    bad_input: bool = False
    seconds: float | None = None  # These two for a stage of `doctor --rent`.
    usd: float | None = None

    def timed(self, seconds: float, usd: float) -> "Finding":
        return replace(self, seconds=seconds, usd=usd)


@dataclass(frozen=True)
class _Case:
    recipe: Recipe | None
    providers: dict[Provider, list[str]]
    store_url: str
    purpose: Purpose

    @property
    def remote(self) -> bool:
        return any(provider.capabilities.remote for provider in self.providers)


def examine(
    recipe: Recipe | None, *, store: str | None = None, provider: str | None = None, purpose: Purpose = "doctor"
) -> list[Finding]:
    """The checks run side by side. For `doctor`, one that has no answer after LIMIT_S has failed."""
    providers = Providers().chosen(narrowed(recipe.compute if recipe else Compute(), provider))
    case = _Case(recipe, providers, store_url(store, recipe) or DEFAULT_STORE, purpose)
    answers = {name: in_background(_findings, name, check, case) for name, check in _CHECKS.items()}
    findings, deadline = [], time.monotonic() + LIMIT_S
    for name, answer in answers.items():
        try:
            findings += answer.result(max(0.0, deadline - time.monotonic()) if purpose == "doctor" else None)
        except TimeoutError:
            findings.append(Finding(name, "failed", f"No answer in {duration(LIMIT_S)}. Check the network."))
    return findings


def enforce(recipe: Recipe, store: str | None, purpose: Purpose) -> None:
    """Raises every failure at once."""
    failed = [each for each in examine(recipe, store=store, purpose=purpose) if each.status == "failed"]
    if not failed:
        return
    failed.sort(key=lambda each: each.check != "tools")  # Without those, nothing else matters.
    checks, lines = {each.check for each in failed}, list[str]()
    for each in failed:  # A model that cannot be read has no tokenizer either, for the same reason.
        lines += [] if each.message.endswith(tuple(lines)) else [each.message]
    if len(lines) > 1 or "providers" in checks:
        numbered = (f"{number}. {text}".replace("\n", "\n   ") for number, text in enumerate(lines, 1))
        lines = ["Nothing was rented. To launch, set up:", *numbered, "`orch doctor RECIPE` checks each of these."]
    if "providers" in checks:
        lines += _WITHOUT_AN_ACCOUNT
    if purpose == "smoke" and checks & {"model", "data"}:
        lines.append(SUBSTITUTES)
    raise (InputError if failed[0].bad_input else OrchError)("\n".join(lines))


def check_name_is_free(store: Store, run: str) -> None:
    keys = RunKeys(run)
    if is_run(store, run):
        raise InputError(
            f"A run named {run} already exists in {store.url}. Continue it with `orch resume {run}`, "
            f"remove it with `orch delete {run}`, or choose another name with --name."
        )
    # A run owns its whole folder, and `orch delete` would remove these with it.
    stored = (entry.key for entry in store.list(keys.root))
    if other := next((key for key in stored if not key.startswith((keys.leases, f"{keys.root}.DS_Store"))), None):
        raise InputError(
            f"{store.url}/{run} already holds files that are not a run's, like {other}. "
            "Choose another name with --name, or another store with --store."
        )


def check_key_outlasts_script(store: Store, spec: RunSpec, *, detach: bool) -> None:
    """Raises OrchError if a script's key to the bucket could expire while this computer, which renews it, sleeps.

    orch's own jobs save before their key expires. A script can only be told to stop, and may lose its work.
    """
    is_renewed_elsewhere = detach and not spec.needs_this_computer
    if not spec.job.runs_users_script or is_renewed_elsewhere or spec.is_bench_trial:  # A bench has no work to lose.
        return
    from orchestrator.credentials.worker_keys import short_lifetime_s  # boto3 is slow to import.

    if lifetime_s := short_lifetime_s(store, spec):
        can_detach = not (spec.needs_this_computer or spec.group)
        raise OrchError(
            f"A machine's key to the bucket lasts {duration(lifetime_s)}, and this script needs longer. If this "
            "computer slept, the script would be stopped, and might lose its work. "
            f"{'Add --detach, or set' if can_detach else 'Set'} a lasting key for the bucket aside in "
            "ORCH_STORE_ACCESS_KEY_ID and ORCH_STORE_SECRET_ACCESS_KEY."
        )


def deadline_at(recipe: Recipe, now: float) -> float | None:
    at = deadline_time(recipe.limits.deadline, now) if recipe.limits.deadline else None
    if at is not None and at <= now:
        raise InputError(f"limits.deadline {recipe.limits.deadline} is in the past.")
    return at


def _findings(name: str, check: Callable[[_Case], Results], case: _Case) -> list[Finding]:
    results: list[tuple[Literal["ok", "warning"], str] | Exception] = []
    try:
        results.extend(check(case))
    except (OrchError, OSError) as error:
        results.append(error)
    return [
        Finding(name, "failed", str(each), isinstance(each, InputError))
        if isinstance(each, Exception)
        else Finding(name, *each)
        for each in results
    ]


def _providers(case: _Case) -> Results:
    answers = [
        in_background(each.accounts, names) for each, names in case.providers.items() if each.capabilities.remote
    ]
    ready = [name for answer in answers for name in answer.result().ready]
    fixes = [f"{name}: {problem}" for answer in answers for name, problem in answer.result().problems.items()]
    if answers and not ready:
        hint = "To train on this computer instead, add --provider local."
        raise OrchError("\n".join(["No GPU provider is ready. One is enough:", *fixes, hint]))
    if answers:
        yield "ok", f"Ready: {', '.join(ready)}."
    yield from (("warning", fix) for fix in fixes)
    for provider in case.providers if case.purpose == "doctor" else ():
        yield from _rights(provider, ready)
    if case.recipe and case.recipe.compute.hosts and "CUDA_VISIBLE_DEVICES" in case.recipe.env:
        raise InputError(
            "`env` sets CUDA_VISIBLE_DEVICES, so on a host the job could take another run's GPU. "
            "Give the host its `devices` instead, like {address: me@box, devices: [0]}."
        )


def _store(case: _Case) -> Results:
    store = open_store(case.store_url)
    store = store.with_retry_timeout(_STORE_PATIENCE_S) if case.purpose == "doctor" else store
    if store.url.startswith("s3://"):
        for lack in probe(store):
            yield OrchError(lack) if case.purpose == "doctor" else ("warning", lack)
        yield "ok", f"{store.url} can be written, listed, read and cleaned."
        if case.remote and case.purpose == "doctor":  # A launch finds the same out when it plans.
            yield from _machine_keys(store)
    elif case.remote:
        raise OrchError(
            "Other machines need a bucket. Create one, set ORCH_STORE=s3://BUCKET/runs, and give its keys as "
            "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. For R2, GCS or B2 also set ORCH_STORE_ENDPOINT."
        )
    else:  # A probe would leave the folder behind.
        nearest = next(folder for folder in (Path(store.url), *Path(store.url).parents) if folder.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
            raise OrchError(f"{nearest} is not a folder that you can write in. Name another with --store.")
        yield _room(store.url, nearest, "--store")
    if case.recipe and case.purpose != "resume":
        try:
            check_name_is_free(store, case.recipe.name)
        except InputError as error:
            yield ("warning", str(error)) if case.purpose == "doctor" else error  # The launch may be given --name.


def _machine_keys(store: Store) -> Results:
    from orchestrator.credentials import supervisor_keys, worker_keys  # boto3 is slow to import.

    if whole := worker_keys.unnarrowed(worker_keys.bucket_of(store)):
        yield "warning", f"Machines get the key that you set aside, which opens every run there. {whole.why}"
    else:
        yield "ok", "Machines get keys that open only their own run."
    try:
        supervisor_keys.for_store(store, None)
    except OrchError as error:
        yield "warning", f"For --detach: {error}"


def _rights(provider: Provider, ready: Sequence[str]) -> Results:
    rights = provider.try_rights(ready)
    for right in rights:
        if right.problem:
            yield OrchError(right.problem) if right.needed else ("warning", right.problem)
    if rights and not any(right.problem for right in rights):
        yield "ok", "The account has every right that `orch doctor --policy` lists, and the machines' roles exist."


def _model(case: _Case) -> Results:
    recipe = case.recipe
    if recipe and recipe.model and not recipe.command and case.purpose != "resume":
        check_trainable(recipe, read_config(recipe.model, recipe.revision))
        if with_weights := case.purpose != "smoke" and not (recipe.training.from_scratch or recipe.start.weights):
            hub.check_weights(recipe)
            WeightFiles(recipe.model, recipe.revision).index()
        yield "ok", f"{recipe.model}: its config{' and weights' * with_weights} can be read."


def _data(case: _Case) -> Results:
    """A launch goes on to prepare every row, and so needs no sample."""
    recipe = case.recipe
    if not (recipe and recipe.data) or recipe.command or case.purpose == "resume":
        return
    feeds = find_feeds(recipe.data, lambda note: None)
    elsewhere = [feed for feed in feeds if not all(isinstance(file, LocalFile) for file in feed.train + feed.held_out)]
    for feed in elsewhere if case.purpose == "doctor" else ():  # Its first file may be gigabytes.
        files = feed.train + feed.held_out
        if isinstance(files[0], HubFile):
            files[0].check_access()
        yield "ok", f"{feed.source.path} has {len(files):,} data file(s). `orch data` downloads and checks the rows."
    try:
        load_tokenizer(recipe)
    except OrchError as error:
        raise type(error)(f"There is no tokenizer to prepare the data with. {error}") from error
    if not elsewhere and case.purpose == "doctor":
        most = min(recipe.data.max_rows or _SAMPLE_ROWS, _SAMPLE_ROWS)
        prepared = prepare(recipe.changed("data", max_rows=most))
        warnings = warnings_for(recipe, prepared)
        rows = f"{'The first' if prepared.info.rows >= most else 'All'} {prepared.info.rows:,} rows"
        yield "ok", f"{rows} read as: {'; '.join(prepared.summary.shapes)}."
        yield from (("warning", warning) for warning in warnings)


def _workdir(case: _Case) -> Results:
    """A run that is resumed where its folder is not goes on with the copy in the store."""
    recipe = case.recipe
    if not (recipe and recipe.workdir) or (case.purpose == "resume" and not os.path.isdir(recipe.workdir)):
        return
    folder = Path(recipe.workdir)
    files, notes = workdir.for_command(recipe)
    yield from (("warning", note) for note in notes)
    yield "ok", f"{len(files):,} files ({size(sum(file.stat().st_size for file in files))}) to upload from {folder}."
    if recipe.requirements:
        wanted = Path(os.path.normpath(folder / recipe.requirements))
        if not wanted.is_file():
            raise InputError(f"{folder} has no {recipe.requirements}. Correct `requirements`.")
        if wanted not in files and (case.remote or not os.path.isabs(recipe.requirements)):
            raise InputError(
                f"`requirements` names {wanted}, which is ignored or outside {folder}, and so not uploaded."
            )


def _secrets(case: _Case) -> Results:
    if not (recipe := case.recipe):
        return
    yield from (problems := [InputError(text) for text in secrets.problems(recipe)])
    if recipe.secrets and not problems:
        yield "ok", f"Set: {', '.join(recipe.secrets)}."
    yield from (("warning", note) for note in (wandb_login.missing_login(recipe), webhook.check(recipe)) if note)


def _limits(case: _Case) -> Results:
    if case.recipe and case.recipe.limits.deadline:
        if len({provider.capabilities.remote for provider in case.providers}) > 1:
            yield InputError(
                "orch cannot tell this computer's speed. Leave out limits.deadline, or the provider local."
            )
        if case.purpose != "resume":
            deadline_at(case.recipe, time.time())


def _tools(case: _Case) -> Results:
    for need in (need for provider in case.providers for need in provider.needs(case.recipe)):
        yield from (missing := _missing(need))
        if need.extra and not missing:
            yield "ok", f"The `{need.extra}` extra is installed."
    if all(provider.capabilities.remote for provider in case.providers):
        for need in Providers().here.needs(case.recipe and case.recipe.model_copy(update={"trackers": ()})):
            yield from (("warning", f"For --smoke: {error}") for error in _missing(need))


def _missing(need: Need) -> Sequence[OrchError]:
    errors = []
    try:
        for module in need.modules:
            require_extra(need.extra, module, need.purpose)
    except OrchError as error:
        errors.append(error)
    if missing := [program for program in need.programs if not shutil.which(program)]:
        how = "`sudo apt install openssh-client rsync` or `brew install rsync`; on Windows, use WSL"
        errors.append(OrchError(f"{need.purpose} needs {' and '.join(missing)}. Install with {how}."))
    return errors


def _cache(case: _Case) -> Results:
    try:
        folder = cache_dir("data").parent
    except OSError as error:
        raise OrchError(f"Cannot make {error.filename}: {error.strerror}. Set ORCH_CACHE to a folder.") from error
    yield _room(str(folder), folder, "ORCH_CACHE")


def _room(name: str, folder: Path, setting: str) -> tuple[Literal["ok", "warning"], str]:
    free = shutil.disk_usage(folder).free
    if free < _LOW_DISK_BYTES:
        return "warning", f"{name} has only {size(free)} free. Make room, or name another folder with {setting}."
    return "ok", f"{name} has {size(free)} free."


_CHECKS = {
    check.__name__.lstrip("_"): check
    for check in (_providers, _store, _model, _data, _workdir, _secrets, _limits, _tools, _cache)
}
