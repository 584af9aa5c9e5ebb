"""Prepare a recipe's data once, keep it in the cache, and upload it once."""

import hashlib
import shutil
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from orchestrator import __version__
from orchestrator.data.hold_out import EvalRows
from orchestrator.data.images.folders import folder_version
from orchestrator.data.measurement import measure_lengths
from orchestrator.data.prepared import shards
from orchestrator.data.prepared.build import Progress, build
from orchestrator.data.prepared.repair import repair
from orchestrator.data.prepared.summary import Summary
from orchestrator.data.sources import UNUSED_IMAGES, Feed, find_feeds
from orchestrator.data.tokenizing.stream import ChunkCache
from orchestrator.data.tokenizing.tokenizer import ModelTokenizer, load_tokenizer
from orchestrator.defaults.model import sequence_room
from orchestrator.defaults.sequences import MAX_LOST_SHARE, OUTLIER_SHARE, Room, derive_sequences, fixed_batch
from orchestrator.defaults.training import has_fixed_length, total_steps
from orchestrator.messages.errors import InputError, OrchError
from orchestrator.messages.units import list_some
from orchestrator.models.config import read_settings
from orchestrator.models.context import check_within_context
from orchestrator.recipe.schema import Data, Recipe
from orchestrator.recipe.training import SFT, Objective
from orchestrator.runs.records import codec
from orchestrator.runs.records.training_inputs import DataInfo, DerivedSetting
from orchestrator.storage.base import Store
from orchestrator.storage.folder_sync import files_in, put_folder
from orchestrator.storage.open import open_store
from orchestrator.system.cache import cache_dir

_ABANDONED_S = 2 * 86400  # A scratch folder of this age was left by a process that was killed.
# The code of these packages decides what is prepared, so it is part of the cache key.
_HASHED_PACKAGES = ("data", "defaults", "files", "models", "text", "recipe")


@dataclass(frozen=True)
class Prepared:
    """A finished preparation, and its folder in the cache."""

    folder: Path
    summary: Summary

    @property
    def info(self) -> DataInfo:
        return self.summary.info

    @property
    def notes(self) -> tuple[str, ...]:
        """The warnings for the user about rows that were skipped or truncated, and files that were left out."""
        return self.summary.notes


class Inputs(NamedTuple):
    """Everything that a preparation reads."""

    data: Data
    feeds: list[Feed]
    tokenizer: ModelTokenizer
    notes: list[str]  # These warnings name the files that were left out.
    objective: Objective = SFT
    room: Room | None = None  # This limits `data.seq_len`, and is set only if that must be derived.
    evaluated: EvalRows = EvalRows()
    derived: tuple[DerivedSetting, ...] = ()  # `with_derived_settings` has filled these into `data`.
    fixed_batch: int | None = None  # This is the result of `defaults.sequences.fixed_batch`.

    @classmethod
    def of(cls, recipe: Recipe, progress: Progress = lambda text: None) -> "Inputs":
        """Lists the recipe's files and loads its tokenizer."""
        if recipe.data is None:
            raise InputError(f"The recipe {recipe.name} has no `data` section, so there is nothing to prepare.")
        progress(f"Reading {recipe.data.path or 'data.mix'}")
        notes: list[str] = []
        feeds = find_feeds(recipe.data, notes.append)
        evaluated = EvalRows.of(recipe.eval_as_read, feeds, recipe.training.objective)
        if evaluated.files:
            rows = f"{evaluated.rows:,} row{'s' * (evaluated.rows > 1)}"
            notes.append(f"Removed {rows} from training, as eval.path names them: {list_some(evaluated.files)}.")
        progress("Loading the tokenizer")
        tokenizer, room = load_tokenizer(recipe), None if recipe.data.seq_len else sequence_room(recipe)
        feeds = evaluated.without_files(feeds)
        return cls(
            recipe.data, feeds, tokenizer, notes, recipe.training.objective, room, evaluated, (), fixed_batch(recipe)
        )

    def with_derived_settings(self, progress: Progress = lambda text: None, *, measure_all: bool = False) -> "Inputs":
        """Returns the inputs with `data.seq_len` and `data.pack` derived, where they are unset.

        The lengths of large data are measured on a sample, unless `measure_all` is given.
        """
        data = self.data
        if data.seq_len and data.pack is not None:
            return self
        room = self.room or Room(data.seq_len or 0, data.seq_len or 0)
        lengths = measure_lengths(self.feeds, self.tokenizer, room, self.objective, progress, measure_all=measure_all)
        derived = tuple(derive_sequences(data, lengths, room, self.objective, self.fixed_batch))
        values = {setting.key.removeprefix("data."): setting.value for setting in derived}
        return self._replace(data=data.model_copy(update=values), derived=derived)

    def length_refusal(self, too_long: str) -> str:
        """Returns why a launch is refused for rows that are too long, or "".

        `too_long` describes those rows, and is empty if they are few. Only a derived length is refused, since a user
        who sets `data.seq_len` has chosen to lose them.
        """
        if not (too_long and self.room):
            return ""
        return (
            f"{too_long} would be cut or dropped for their length. The model has room for {self.room.example:,} "
            f"tokens. Above {MAX_LOST_SHARE:.0%}, nothing is launched until you choose. Shorten the rows, "
            "take a model with more room, or set the length yourself. "
            f"To accept the loss: --set data.seq_len={self.data.seq_len}"
        )

    def key(self) -> str:
        """Returns the cache key: a hash of everything that the result depends on, including orch's own code."""
        paths = (
            path
            for package in _HASHED_PACKAGES
            for path in sorted(Path(__file__).parents[1].glob(f"{package}/**/*.py"))
        )
        code = [shards.digest(path.read_bytes()) for path in paths]
        inputs = [
            (
                __version__,
                code,
                _settings_without_revisions(self.data),
                self.notes,
                self.tokenizer.recipe_templates,
                None if isinstance(self.tokenizer.image_processor, str) else self.tokenizer.image_processor,
                self.objective.name,
                self.objective.keeps_columns,
            ),
            (self.room, self.evaluated, self.fixed_batch),
            [(file.name, file.version()) for feed in self.feeds for file in (*feed.train, *feed.held_out)],
            [(name, shards.digest(content)) for name, content in self.tokenizer.files.items()],
        ]
        return hashlib.sha256(ascii(inputs).encode()).hexdigest()[:32]


def prepare(recipe: Recipe, progress: Progress | None = None) -> Prepared:
    """Returns the recipe's data from the cache, or else prepares it on this computer."""
    progress = progress or (lambda text: None)
    inputs = Inputs.of(recipe, progress)
    key = inputs.key()
    return find_cached(recipe, key) or prepare_anew(recipe, inputs, key, progress)


def find_cached(recipe: Recipe, key: str) -> Prepared | None:
    """Returns the cached preparation under `key` if it is intact and its images are unchanged, and records it."""
    cache = cache_dir("data")
    with suppress(OrchError):
        summary = codec.read(open_store(str(cache)), f"inputs/{key}.json", Summary)
        is_current = all(folder_version(folder) == version for folder, version in summary.image_folders.items())
        if is_current and _is_intact(cache / summary.info.fingerprint, summary):
            record_last_prepared(recipe, summary.info)
            return Prepared(cache / summary.info.fingerprint, summary)
    return None


def build_shards(inputs: Inputs, folder: Path, progress: Progress, chunk_cache: ChunkCache | None = None) -> Summary:
    """Writes the shards into `folder`. The inputs must have their derived settings."""
    arguments = inputs.feeds, inputs.tokenizer, inputs.data, inputs.objective
    summary = build(*arguments, folder, progress, chunk_cache, inputs.evaluated.keys)
    notes = (note for note in inputs.notes if not (summary.info.images and note.startswith(UNUSED_IMAGES)))
    return summary.replace(
        info=summary.info.replace(derived=inputs.derived, removed=summary.info.removed + inputs.evaluated.rows),
        notes=(*dict.fromkeys(notes), *summary.notes),
        problem=summary.problem or inputs.length_refusal(summary.too_long),
    )


def _derive_and_build(inputs: Inputs, folder: Path, progress: Progress) -> Summary:
    """Derives the settings and writes the shards.

    If the sample missed the long rows, so that too many were cut, every row is measured and the data is prepared again.
    """
    first = inputs.with_derived_settings(progress)
    summary = build_shards(first, folder, progress)
    if not inputs.room or summary.lost_share <= OUTLIER_SHARE or first.data.seq_len == inputs.room.example:
        return summary
    if (second := inputs.with_derived_settings(progress, measure_all=True)).data == first.data:
        return summary
    shutil.rmtree(folder)
    folder.mkdir()
    return build_shards(second, folder, progress)


def prepare_anew(recipe: Recipe, inputs: Inputs, key: str, progress: Progress) -> Prepared:
    """Prepares the data, whatever the cache holds, and caches the result under `key`."""
    cache = cache_dir("data")
    _remove_abandoned(cache)
    try:
        with tempfile.TemporaryDirectory(dir=cache, prefix="partial-") as scratch:
            summary = _derive_and_build(inputs, Path(scratch), progress)
            folder = cache / summary.info.fingerprint
            _move_files(Path(scratch), folder)
    except OSError as error:
        raise OrchError(
            f"Cannot write the prepared data to {cache}: {error.strerror}. Make room, or set ORCH_CACHE to a folder."
        ) from error
    codec.write(open_store(str(cache)), f"inputs/{key}.json", summary)
    record_last_prepared(recipe, summary.info)
    return Prepared(folder, summary)


def record_last_prepared(recipe: Recipe, info: DataInfo) -> None:
    """Records the result that `last_prepared` returns for this recipe's settings."""
    codec.write(open_store(str(cache_dir("data"))), _latest_key(recipe), info)


def last_prepared(recipe: Recipe) -> DataInfo | None:
    """Returns what these settings last gave on this computer, without checking whether the data has changed since."""
    with suppress(OrchError):
        return codec.read(open_store(str(cache_dir("data"))), _latest_key(recipe), DataInfo)
    return None


def upload(prepared: Prepared, store: Store) -> None:
    """Uploads the files that the store lacks. info.json is written last, and shows that the rest is there."""
    prefix = shards.prefix(prepared.info.fingerprint)
    put_folder(store, prefix, prepared.folder)
    if any(entry.key == prefix + shards.INFO_FILE for entry in store.list(prefix)):
        repair(store, prepared.info, open_store(str(prepared.folder)))
    else:
        codec.write(store, prefix + shards.INFO_FILE, prepared.info)


def repair_data(store: Store, recipe: Recipe, info: DataInfo, suspect: str = "") -> list[str]:
    """Repairs a run's stored data from the cache, or else by preparing it again. Returns what to tell the user.

    `suspect` is a text, such as the run's error message, that may name a damaged file.
    """
    cached_copy, folder = cache_dir("data") / info.fingerprint, f"{store.url}/{shards.prefix(info.fingerprint)}"
    replaced, damaged = repair(store, info, open_store(str(cached_copy)), suspect)
    if damaged:
        try:
            inputs = Inputs.of(recipe)
            prepare_anew(recipe, inputs, inputs.key(), lambda text: None)
            why = "its data has changed since the launch, or is prepared differently by this version of orch"
        except OrchError as error:
            why = str(error).rstrip(".")
        more, damaged = repair(store, info, open_store(str(cached_copy)), suspect)
        replaced += more
    if damaged:
        raise OrchError(
            f"{folder}{damaged[0]} is missing or damaged, and cannot be made again here: {why}. "
            f"Run `orch resume {recipe.name}` on the computer that launched it, or put the data back as it was."
        )
    return [f"Repaired {', '.join(replaced):.200} in {folder}."] if replaced else []


def check_fit(recipe: Recipe, prepared: Prepared) -> None:
    """Raises InputError if an example is beyond the model's context, or if too many rows were lost."""
    check_launchable(prepared)
    if config := recipe.model and read_settings(recipe.model, recipe.revision):
        check_within_context(config, recipe, prepared.summary.longest, "The longest example has")


def check_launchable(prepared: Prepared) -> None:
    """Raises InputError if too many rows were lost to the chat template or to their length."""
    if prepared.summary.problem:
        raise InputError(prepared.summary.problem)


def warnings_for(recipe: Recipe, prepared: Prepared) -> list[str]:
    """Returns every warning about training this recipe on this data. Raises where `check_fit` does."""
    check_fit(recipe, prepared)
    return [*prepared.notes, *_unread_source_warnings(recipe, prepared), *_warmup_warnings(recipe, prepared)]


def epochs_per_source(recipe: Recipe, prepared: Prepared) -> list[float]:
    """Returns how many times the run goes through each source of a mixture."""
    sequences = total_steps(recipe, prepared.info) * recipe.batch_size
    return [
        sequences * source.share / source.sequences if source.sequences else 0.0 for source in prepared.summary.sources
    ]


def _unread_source_warnings(recipe: Recipe, prepared: Prepared) -> list[str]:
    """Warns of sources that are not read to the end, since a user who asks for an epoch expects every row to train."""
    if has_fixed_length(recipe) or (recipe.train.epochs or 1) < 1:
        return []
    return [
        f"At its weight, only {times:.0%} of {source.name} is trained. Raise the weight, or train.epochs."
        for source, times in zip(prepared.summary.sources, epochs_per_source(recipe, prepared), strict=True)
        if 0 < times < 0.99
    ]


def _warmup_warnings(recipe: Recipe, prepared: Prepared) -> list[str]:
    steps, warmup_steps = total_steps(recipe, prepared.info), recipe.train.warmup_steps or 0
    problem = f"train.warmup_steps is {warmup_steps:,}, so the run's {steps:,} steps never reach the learning rate."
    return [problem] if warmup_steps > steps else []


def _settings_without_revisions(data: Data) -> str:
    """Returns the settings as JSON without their hub revisions, so that pinning a revision changes no cache key."""
    return data.model_dump_json(exclude={"revision": True, "mix": {"__all__": {"revision"}}})


def _latest_key(recipe: Recipe) -> str:
    """Returns the name, in the cache, of the record that `last_prepared` reads."""
    settings: tuple[object, ...]
    settings = (
        recipe.tokenizer or recipe.model,
        recipe.data and _settings_without_revisions(recipe.data),
        recipe.objective,
    )
    settings += (
        recipe.eval.path,
        fixed_batch(recipe),
        recipe.data and not recipe.data.seq_len and sequence_room(recipe),
    )
    return f"latest/{shards.digest(ascii(settings).encode())}.json"


def _is_intact(folder: Path, summary: Summary) -> bool:
    """Checks that every file has its size. Cache cleaners remove single files, and a power cut shortens them."""
    return all(
        (folder / name).is_file() and (folder / name).stat().st_size == size for name, size in summary.files.items()
    )


def _move_files(scratch: Path, folder: Path) -> None:
    """Moves the files one by one, since another process may be reading or writing the same folder."""
    for path in files_in(scratch):
        target = folder / path.relative_to(scratch)
        target.parent.mkdir(parents=True, exist_ok=True)
        path.replace(target)


def _remove_abandoned(cache: Path) -> None:
    for folder in cache.glob("partial-*"):
        with suppress(OSError):
            if time.time() - folder.stat().st_mtime > _ABANDONED_S:
                shutil.rmtree(folder)
