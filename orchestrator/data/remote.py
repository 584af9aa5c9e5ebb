"""Prepare data on a rented machine: what is sent to the machine, what it does, and where its result is found.

The machine stores each file's tokens as it finishes the file, so losing the machine loses little work.
"""

import io
import json
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

import numpy as np
import zstandard

from orchestrator.data.hold_out import EvalRows
from orchestrator.data.images.loading import LoadedImage
from orchestrator.data.mixing import source_names
from orchestrator.data.preparation import Inputs, Prepared, build_shards, upload
from orchestrator.data.prepared import shards
from orchestrator.data.prepared.build import Progress
from orchestrator.data.prepared.repair import damaged_files
from orchestrator.data.prepared.shards import MAX_FILE_BYTES
from orchestrator.data.prepared.summary import Summary
from orchestrator.data.sources import Feed, find_feeds
from orchestrator.data.tally import Occurrences, Tally
from orchestrator.data.tokenizing.chunks import Chunk
from orchestrator.data.tokenizing.tokenizer import ModelTokenizer
from orchestrator.defaults.sequences import Room
from orchestrator.files.base import InputFile
from orchestrator.files.folder import LocalFile
from orchestrator.messages.errors import InputError, OrchError
from orchestrator.models.images import Size
from orchestrator.recipe.schema import Data, DataSource
from orchestrator.recipe.training import OBJECTIVES, ObjectiveName
from orchestrator.runs import shared_folders
from orchestrator.runs.jobs.base import ResultKind
from orchestrator.runs.records import codec
from orchestrator.runs.records.layout import RunKeys
from orchestrator.runs.records.messages import WantedData, wanted_data_key
from orchestrator.runs.records.spec import RunSpec
from orchestrator.runs.records.training_inputs import DerivedSetting, ImageProcessor
from orchestrator.storage.base import Store
from orchestrator.storage.folder_sync import files_in
from orchestrator.system.cache import cache_dir, replace_text
from orchestrator.system.threads import in_background, in_parallel

# This maps each upload's name to its folder and the files to send from it.
Folders = dict[str, tuple[Path, list[Path]]]
# This callback takes the number of files that are stored so far, and the bytes that were just sent and fetched.
OnTransfer = Callable[[int, int, int], None]

REQUEST_FILE = "order.json"
_PATH_SETTINGS = ("path", "eval_path")


class PreparationRequest(codec.Record):
    """What the machine needs to rebuild the `Inputs` of a preparation. It is uploaded with the tokenizer's files."""

    data: Data
    # This maps a path on the user's computer to its upload's name, and its path within that upload.
    uploaded: dict[str, tuple[str, str]]
    # This is a hash of the names and versions of the files that the machine downloads itself.
    remote_files_digest: Annotated[str, codec.stored_as("elsewhere")]
    tokenizer: str  # This is the tokenizer's name.
    recipe_templates: Annotated[dict[str, str] | None, codec.stored_as("borrowed")] = None
    notes: tuple[str, ...] = ()
    objective: ObjectiveName = "sft"
    keeps_columns: bool = False
    room: Room | None = None
    evaluated: EvalRows = EvalRows()
    derived: tuple[DerivedSetting, ...] = ()
    image_processor: ImageProcessor | str = "the model reads only text"


def run_name(key: str) -> str:
    """Names the run after the cache key, so that asking for the same data again finds the same run."""
    return f"data-{key[:12]}"


def folders_to_upload(inputs: Inputs, key: str) -> Folders:
    """Returns the uploads: the request with the tokenizer, and the data files that are on this computer.

    The inputs must have their derived settings.
    """
    files_by_path: dict[str, dict[Path, None]] = {}
    for feed in inputs.feeds:
        for path, files in ((feed.source.path, feed.train), (feed.source.eval_path, feed.held_out)):
            if path and (local := [file.path for file in files if isinstance(file, LocalFile)]):
                files_by_path.setdefault(path, {}).update(dict.fromkeys(local))
    folders: Folders = {}
    uploaded = {}
    for number, (path, paths) in enumerate(files_by_path.items()):
        root = Path(path) if Path(path).is_dir() else Path(path).parent
        folders[f"data{number}"] = root, list(paths)
        uploaded[path] = f"data{number}", Path(path).relative_to(root).as_posix()
    tokenizer, workdir = inputs.tokenizer, cache_dir(f"data/orders/{key}")
    request = PreparationRequest(
        data=inputs.data,
        uploaded=uploaded,
        remote_files_digest=_remote_files_digest(inputs.feeds),
        tokenizer=tokenizer.name,
        recipe_templates=tokenizer.recipe_templates,
        notes=tuple(inputs.notes),
        objective=inputs.objective.name,
        keeps_columns=inputs.objective.keeps_columns,
        room=inputs.room,
        evaluated=inputs.evaluated,
        derived=inputs.derived,
        image_processor=tokenizer.image_processor,
    )
    replace_text(workdir / REQUEST_FILE, codec.encode(request).decode())
    for name, content in tokenizer.files.items():
        (workdir / name).write_bytes(content)
    return folders | {"workdir": (workdir, [workdir / name for name in (REQUEST_FILE, *tokenizer.files)])}


def inputs_from_uploads(uploads: Mapping[str, Path]) -> Inputs:
    """Rebuilds the inputs on the machine, from its copies of the uploads."""
    files = {path.name: path.read_bytes() for path in files_in(uploads["workdir"])}
    request = codec.decode(PreparationRequest, files.pop(REQUEST_FILE), REQUEST_FILE)
    local_path_of = {path: str(uploads[kind] / relative) for path, (kind, relative) in request.uploaded.items()}

    def local_paths(source: Data | DataSource) -> dict[str, object]:
        return {key: local_path_of.get(path, path) for key in _PATH_SETTINGS if (path := getattr(source, key))}

    data = request.data.with_sources(local_paths)
    data = data.model_copy(update=local_paths(data))
    feeds = request.evaluated.without_files(find_feeds(data, lambda text: None))
    # If this went on, the parts that are already stored would be joined to those of different data.
    if _remote_files_digest(feeds) != request.remote_files_digest:
        raise InputError("The data has changed since this preparation began. Run `orch data RECIPE --remote` again.")
    for index, (name, source) in enumerate(zip(source_names(request.data), request.data.sources, strict=True)):
        feeds[index] = feeds[index]._replace(name=name, source=source)  # Messages use the paths that the user gave.
    tokenizer = ModelTokenizer(
        request.tokenizer, files, data.add_tokens, request.recipe_templates, request.image_processor
    )
    objective = replace(OBJECTIVES[request.objective], keeps_columns=request.keeps_columns)
    other_fields = objective, request.room, request.evaluated, request.derived
    return Inputs(request.data, feeds, tokenizer, list(request.notes), *other_fields)


def prepare_and_store(
    inputs: Inputs, store: Store, run: str, folder: Path, progress: Progress, on_transfer: OnTransfer
) -> Summary:
    """Prepares the data on the machine and uploads it, unless an earlier attempt has done so.

    The summary is written after the data, and shows that the data is stored. Only the cleanup follows it.
    """
    files = [file for feed in inputs.feeds for file in (*feed.train, *feed.held_out)]
    parts = StoredParts(store, f"{RunKeys(run).root}parts/", files, folder, on_transfer)
    on_transfer(parts.files_stored, 0, 0)
    if not (prepared := find_remote(store, run)):
        (folder / "shards").mkdir()
        prepared = Prepared(folder / "shards", build_shards(inputs, folder / "shards", progress, parts))
        prefix = shards.prefix(prepared.info.fingerprint)

        def send() -> None:
            present = {entry.key: entry.size for entry in store.list(prefix)}

            # Each file is reported as it is sent, since its transfer counts against the budget.
            def put(name: str) -> None:
                if present.get(prefix + name) != (n_bytes := prepared.summary.files[name]):
                    store.put_file(prefix + name, prepared.folder / name)
                    on_transfer(parts.files_stored, n_bytes, 0)

            in_parallel(put, prepared.summary.files)
            upload(prepared, store)

        progress("Storing the prepared data")
        # This asks the supervisor to widen this machine's key to the data's folder. The store retries the uploads until
        # the key works.
        codec.write(store, wanted_data_key(run), WantedData(fingerprint=prepared.info.fingerprint))
        shared_folders.upload_protected(store, [prefix], send)
        codec.write(store, _summary_key(run), prepared.summary)
    parts.remove()
    return prepared.summary


def find_remote(store: Store, run: str) -> Prepared | None:
    """Returns the intact result of a remote preparation, or None. Its files are in the store, and not in `folder`."""
    summary = codec.read_if_intact(store, _summary_key(run), Summary)
    if summary is None or damaged_files(store, summary.info):
        return None
    return Prepared(cache_dir("data") / summary.info.fingerprint, summary)


def prepared_data_prefixes(store: Store, spec: RunSpec) -> set[str]:
    """Returns the store prefix of the data that a run prepared, if any. That data is kept for as long as the run is."""
    summary = (
        codec.read_optional(store, _summary_key(spec.name), Summary)
        if spec.job.result is ResultKind.PREPARED_DATA
        else None
    )
    return {shards.prefix(summary.info.fingerprint)} if summary else set()


def _remote_files_digest(feeds: Sequence[Feed]) -> str:
    files = (file for feed in feeds for file in (*feed.train, *feed.held_out) if not isinstance(file, LocalFile))
    return shards.digest(ascii([(file.name, file.version()) for file in files]).encode())


def _summary_key(run: str) -> str:
    return f"{RunKeys(run).root}prepared.json"


class StoredParts:
    """A `ChunkCache` in the store, so that a preparation goes on where a lost machine left off.

    The chunks of one source file make a part. A part is one object, so it is stored whole or not at all. It is a series
    of frames, each a 4-byte length and then zstd, with a checksum, over a line of JSON and a chunk's four arrays.
    A chunk's images follow its line of JSON.
    """

    def __init__(
        self, store: Store, prefix: str, files: Sequence[InputFile], folder: Path, on_transfer: OnTransfer
    ) -> None:
        """`files` are all the files of the preparation, in an order that is the same on every machine."""
        self._store, self._prefix, self._folder, self._on_transfer = store, prefix, folder, on_transfer
        self._file_numbers = {id(file): number for number, file in enumerate(files)}
        names = (entry.key.removeprefix(prefix).split("-") for entry in store.list(prefix))
        self._rows_by_part = {
            int(name[0]): int(name[1]) for name in names if len(name) == 2 and "".join(name).isdecimal()
        }
        self._compressor = zstandard.ZstdCompressor(level=1, write_checksum=True)
        self._path, self._added_rows = self._new_file(), 0
        self._sending: Future[None] | None = None

    @property
    def files_stored(self) -> int:
        return len(self._rows_by_part)

    def rows_in(self, file: InputFile) -> int | None:
        return self._rows_by_part.get(self._file_numbers[id(file)])

    def load(self, file: InputFile) -> Iterator[Chunk]:
        number, path = self._file_numbers[id(file)], self._new_file()
        key = self._key(number, self._rows_by_part[number])
        self._store.get_file(key, path)
        self._on_transfer(self.files_stored, 0, path.stat().st_size)
        rows = 0
        try:
            with path.open("rb") as part:
                while length := int.from_bytes(part.read(4), "little"):
                    frame = part.read(min(length, MAX_FILE_BYTES))
                    if zstandard.frame_content_size(frame) > MAX_FILE_BYTES:
                        raise zstandard.ZstdError("no chunk is this large")
                    chunk = _decode_chunk(zstandard.decompress(frame))
                    rows += chunk.tally.rows
                    yield chunk
        except zstandard.ZstdError:
            rows = -1
        path.unlink()
        if rows != self._rows_by_part[number]:
            self._store.delete([key])
            raise OrchError(f"{self._store.url}/{key} was damaged, and is removed. The next try makes it again.")

    def add(self, chunk: Chunk) -> None:
        frame = self._compressor.compress(_encode_chunk(chunk))
        with self._path.open("ab") as part:
            part.write(len(frame).to_bytes(4, "little") + frame)
        self._added_rows += chunk.tally.rows

    def commit(self, file: InputFile) -> None:
        """Uploads the file's part in the background, while the next file is tokenized."""
        self.wait()
        self._sending = in_background(self._send, self._file_numbers[id(file)], self._added_rows, self._path)
        self._path, self._added_rows = self._new_file(), 0

    def wait(self) -> None:
        """Waits for the upload in progress, and raises its error if it failed."""
        if self._sending:
            self._sending.result()

    def remove(self) -> None:
        """Deletes all parts from the store."""
        self.wait()
        self._store.delete([self._key(number, rows) for number, rows in self._rows_by_part.items()])

    def _send(self, number: int, rows: int, path: Path) -> None:
        self._store.put_file(self._key(number, rows), path)
        self._rows_by_part[number] = rows
        self._on_transfer(self.files_stored, path.stat().st_size, 0)
        path.unlink()

    def _key(self, number: int, rows: int) -> str:
        return f"{self._prefix}{number:06d}-{rows}"

    def _new_file(self) -> Path:
        with tempfile.NamedTemporaryFile(dir=self._folder, delete=False) as file:
            return Path(file.name)


def _encode_chunk(chunk: Chunk) -> bytes:
    attachments = [attachment.decode() for attachment in chunk.attachments]
    images = [[(image.key, *image.size, len(image.content)) for image in shown] for shown in chunk.images]
    fields = asdict(chunk.tally) | ({"images": images} if images else {})
    header = json.dumps([len(chunk.lengths), fields, *attachments], default=sorted).encode()
    contents = (image.content for shown in chunk.images for image in shown)
    arrays = chunk.keys.astype("<u8"), chunk.lengths.astype("<u4"), chunk.flagged_tokens.astype("<u4"), chunk.starts_row
    return b"".join([header, b"\n", *contents, *(array.tobytes() for array in arrays)])


def _decode_chunk(frame: bytes) -> Chunk:
    header, _, body = frame.partition(b"\n")
    count, fields, *attachments = json.loads(header)
    stream = io.BytesIO(body)
    images = [
        tuple(LoadedImage(key, Size(width, height), stream.read(n_bytes)) for key, width, height, n_bytes in shown)
        for shown in fields.pop("images", ())
    ]
    body = stream.read()
    counted = {sentence: Occurrences(**counts) for sentence, counts in fields["counted"].items()}
    sets = {name: set(fields.get(name, ())) for name in ("stop_tokens", "image_folders")}
    tally = Tally(**fields | sets | {"counted": counted})
    keys, starts_row = np.frombuffer(body, "<u8", count), np.frombuffer(body, np.bool_, count, len(body) - count)
    numbers = np.frombuffer(body, "<u4", (len(body) - 9 * count) // 4, keys.nbytes)
    attachments = [text.encode() for text in attachments]
    return Chunk(numbers[count:], numbers[:count], starts_row, keys, tally, attachments, images)
