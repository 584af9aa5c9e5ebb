"""The secrets that any worker on another computer needs. Those that are missing, or would expire, are refused."""

import os

from orchestrator import hub
from orchestrator.errors import InputError
from orchestrator.runs.records import RunSpec
from orchestrator.runs.store import Store


def named_by(spec: RunSpec) -> dict[str, str]:
    recipe = spec.recipe
    found = present(*recipe.secrets)
    # Even a model that starts from random weights has its config.json there, which may be gated.
    from_hub = recipe.model and "model" not in spec.uploads and "://" not in recipe.model
    if (from_hub or "HF_TOKEN" in recipe.secrets) and (token := hub.token()):
        found["HF_TOKEN"] = token
    if "wandb" in recipe.trackers:
        found |= present("WANDB_API_KEY")
    if missing := [name for name in recipe.secrets if name not in found]:
        raise InputError(
            f"The recipe's `secrets` name {', '.join(missing)}, which this shell does not have. "
            f"Run `export {missing[0]}=...`, then try again."
        )
    return found


def present(*names: str) -> dict[str, str]:
    return {name: os.environ[name] for name in names if os.environ.get(name)}


def refuse_expiring(spec: RunSpec, store: Store, what: str, expires_at: float | None) -> None:
    if expires_at is None or spec.local:
        return
    # Twice the estimate, since estimates miss and preemptions cost time.
    needed_hours = 2 * next(option for option in spec.options if option.offer.traits.remote).hours() + 0.5
    left_hours = max(0.0, expires_at - store.now()) / 3600
    if left_hours < needed_hours:
        raise InputError(
            f"{what} expire in {left_hours:.1f} h and a machine cannot renew them, but the run may take "
            f"{needed_hours:.1f} h. Create an access key that lasts, then set AWS_ACCESS_KEY_ID and "
            "AWS_SECRET_ACCESS_KEY and unset AWS_SESSION_TOKEN."
        )
