"""Logs all attempts of a run to one Weights & Biases run."""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

import wandb

from orchestrator.recipe.secrets import without_secrets
from orchestrator.runs.records.layout import RunKeys
from orchestrator.runs.records.spec import RunSpec
from orchestrator.storage.base import Store
from orchestrator.storage.retrying import with_retries

_RETRY_TIMEOUT_S = 300.0


class Wandb:
    """Logs to Weights & Biases. Online, each attempt resumes the run at the step that the service reports.

    Offline there is no service to ask, and a killed machine takes its file with it. So each attempt writes the run from
    its first step, and an attempt that ends normally leaves that file under `<run>/wandb/` in the store.
    """

    def __init__(self, store: Store, spec: RunSpec, scratch: Path) -> None:
        recipe, env = without_secrets(spec.recipe), os.environ
        self._store, self._prefix = store, RunKeys(spec.name).root + "wandb/"
        self._id = hashlib.sha256(f"{spec.name} {spec.created_at}".encode()).hexdigest()[:16]
        # The provider passes the user's login on in these variables.
        has_key = env.get("WANDB_API_KEY") or env.get("WANDB_IDENTITY_TOKEN_FILE")
        self._mode = cast(Any, env.get("WANDB_MODE") or ("online" if has_key else "offline"))
        self._run = wandb.init(
            id=self._id,
            name=spec.name,
            project=env.get("WANDB_PROJECT", "orch"),
            group=spec.group,
            config=recipe.model_dump(mode="json", exclude_none=True, exclude={"env", "notify"}),
            dir=scratch,
            mode=self._mode,
            resume="allow" if self._mode == "online" else None,
            settings=wandb.Settings(console="off", silent=True, disable_git=True, x_disable_meta=True),
        )
        self.last_step = int(self._run.starting_step) - 1 if self._run.resumed else -1

    def add(self, step: int, at: float, values: Mapping[str, float]) -> None:
        self._run.log({**values, "_timestamp": at}, step=step, commit=True)

    def close(self) -> None:
        file = Path(self._run.settings.sync_file)
        self._run.finish()
        wandb.teardown()  # The file is complete only once wandb's background process has exited.
        if self._mode == "offline":
            key = f"{self._prefix}offline-run-{self._id}/{file.name}"
            with_retries(lambda: self._store.put_file(key, file), _RETRY_TIMEOUT_S)
