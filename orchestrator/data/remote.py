"""A preparation on another machine: what that is told, what it does, and where its result is found."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from orchestrator.data import shards
from orchestrator.data.building import Progress
from orchestrator.data.evaluated import EvalRows
from orchestrator.data.files import LocalFile
from orchestrator.data.mixing import source_names
from orchestrator.data.parts import Moved, StoredParts
from orchestrator.data.preparation import Inputs, Prepared, built, upload
from orchestrator.data.repair import damaged_files
from orchestrator.data.sources import Feed, find_feeds
from orchestrator.data.summary import Summary
from orchestrator.data.tokenizer import ModelTokenizer
from orchestrator.defaults.sequences import Room
from orchestrator.messages.errors import InputError
from orchestrator.recipe.schema import Data, DataSource
from orchestrator.recipe.training import OBJECTIVES, ObjectiveName
from orchestrator.runs import shared_folders
from orchestrator.runs.jobs.base import ResultKind
from orchestrator.runs.records import codec
from orchestrator.runs.records.layout import RunKeys
from orchestrator.runs.records.messages import WantedData, wanted_data_key
from orchestrator.runs.records.spec import RunSpec
from orchestrator.runs.records.training_inputs import Derived
from orchestrator.storage.base import Store
from orchestrator.storage.folder_sync import files_in
from orchestrator.system.cache import cache_dir, replace_text
from orchestrator.system.threads import in_parallel

Folders = dict[str, tuple[Path, list[Path]]]  # To upload: kind -> folder, files.

ORDER_FILE = "order.json"
_PATHS = ("path", "eval_path")


class PreparationOrder(codec.Record):
    data: Data
    uploaded: dict[str, tuple[str, str]]  # A path on the user's computer -> its upload's kind, and its place in that.
    elsewhere: str  # A hash of the files that are not sent.
    tokenizer: str
    borrowed: dict[str, str] | None = None
    notes: tuple[str, ...] = ()
    objective: ObjectiveName = "sft"
    room: Room | None = None
    evaluated: EvalRows = EvalRows()
    derived: tuple[Derived, ...] = ()


def run_name(key: str) -> str:
    """After all that the result depends on, so that asking again finds the same run."""
    return f"data-{key[:12]}"


def what_to_send(inputs: Inputs, key: str) -> Folders:
    """The order, with the tokenizer, and the data files that are on this computer. Takes settled inputs."""
    by_path: dict[str, dict[Path, None]] = {}
    for feed in inputs.feeds:
        for path, files in ((feed.source.path, feed.train), (feed.source.eval_path, feed.held_out)):
            if path and (local := [file.path for file in files if isinstance(file, LocalFile)]):
                by_path.setdefault(path, {}).update(dict.fromkeys(local))
    folders: Folders = {}
    uploaded = {}
    for number, (path, paths) in enumerate(by_path.items()):
        root = Path(path) if Path(path).is_dir() else Path(path).parent
        folders[f"data{number}"] = root, list(paths)
        uploaded[path] = f"data{number}", Path(path).relative_to(root).as_posix()
    tokenizer, workdir = inputs.tokenizer, cache_dir(f"data/orders/{key}")
    order = PreparationOrder(
        data=inputs.data,
        uploaded=uploaded,
        elsewhere=_digest(inputs.feeds),
        tokenizer=tokenizer.name,
        borrowed=tokenizer.borrowed,
        notes=tuple(inputs.notes),
        objective=inputs.objective.name,
        room=inputs.room,
        evaluated=inputs.evaluated,
        derived=inputs.derived,
    )
    replace_text(workdir / ORDER_FILE, codec.encode(order).decode())
    for name, content in tokenizer.files.items():
        (workdir / name).write_bytes(content)
    return folders | {"workdir": (workdir, [workdir / name for name in (ORDER_FILE, *tokenizer.files)])}


def ordered_inputs(uploads: Mapping[str, Path]) -> Inputs:
    """On the machine, from its copies of what was sent."""
    files = {path.name: path.read_bytes() for path in files_in(uploads["workdir"])}
    order = codec.decode(PreparationOrder, files.pop(ORDER_FILE), ORDER_FILE)
    here = {path: str(uploads[kind] / place) for path, (kind, place) in order.uploaded.items()}

    def moved(source: Data | DataSource) -> dict[str, object]:
        return {key: here.get(path, path) for key in _PATHS if (path := getattr(source, key))}

    data = order.data.with_sources(moved)
    data = data.model_copy(update=moved(data))
    feeds = order.evaluated.without_files(find_feeds(data, lambda text: None))
    if _digest(feeds) != order.elsewhere:  # Its finished files would be joined to others.
        raise InputError("The data has changed since this preparation began. Run `orch data RECIPE --remote` again.")
    for at, (name, source) in enumerate(zip(source_names(order.data), order.data.sources, strict=True)):
        feeds[at] = feeds[at]._replace(name=name, source=source)  # As the user knows them.
    tokenizer = ModelTokenizer(order.tokenizer, files, data.add_tokens, order.borrowed)
    decided = OBJECTIVES[order.objective], order.room, order.evaluated, order.derived
    return Inputs(order.data, feeds, tokenizer, list(order.notes), *decided)


def carry_out(inputs: Inputs, store: Store, run: str, folder: Path, progress: Progress, moved: Moved) -> Summary:
    """The summary goes last but for tidying, and says that the data is stored."""
    files = [file for feed in inputs.feeds for file in (*feed.train, *feed.held_out)]
    parts = StoredParts(store, f"{RunKeys(run).root}parts/", files, folder, moved)
    moved(parts.kept, 0, 0)
    if not (prepared := find_remote(store, run)):
        (folder / "shards").mkdir()
        prepared = Prepared(folder / "shards", built(inputs, folder / "shards", progress, parts))
        prefix = shards.prefix(prepared.info.fingerprint)

        def send() -> None:
            present = {entry.key: entry.size for entry in store.list(prefix)}

            def put(name: str) -> None:  # One by one, since the budget must know of each.
                if present.get(prefix + name) != (n_bytes := prepared.summary.files[name]):
                    store.put_file(prefix + name, prepared.folder / name)
                    moved(parts.kept, n_bytes, 0)

            in_parallel(put, prepared.summary.files)
            upload(prepared, store)

        progress("Storing the prepared data")
        # The supervisor then widens this machine's key to that folder, and the store's patience waits for it.
        codec.write(store, wanted_data_key(run), WantedData(fingerprint=prepared.info.fingerprint))
        shared_folders.share(store, [prefix], send)
        codec.write(store, _summary_key(run), prepared.summary)
    parts.remove()
    return prepared.summary


def find_remote(store: Store, run: str) -> Prepared | None:
    """Its files are in the store, and not in its folder."""
    summary = codec.read_if_whole(store, _summary_key(run), Summary)
    if summary is None or damaged_files(store, summary.info):
        return None
    return Prepared(cache_dir("data") / summary.info.fingerprint, summary)


def folders_made(store: Store, spec: RunSpec) -> set[str]:
    """What a run has prepared was paid for, and stays for as long as the run does."""
    summary = (
        codec.read_optional(store, _summary_key(spec.name), Summary)
        if spec.job.result is ResultKind.PREPARED_DATA
        else None
    )
    return {shards.prefix(summary.info.fingerprint)} if summary else set()


def _digest(feeds: Sequence[Feed]) -> str:
    files = (file for feed in feeds for file in (*feed.train, *feed.held_out) if not isinstance(file, LocalFile))
    return shards.digest(ascii([(file.name, file.version()) for file in files]).encode())


def _summary_key(run: str) -> str:
    return f"{RunKeys(run).root}prepared.json"
