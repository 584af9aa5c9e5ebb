"""Stores a new run, with all the files that its workers will need."""

from collections.abc import Iterable
from dataclasses import replace

from orchestrator.data import preparation
from orchestrator.data.images.folders import privacy_samples
from orchestrator.launch.checks import check_name_is_free
from orchestrator.launch.prepare import LaunchPlan
from orchestrator.lineage.dependants import check_sources, mark_dependencies
from orchestrator.messages.errors import InputError
from orchestrator.runs import shared_folders
from orchestrator.runs.journal import Journal
from orchestrator.runs.lease import Lease
from orchestrator.runs.locate import remember_store
from orchestrator.runs.people import current_user
from orchestrator.runs.records import layout
from orchestrator.runs.records.identity import write_spec
from orchestrator.runs.records.layout import RunKeys
from orchestrator.runs.records.locations import relocate_spec
from orchestrator.runs.records.spec import RunSpec
from orchestrator.runs.records.state import Event
from orchestrator.runs.store_identity import machine_prefix
from orchestrator.storage.base import Store
from orchestrator.storage.folder_sync import content_digest, put_folder
from orchestrator.storage.permissions import closed_bits_of_files, local_files


def upload(launch_plan: LaunchPlan, *, is_new: bool = False) -> RunSpec:
    """Uploads the plan's prepared data and folders, and returns its spec with the uploads' prefixes filled in."""
    store, recipe = launch_plan.store, launch_plan.spec.recipe
    check_sources(store, launch_plan.spec, is_new=is_new)
    # An upload is named by its content, so the same files are sent only once.
    prefixes = {kind: f"{layout.UPLOADS}{content_digest(*folder)}/" for kind, folder in launch_plan.folders.items()}
    spec = launch_plan.spec.replace(uploads=launch_plan.spec.uploads | prefixes)

    def send() -> None:
        if launch_plan.prepared:
            paths = (
                [path for source in recipe.data.sources for path in (source.path, source.eval_path)]
                if recipe.data
                else []
            )
            paths += [file for folder in launch_plan.prepared.summary.image_folders for file in privacy_samples(folder)]
            preparation.upload(launch_plan.prepared, _as_private_as(store, paths))
        for kind, (folder, files) in launch_plan.folders.items():
            if kind == "eval":  # orch wrote this folder from the user's prompts, so it is as private as their file.
                private = _as_private_as(store, [recipe.eval.path])
                if images := files[1:]:  # They follow the request, and all have the mode that their sources allow.
                    private = private.restricted(closed_bits_of_files(str(images[0])))
                put_folder(private, prefixes[kind], folder, files)
            else:
                put_folder(store, prefixes[kind], folder, files, keep_private=True)

    shared_folders.upload_protected(store, spec.shared_folders, send)
    mark_dependencies(store, spec)
    return spec


def create_run(launch_plan: LaunchPlan) -> RunSpec:
    """Uploads the plan's files, stores the run as pending, and returns its spec. Nothing is rented."""
    store = launch_plan.store
    if launch_plan.spec.stored_at:  # A sweep stored this plan earlier, perhaps before the store was moved.
        launch_plan = replace(launch_plan, spec=relocate_spec(launch_plan.spec, store.url))
    spec = upload(launch_plan, is_new=True).replace(launched_by=current_user(), stored_at=store.url)
    check_name_is_free(store, spec.name)
    machine_prefix(store)  # This gives a new store its identity.
    with Lease(store, spec.name) as lease:
        # The lease keeps any other launch from taking the name after this check.
        check_name_is_free(store, spec.name)
        write_spec(store, spec)
        try:
            check_sources(store, spec, is_new=True)  # Any deletion that begins after this check will find this run.
        except InputError:
            store.delete([RunKeys(spec.name).spec, RunKeys(spec.name).backup_spec])
            raise
        lease.run_uid = spec.run_uid
        Journal(lease).record(Event(state="pending"))
    remember_store(store, spec.name)
    return spec


def _as_private_as(store: Store, locations: Iterable[str | None]) -> Store:
    """Returns a view of the store whose new files are as private as these files, folders or patterns are."""
    for file, folder in (pair for location in locations for pair in local_files(location)):
        store = store.as_private_as(file, folder)
    return store
