"""Store a run, and all that its workers will need."""

from orchestrator import data
from orchestrator.launch.checks import check_name_is_free
from orchestrator.launch.draft import Draft
from orchestrator.lineage.dependants import note_needs
from orchestrator.runs.books import shared
from orchestrator.runs.books.journal import Journal
from orchestrator.runs.books.lease import Lease
from orchestrator.runs.folders import content_digest, put_folder
from orchestrator.runs.locate import remember_store
from orchestrator.runs.people import this_person
from orchestrator.runs.records import Event, RunSpec, layout, write_spec


def upload(draft: Draft) -> RunSpec:
    """Returns the spec, which now says where the uploads are."""
    # Named by content, so sent only once.
    named = {kind: f"{layout.UPLOADS}{content_digest(*folder)}/" for kind, folder in draft.folders.items()}
    spec = draft.spec.but(uploads=draft.spec.uploads | named)

    def send() -> None:
        if draft.prepared:
            data.upload(draft.prepared, draft.store)
        for kind, (folder, files) in draft.folders.items():
            put_folder(draft.store, named[kind], folder, files)

    shared.share(draft.store, spec.shared_folders, send)
    note_needs(draft.store, spec)
    return spec


def create_run(draft: Draft) -> RunSpec:
    spec, store = upload(draft).but(launched_by=this_person()), draft.store
    check_name_is_free(store, spec.name)
    with Lease(store, spec.name) as lease:
        check_name_is_free(store, spec.name)  # Again, now that no other launch can get in between.
        write_spec(store, spec)
        lease.life = spec.life
        Journal(lease).record(Event(state="pending"))
    remember_store(store, spec.name)
    return spec
