"""Plans the preparation of data on a rented machine. That is a run too, so it has a supervisor and a budget."""

from orchestrator.data import remote
from orchestrator.data.measurement import estimate_size
from orchestrator.data.preparation import Inputs, Prepared, record_last_prepared
from orchestrator.data.prepared.build import Progress
from orchestrator.files import hub
from orchestrator.files.hub import HubFile
from orchestrator.launch import checks
from orchestrator.launch.options import LaunchOptions
from orchestrator.launch.placement import JobDefinition
from orchestrator.launch.prepare import LaunchPlan, plan_job
from orchestrator.messages.errors import InputError, OrchError
from orchestrator.models.pinning import pin_revisions
from orchestrator.providers.registry import with_provider, without_hosts
from orchestrator.providers.secrets import HUB_TOKEN
from orchestrator.recipe.schema import Compute, Limits, Recipe
from orchestrator.runs.jobs.base import CpuWork
from orchestrator.runs.jobs.prepare import PrepareJob
from orchestrator.runs.journal import is_run
from orchestrator.runs.locate import DEFAULT_STORE, store_url
from orchestrator.storage.open import open_store

# Packing reports no progress, so the stall timeout is lengthened by this rate, which is far below the real one.
_PACKING_TOKENS_PER_MINUTE = 10**9


class RemotePreparation:
    """The run that prepares a recipe's data. Its name follows from its inputs, so a repeated command finds it again."""

    def __init__(self, recipe: Recipe, store: str | None, provider: str | None, progress: Progress) -> None:
        self._recipe = pin_revisions(without_hosts(with_provider(recipe, provider), "--remote"))
        self._inputs, self._progress = Inputs.of(self._recipe, progress), progress
        self._key = self._inputs.key()
        self.run = remote.run_name(self._key)
        self.store = open_store(store_url(store, recipe) or DEFAULT_STORE)

    def result(self) -> Prepared | None:
        """Returns the prepared data if the store has it, and remembers its size on this computer."""
        if prepared := remote.find_remote(self.store, self.run):
            record_last_prepared(self._recipe, prepared.info)
        return prepared

    def has_run(self) -> bool:
        """Returns whether the run is stored. If the store fails, the launch's checks are run to say what is wrong."""
        try:
            return is_run(self.store, self.run)
        except OrchError:
            checks.enforce(self._job_recipe(0), self.store.url, "launch")
            raise

    def plan(self) -> LaunchPlan:
        """Plans the run. A sample is prepared on this computer first, so that unreadable rows cost nothing."""
        self._progress("Trying a sample of the rows")
        inputs = self._inputs.with_derived_settings(self._progress)
        size = estimate_size(inputs.data, inputs.feeds, inputs.tokenizer, inputs.objective)
        if problem := size.problem or inputs.length_refusal(size.too_long):
            raise InputError(problem)
        if size.has_image_files:
            raise InputError(
                "--remote takes images that are within their rows, or on the hub. These are files of their own, which "
                "a rented machine cannot reach. Leave out --remote."
            )
        tokens = round(size.info.tokens / (1 - inputs.data.eval_fraction))
        recipe, folders = self._job_recipe(tokens), remote.folders_to_upload(inputs, self._key)
        self._progress("Checking the set-up")
        checks.enforce(recipe, self.store.url, "launch")
        sent_bytes = sum(file.stat().st_size for _, files in folders.values() for file in files)
        from_hub = all(isinstance(file, HubFile) for feed in inputs.feeds for file in feed.train)
        work = CpuWork(
            tokens=tokens,
            core_s=size.core_s,
            download_bytes=size.remote_bytes + sent_bytes,
            stored_bytes=sent_bytes + (0 if from_hub else size.remote_bytes),
        )
        self._progress("Planning")
        return plan_job(JobDefinition(recipe, PrepareJob(work=work)), self.store, LaunchOptions(), folders=folders)

    def _reads_private_data(self) -> bool:
        """Returns whether the machine downloads a data set that is gated or private."""
        sources = self._inputs.data.sources
        locations = [(source.path, source.revision) for source in sources] + [
            (source.eval_path, None) for source in sources
        ]
        locations += [(self._inputs.data.eval_path, None)]
        return any(
            hub.needs_token(path, revision, "dataset") for path, revision in locations if path and hub.is_hub_id(path)
        )

    def _job_recipe(self, tokens: int) -> Recipe:
        """Returns the recipe of the preparation's own run, with the providers and limits of the training recipe."""
        training_recipe, compute = self._recipe, self._recipe.compute
        market = "auto" if compute.market == "deadline" else compute.market
        return Recipe(
            name=self.run,
            command=PrepareJob.command(),
            secrets=(HUB_TOKEN,) if hub.token() and self._reads_private_data() else (),
            compute=Compute(providers=compute.providers, regions=compute.regions, market=market),
            limits=Limits(
                budget_usd=training_recipe.limits.budget_usd,
                capacity_wait_hours=training_recipe.limits.capacity_wait_hours,
                stall_minutes=training_recipe.limits.stall_minutes + tokens // _PACKING_TOKENS_PER_MINUTE,
            ),
            notify=training_recipe.notify,
        )
