"""The checks before a launch, which `orch doctor` shows and a launch enforces. They rent nothing."""

import os
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from orchestrator.data.preparation import prepare, warnings_for
from orchestrator.data.sources import find_feeds
from orchestrator.data.tokenizing.tokenizer import load_tokenizer
from orchestrator.files.folder import LocalFile
from orchestrator.launch import rewards, workdir
from orchestrator.launch.smoke import SUBSTITUTION_ADVICE
from orchestrator.launch.teacher import check_teacher
from orchestrator.messages.errors import InputError, OrchError, require_extra
from orchestrator.messages.units import duration, size
from orchestrator.models.config import read_config
from orchestrator.models.context import with_extended_context
from orchestrator.models.files import check_weights
from orchestrator.models.support import check_trainable
from orchestrator.models.weights import WeightFiles
from orchestrator.providers import secrets, wandb_login
from orchestrator.providers.base import Provider, RequiredSoftware
from orchestrator.providers.registry import Providers, limit_to_flag
from orchestrator.recipe.schema import Compute, Recipe
from orchestrator.recipe.values import deadline_time
from orchestrator.runs.journal import is_run
from orchestrator.runs.locate import DEFAULT_STORE, store_url
from orchestrator.runs.records.layout import RunKeys
from orchestrator.runs.records.spec import RunSpec
from orchestrator.storage.access import as_bucket
from orchestrator.storage.base import Store
from orchestrator.storage.open import open_store
from orchestrator.storage.probe import probe
from orchestrator.supervisor import webhook
from orchestrator.system.cache import cache_dir, nearest_existing
from orchestrator.system.threads import in_background

TIMEOUT_S = 180.0  # GCP's first check takes a minute, and a new IAM role may take as long to work.
_STORE_RETRY_TIMEOUT_S = 3.0
_SAMPLE_ROWS = 2000
_LOW_DISK_BYTES = 5e9
_WITHOUT_AN_ACCOUNT = (
    "To try orch on this computer, with no account:",
    "  orch launch recipes/quickstart.yaml --provider local    a small model, for real",
    "  orch launch RECIPE --smoke                              your recipe, shrunken, for a few steps",
)

Purpose = Literal["doctor", "launch", "smoke", "resume"]
# A check yields what it finds, and may end by raising one failure.
CheckResults = Iterator[tuple[Literal["ok", "warning"], str] | OrchError]


@dataclass(frozen=True)
class Finding:
    """One result of a check, which is one row of `orch doctor`'s table."""

    check: str
    status: Literal["ok", "warning", "failed"]
    message: str  # The message of a warning or a failure includes the fix.
    bad_input: bool = False
    seconds: float | None = None  # Only a stage of `orch doctor --rent` has a duration and a cost.
    usd: float | None = None

    def with_time_and_cost(self, seconds: float, usd: float) -> "Finding":
        return replace(self, seconds=seconds, usd=usd)


@dataclass(frozen=True)
class _Setup:
    """The set-up that is being checked."""

    recipe: Recipe | None
    providers: dict[Provider, list[str]]
    store_url: str
    purpose: Purpose

    @property
    def remote(self) -> bool:
        return any(provider.capabilities.remote for provider in self.providers)


def run_checks(
    recipe: Recipe | None, *, store: str | None = None, provider: str | None = None, purpose: Purpose = "doctor"
) -> list[Finding]:
    """Runs all checks in parallel, and returns their findings. For `doctor`, a check that hangs counts as failed."""
    providers = Providers().chosen(limit_to_flag(recipe.compute if recipe else Compute(), provider))
    setup = _Setup(recipe, providers, store_url(store, recipe) or DEFAULT_STORE, purpose)
    futures = {name: in_background(_run_check, name, check, setup) for name, check in _CHECKS.items()}
    findings, deadline = [], time.monotonic() + TIMEOUT_S
    for name, future in futures.items():
        try:
            findings += future.result(max(0.0, deadline - time.monotonic()) if purpose == "doctor" else None)
        except TimeoutError:
            findings.append(Finding(name, "failed", f"No answer in {duration(TIMEOUT_S)}. Check the network."))
    return findings


def enforce(recipe: Recipe, store: str | None, purpose: Purpose) -> list[Finding]:
    """Runs all checks, and returns their findings. Raises one error that lists every failure."""
    findings = run_checks(recipe, store=store, purpose=purpose)
    if not (failed := [finding for finding in findings if finding.status == "failed"]):
        return findings
    # Missing tools come first, since nothing works without them.
    failed.sort(key=lambda finding: finding.check != "tools")
    checks, lines = {finding.check for finding in failed}, list[str]()
    for finding in failed:  # A repeated reason is left out, as when an unreadable model has no tokenizer either.
        lines += [] if finding.message.endswith(tuple(lines)) else [finding.message]
    if len(lines) > 1 or "providers" in checks:
        numbered = (f"{number}. {text}".replace("\n", "\n   ") for number, text in enumerate(lines, 1))
        lines = ["Nothing was rented. To launch, set up:", *numbered, "`orch doctor RECIPE` checks each of these."]
    if "providers" in checks:
        lines += _WITHOUT_AN_ACCOUNT
    if purpose == "smoke" and checks & {"model", "data"}:
        lines.append(SUBSTITUTION_ADVICE)
    raise (InputError if failed[0].bad_input else OrchError)("\n".join(lines))


def check_name_is_free(store: Store, run: str) -> None:
    """Raises InputError if the store already has a run of this name, or other files in the run's folder."""
    keys = RunKeys(run)
    if is_run(store, run):
        raise InputError(
            f"A run named {run} already exists in {store.url}. Continue it with `orch resume {run}`, "
            f"remove it with `orch delete {run}`, or choose another name with --name."
        )
    # A run owns its whole folder, so `orch delete` would remove any other files in it.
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
    # A bench trial has no work to lose.
    if not spec.job.runs_users_script or is_renewed_elsewhere or spec.is_bench_trial or not as_bucket(store):
        return
    from orchestrator.credentials.worker_keys import short_lifetime_s  # boto3 is slow to import.

    if lifetime_s := short_lifetime_s(store, spec):
        can_detach = not (spec.needs_this_computer or spec.group)
        raise OrchError(
            f"A machine's key to the bucket lasts {duration(lifetime_s)}, and this script needs longer. If this "
            "computer slept, the script would be stopped, and might lose its work. "
            f"{'Add --detach, or set' if can_detach else 'Set'} a lasting, dedicated key for the bucket in "
            "ORCH_STORE_ACCESS_KEY_ID and ORCH_STORE_SECRET_ACCESS_KEY."
        )


def deadline_at(recipe: Recipe, now: float) -> float | None:
    """Returns `limits.deadline` as a time, if it is set. Raises InputError if it has passed."""
    deadline = deadline_time(recipe.limits.deadline, now) if recipe.limits.deadline else None
    if deadline is not None and deadline <= now:
        raise InputError(f"limits.deadline {recipe.limits.deadline} is in the past.")
    return deadline


def _run_check(name: str, check: Callable[[_Setup], CheckResults], setup: _Setup) -> list[Finding]:
    """Runs one check, and turns what it yields or raises into findings."""
    results: list[tuple[Literal["ok", "warning"], str] | Exception] = []
    try:
        results.extend(check(setup))
    except (OrchError, OSError) as error:
        results.append(error)
    return [
        Finding(name, "failed", str(result), isinstance(result, InputError))
        if isinstance(result, Exception)
        else Finding(name, *result)
        for result in results
    ]


def _check_providers(setup: _Setup) -> CheckResults:
    futures = [
        in_background(provider.accounts, names)
        for provider, names in setup.providers.items()
        if provider.capabilities.remote
    ]
    ready = [name for future in futures for name in future.result().ready]
    fixes = [f"{name}: {problem}" for future in futures for name, problem in future.result().problems.items()]
    if futures and not ready:
        hint = "To train on this computer instead, add --provider local."
        raise OrchError("\n".join(["No GPU provider is ready. One is enough:", *fixes, hint]))
    if futures:
        yield "ok", f"Ready: {', '.join(ready)}."
    yield from (("warning", fix) for fix in fixes)
    for provider in setup.providers if setup.purpose == "doctor" else ():
        yield from _check_rights(provider, ready)
    is_guest = any(provider.capabilities.shared for provider in setup.providers)
    if setup.recipe and is_guest and "CUDA_VISIBLE_DEVICES" in setup.recipe.env:
        raise InputError(
            "`env` sets CUDA_VISIBLE_DEVICES, so the job could take another run's GPU. A cluster sets it itself. "
            "Give a host its `devices` instead, like {address: me@box, devices: [0]}."
        )


def _check_store(setup: _Setup) -> CheckResults:
    store = open_store(setup.store_url)
    store = store.with_retry_timeout(_STORE_RETRY_TIMEOUT_S) if setup.purpose == "doctor" else store
    if store.url.startswith("s3://"):
        for problem in probe(store):
            yield OrchError(problem) if setup.purpose == "doctor" else ("warning", problem)
        yield "ok", f"{store.url} can be written, listed, read and cleaned."
        if setup.remote and setup.purpose == "doctor":  # A launch learns the same while it plans.
            yield from _check_machine_keys(store)
    else:  # A folder is not probed, since the probe would create it.
        nearest = nearest_existing(Path(store.url))
        for provider in (provider for provider in setup.providers if provider.capabilities.remote):
            provider.check_folder_store(Path(store.url))
        if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
            raise OrchError(f"{nearest} is not a folder that you can write in. Name another with --store.")
        yield _check_free_space(store.url, nearest, "--store")
    if setup.recipe and setup.purpose != "resume":
        try:
            check_name_is_free(store, setup.recipe.name)
        except InputError as error:
            # `doctor` only warns, since the launch may be given another name with --name.
            yield ("warning", str(error)) if setup.purpose == "doctor" else error


def _check_machine_keys(store: Store) -> CheckResults:
    """Reports how far a machine's key to the bucket reaches, and whether a detached supervisor can get a key."""
    from orchestrator.credentials import supervisor_keys, worker_keys  # boto3 is slow to import.

    if unrestricted := worker_keys.fallback_key(worker_keys.bucket_of(store)):
        yield "warning", f"Machines get your dedicated key, which opens every run there. {unrestricted.why}"
    else:
        yield "ok", "Machines get keys that open only their own run."
    try:
        supervisor_keys.for_store(store, None)
    except OrchError as error:
        yield "warning", f"For --detach: {error}"


def _check_rights(provider: Provider, ready: Sequence[str]) -> CheckResults:
    rights = provider.check_permissions(ready)
    for right in rights:
        if right.problem:
            yield OrchError(right.problem) if right.needed else ("warning", right.problem)
    if rights and not any(right.problem for right in rights):
        yield "ok", "The account has every right that `orch doctor --policy` lists, and the machines' roles exist."


def _check_model(setup: _Setup) -> CheckResults:
    recipe = setup.recipe
    if recipe and recipe.model and not recipe.command and setup.purpose != "resume":
        check_trainable(recipe, config := read_config(recipe.model, recipe.revision))
        with_extended_context(config, recipe)  # This raises if the model's context cannot be extended.
        if with_weights := setup.purpose != "smoke" and not (recipe.training.from_scratch or recipe.start.weights):
            check_weights(recipe)
            WeightFiles(recipe.model, recipe.revision).index()
        yield "ok", f"{recipe.model}: its config{' and weights' * with_weights} can be read."


def _check_teacher(setup: _Setup) -> CheckResults:
    if setup.recipe and setup.recipe.teacher and setup.purpose != "resume":
        check_teacher(setup.recipe, with_weights=setup.purpose != "smoke")
        yield "ok", f"{setup.recipe.distill.teacher} can be read, and shares the model's tokenizer."


def _check_rewards(setup: _Setup) -> CheckResults:
    """Tries the rewards. A resumed run may lack its data here, so its functions are only loaded."""
    if not (recipe := setup.recipe) or not recipe.grpo.reward:
        return
    if setup.purpose != "resume":
        yield from (("warning", note) for note in rewards.try_rewards(recipe))
        yield "ok", f"Tried on the first rows: {', '.join(reward.name for reward in recipe.grpo.reward)}."
    elif rewards.has_reward_files(recipe):
        rewards.try_loading(recipe)
    if setup.remote and rewards.has_reward_files(recipe):
        rewards.check_reward_packages(recipe)


def _check_data(setup: _Setup) -> CheckResults:
    """Checks the data files and the tokenizer. Only `doctor` prepares a sample, since a launch prepares every row."""
    recipe = setup.recipe
    if not (recipe and recipe.data) or recipe.command or setup.purpose == "resume":
        return
    feeds = find_feeds(recipe.data, lambda note: None)
    remote_feeds = [
        feed for feed in feeds if not all(isinstance(file, LocalFile) for file in feed.train + feed.held_out)
    ]
    # Remote data is not sampled, since its first file may be gigabytes.
    for feed in remote_feeds if setup.purpose == "doctor" else ():
        files = feed.train + feed.held_out
        files[0].check_access()
        yield "ok", f"{feed.source.path} has {len(files):,} data file(s). `orch data` downloads and checks the rows."
    try:
        load_tokenizer(recipe)
    except OrchError as error:
        raise type(error)(f"There is no tokenizer to prepare the data with. {error}") from error
    if not remote_feeds and setup.purpose == "doctor":
        max_rows = min(recipe.data.max_rows or _SAMPLE_ROWS, _SAMPLE_ROWS)
        prepared = prepare(recipe.changed("data", max_rows=max_rows))
        warnings = warnings_for(recipe, prepared)
        rows = f"{'The first' if prepared.info.rows >= max_rows else 'All'} {prepared.info.rows:,} rows"
        yield "ok", f"{rows} read as: {'; '.join(prepared.summary.shapes)}."
        yield from (("warning", warning) for warning in warnings)


def _check_workdir(setup: _Setup) -> CheckResults:
    """Checks the files to upload. A run resumed on a computer without its workdir uses the copy in the store."""
    recipe = setup.recipe
    if not (recipe and recipe.workdir) or (setup.purpose == "resume" and not os.path.isdir(recipe.workdir)):
        return
    folder = Path(recipe.workdir)
    files, notes = workdir.select_for_command(recipe)
    yield from (("warning", note) for note in notes)
    yield "ok", f"{len(files):,} files ({size(sum(file.stat().st_size for file in files))}) to upload from {folder}."
    if recipe.requirements:
        requirements = Path(os.path.normpath(folder / recipe.requirements))
        if not requirements.is_file():
            raise InputError(f"{folder} has no {recipe.requirements}. Correct `requirements`.")
        if requirements not in files and (setup.remote or not os.path.isabs(recipe.requirements)):
            raise InputError(
                f"`requirements` names {requirements}, which is ignored or outside {folder}, and so not uploaded."
            )


def _check_secrets(setup: _Setup) -> CheckResults:
    if not (recipe := setup.recipe):
        return
    yield from (problems := [InputError(text) for text in secrets.secret_problems(recipe)])
    if recipe.secrets and not problems:
        yield "ok", f"Set: {', '.join(recipe.secrets)}."
    yield from (("warning", note) for note in (wandb_login.missing_login(recipe), webhook.check(recipe)) if note)


def _check_limits(setup: _Setup) -> CheckResults:
    if setup.recipe and setup.recipe.limits.deadline:
        if len({provider.capabilities.remote for provider in setup.providers}) > 1:
            yield InputError(
                "orch cannot tell this computer's speed. Leave out limits.deadline, or the provider local."
            )
        if setup.purpose != "resume":
            deadline_at(setup.recipe, time.time())


def _check_tools(setup: _Setup) -> CheckResults:
    for need in (need for provider in setup.providers for need in provider.needs(setup.recipe)):
        yield from (missing := _missing_tools(need))
        if need.extra and not missing:
            yield "ok", f"The `{need.extra}` extra is installed."
    if all(provider.capabilities.remote for provider in setup.providers):
        for need in Providers().local.needs(setup.recipe and setup.recipe.model_copy(update={"trackers": ()})):
            yield from (("warning", f"For --smoke: {error}") for error in _missing_tools(need))


def _missing_tools(need: RequiredSoftware) -> Sequence[OrchError]:
    """Returns an error for the missing extra and for the missing programs, if any."""
    errors = []
    try:
        for module in need.modules:
            require_extra(need.extra, module, need.purpose)
    except OrchError as error:
        errors.append(error)
    if missing := [program for program in need.programs if not shutil.which(program)]:
        how = "`sudo apt install openssh-client rsync` or `brew install rsync`; on Windows, use WSL"
        how = "your package manager" if "kubectl" in missing else how
        errors.append(OrchError(f"{need.purpose} needs {' and '.join(missing)}. Install with {how}."))
    return errors


def _check_cache(setup: _Setup) -> CheckResults:
    try:
        folder = cache_dir("data").parent
    except OSError as error:
        raise OrchError(f"Cannot make {error.filename}: {error.strerror}. Set ORCH_CACHE to a folder.") from error
    yield _check_free_space(str(folder), folder, "ORCH_CACHE")


def _check_free_space(name: str, folder: Path, setting: str) -> tuple[Literal["ok", "warning"], str]:
    free = shutil.disk_usage(folder).free
    if free < _LOW_DISK_BYTES:
        return "warning", f"{name} has only {size(free)} free. Make room, or name another folder with {setting}."
    return "ok", f"{name} has {size(free)} free."


_CHECKS = {
    "providers": _check_providers,
    "store": _check_store,
    "model": _check_model,
    "data": _check_data,
    "teacher": _check_teacher,
    "rewards": _check_rewards,
    "workdir": _check_workdir,
    "secrets": _check_secrets,
    "limits": _check_limits,
    "tools": _check_tools,
    "cache": _check_cache,
}
