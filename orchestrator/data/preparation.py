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
from orchestrator.data import shards
from orchestrator.data.building import Progress, build
from orchestrator.data.evaluated import EvalRows
from orchestrator.data.repair import repair
from orchestrator.data.sources import Feed, find_feeds
from orchestrator.data.stream import Finished
from orchestrator.data.summary import Summary
from orchestrator.data.survey import survey
from orchestrator.data.tokenizer import ModelTokenizer, load_tokenizer
from orchestrator.defaults.model import room_of
from orchestrator.defaults.sequences import MOST_LOST, OUTLIER_SHARE, Room, derive_sequences, fixed_batch
from orchestrator.defaults.training import total_steps
from orchestrator.messages.errors import InputError, OrchError
from orchestrator.messages.units import some
from orchestrator.models.config import longest_input, model_config, positions
from orchestrator.recipe.schema import Data, Recipe
from orchestrator.recipe.training import SFT, Objective
from orchestrator.runs.records import codec
from orchestrator.runs.records.training_inputs import DataInfo, Derived
from orchestrator.storage.base import Store
from orchestrator.storage.folder_sync import files_in, put_folder
from orchestrator.storage.open import open_store
from orchestrator.system.cache import cache_dir

_ABANDONED_S = 2 * 86400
_CODE = ("data", "defaults", "text", "recipe")  # The packages whose code decides what is prepared.


@dataclass(frozen=True)
class Prepared:
    folder: Path
    summary: Summary

    @property
    def info(self) -> DataInfo:
        return self.summary.info

    @property
    def notes(self) -> tuple[str, ...]:
        """Warnings for the user: rows that were skipped or truncated, files that were left out."""
        return self.summary.notes


class Inputs(NamedTuple):
    """All that a preparation reads."""

    data: Data
    feeds: list[Feed]
    tokenizer: ModelTokenizer
    notes: list[str]  # Of the files that were left out.
    objective: Objective = SFT
    room: Room | None = None  # Where the length is to be derived.
    evaluated: EvalRows = EvalRows()
    derived: tuple[Derived, ...] = ()  # What `settled` has filled into `data`.
    fixed_batch: int | None = None

    @classmethod
    def of(cls, recipe: Recipe, progress: Progress = lambda text: None) -> "Inputs":
        if recipe.data is None:
            raise InputError(f"The recipe {recipe.name} has no `data` section, so there is nothing to prepare.")
        progress(f"Reading {recipe.data.path or 'data.mix'}")
        notes: list[str] = []
        feeds = find_feeds(recipe.data, notes.append)
        evaluated = EvalRows.of(recipe.eval, feeds)
        if evaluated.files:
            rows = f"{evaluated.rows:,} row{'s' * (evaluated.rows > 1)}"
            notes.append(f"Removed {rows} from training, as eval.path names them: {some(evaluated.files)}.")
        progress("Loading the tokenizer")
        tokenizer, room = load_tokenizer(recipe), None if recipe.data.seq_len else room_of(recipe)
        feeds = evaluated.without_files(feeds)
        return cls(
            recipe.data, feeds, tokenizer, notes, recipe.training.objective, room, evaluated, (), fixed_batch(recipe)
        )

    def settled(self, progress: Progress = lambda text: None, *, whole: bool = False) -> "Inputs":
        """With `data.seq_len` and `data.pack` derived, where they are unset. `whole` rules out a sample."""
        data = self.data
        if data.seq_len and data.pack is not None:
            return self
        room = self.room or Room(data.seq_len or 0, data.seq_len or 0)
        lengths = survey(self.feeds, self.tokenizer, room, self.objective, progress, whole=whole)
        derived = tuple(derive_sequences(data, lengths, room, self.objective.sides, self.fixed_batch))
        values = {each.key.removeprefix("data."): each.value for each in derived}
        return self._replace(data=data.model_copy(update=values), derived=derived)

    def refusal(self, too_long: str) -> str:
        """Takes the rows that are too long, if they are many. Whoever sets the length has chosen to lose them."""
        if not (too_long and self.room):
            return ""
        return (
            f"{too_long} would be cut or dropped for their length. The model has room for {self.room.example:,} "
            f"tokens. Above {MOST_LOST:.0%}, nothing is launched until you choose. Shorten the rows, take a model with "
            f"more room, or set the length yourself. To accept the loss: --set data.seq_len={self.data.seq_len}"
        )

    def key(self) -> str:
        """A hash of everything that the result depends on, orch's own code included."""
        paths = (path for package in _CODE for path in sorted(Path(__file__).parents[1].glob(f"{package}/**/*.py")))
        code = [shards.digest(path.read_bytes()) for path in paths]
        inputs = [
            (__version__, code, _unpinned(self.data), self.notes, self.tokenizer.borrowed, self.objective.name),
            (self.room, self.evaluated, self.fixed_batch),
            [(file.name, file.version()) for feed in self.feeds for file in (*feed.train, *feed.held_out)],
            [(name, shards.digest(content)) for name, content in self.tokenizer.files.items()],
        ]
        return hashlib.sha256(ascii(inputs).encode()).hexdigest()[:32]


def prepare(recipe: Recipe, progress: Progress | None = None) -> Prepared:
    progress = progress or (lambda text: None)
    inputs = Inputs.of(recipe, progress)
    key = inputs.key()
    return cached(recipe, key) or prepare_anew(recipe, inputs, key, progress)


def cached(recipe: Recipe, key: str) -> Prepared | None:
    cache = cache_dir("data")
    with suppress(OrchError):
        summary = codec.read(open_store(str(cache)), f"inputs/{key}.json", Summary)
        if _is_whole(cache / summary.info.fingerprint, summary):
            remember(recipe, summary.info)
            return Prepared(cache / summary.info.fingerprint, summary)
    return None


def built(inputs: Inputs, folder: Path, progress: Progress, finished: Finished | None = None) -> Summary:
    """Takes settled inputs."""
    given = inputs.feeds, inputs.tokenizer, inputs.data, inputs.objective
    summary = build(*given, folder, progress, finished, inputs.evaluated.keys)
    return summary.replace(
        info=summary.info.replace(derived=inputs.derived, removed=summary.info.removed + inputs.evaluated.rows),
        notes=(*dict.fromkeys(inputs.notes), *summary.notes),
        problem=summary.problem or inputs.refusal(summary.too_long),
    )


def _built_to_fit(inputs: Inputs, folder: Path, progress: Progress) -> Summary:
    """A sample can miss the long rows. Then every row is measured, and the data is prepared again."""
    first = inputs.settled(progress)
    summary = built(first, folder, progress)
    if not inputs.room or summary.lost_share <= OUTLIER_SHARE or first.data.seq_len == inputs.room.example:
        return summary
    if (second := inputs.settled(progress, whole=True)).data == first.data:
        return summary
    shutil.rmtree(folder)
    folder.mkdir()
    return built(second, folder, progress)


def prepare_anew(recipe: Recipe, inputs: Inputs, key: str, progress: Progress) -> Prepared:
    cache = cache_dir("data")
    _remove_abandoned(cache)
    try:
        with tempfile.TemporaryDirectory(dir=cache, prefix="partial-") as scratch:
            summary = _built_to_fit(inputs, Path(scratch), progress)
            folder = cache / summary.info.fingerprint
            _move_in(Path(scratch), folder)
    except OSError as error:
        raise OrchError(
            f"Cannot write the prepared data to {cache}: {error.strerror}. Make room, or set ORCH_CACHE to a folder."
        ) from error
    codec.write(open_store(str(cache)), f"inputs/{key}.json", summary)
    remember(recipe, summary.info)
    return Prepared(folder, summary)


def remember(recipe: Recipe, info: DataInfo) -> None:
    codec.write(open_store(str(cache_dir("data"))), _latest_key(recipe), info)


def last_prepared(recipe: Recipe) -> DataInfo | None:
    """What these settings last gave on this computer. Asks nobody whether the data has changed since."""
    with suppress(OrchError):
        return codec.read(open_store(str(cache_dir("data"))), _latest_key(recipe), DataInfo)
    return None


def upload(prepared: Prepared, store: Store) -> None:
    """Sends only what the store lacks. The info goes last, and says that the rest is there."""
    prefix = shards.prefix(prepared.info.fingerprint)
    put_folder(store, prefix, prepared.folder)
    if any(entry.key == prefix + shards.INFO for entry in store.list(prefix)):
        repair(store, prepared.info, open_store(str(prepared.folder)))
    else:
        codec.write(store, prefix + shards.INFO, prepared.info)


def repair_data(store: Store, recipe: Recipe, info: DataInfo, suspect: str = "") -> list[str]:
    """Mend a run's stored data from the cache, or else by preparing it again. Returns what to tell the user."""
    copy, folder = cache_dir("data") / info.fingerprint, f"{store.url}/{shards.prefix(info.fingerprint)}"
    replaced, damaged = repair(store, info, open_store(str(copy)), suspect)
    if damaged:
        try:
            inputs = Inputs.of(recipe)
            prepare_anew(recipe, inputs, inputs.key(), lambda text: None)
            why = "its data has changed since the launch, or is prepared differently by this version of orch"
        except OrchError as error:
            why = str(error).rstrip(".")
        more, damaged = repair(store, info, open_store(str(copy)), suspect)
        replaced += more
    if damaged:
        raise OrchError(
            f"{folder}{damaged[0]} is missing or damaged, and cannot be made again here: {why}. "
            f"Run `orch resume {recipe.name}` on the computer that launched it, or put the data back as it was."
        )
    return [f"Repaired {', '.join(replaced):.200} in {folder}."] if replaced else []


def check_fit(recipe: Recipe, prepared: Prepared) -> list[str]:
    """Refuse data that would crash the model, or that the template loses much of. Returns warnings for the rest."""
    check_placed(prepared)
    config = model_config(recipe)
    summary, built_for = prepared.summary, positions(config)
    if built_for is None or summary.longest <= built_for:
        return []
    problem = (
        f"The longest example has {summary.longest:,} tokens, but {recipe.model} was built for {built_for:,}. "
        f"Add --set data.seq_len={built_for}."
    )
    if longest_input(config):
        raise InputError(problem)
    return [problem]


def check_placed(prepared: Prepared) -> None:
    if prepared.summary.problem:
        raise InputError(prepared.summary.problem)


def warnings_for(recipe: Recipe, prepared: Prepared) -> list[str]:
    return [*prepared.notes, *_unread(recipe, prepared), *_never_warm(recipe, prepared), *check_fit(recipe, prepared)]


def passes(recipe: Recipe, prepared: Prepared) -> list[float]:
    """How often the run goes through each source of a mixture."""
    sequences = total_steps(recipe, prepared.info) * recipe.batch_size
    return [sequences * each.share / each.sequences if each.sequences else 0.0 for each in prepared.summary.sources]


def _unread(recipe: Recipe, prepared: Prepared) -> list[str]:
    """Whoever asks for an epoch expects every row to be trained."""
    if recipe.train.steps or (recipe.train.epochs or 1) < 1:
        return []
    return [
        f"At its weight, only {times:.0%} of {source.name} is trained. Raise the weight, or train.epochs."
        for source, times in zip(prepared.summary.sources, passes(recipe, prepared), strict=True)
        if 0 < times < 0.99
    ]


def _never_warm(recipe: Recipe, prepared: Prepared) -> list[str]:
    steps, warmup_steps = total_steps(recipe, prepared.info), recipe.train.warmup_steps or 0
    problem = f"train.warmup_steps is {warmup_steps:,}, so the run's {steps:,} steps never reach the learning rate."
    return [problem] if warmup_steps > steps else []


def _unpinned(data: Data) -> str:
    return data.model_dump_json(exclude={"revision": True, "mix": {"__all__": {"revision"}}})


def _latest_key(recipe: Recipe) -> str:
    settings: tuple[object, ...]
    settings = recipe.tokenizer or recipe.model, recipe.data and _unpinned(recipe.data), recipe.objective
    settings += (recipe.eval.path, fixed_batch(recipe), recipe.data and not recipe.data.seq_len and room_of(recipe))
    return f"latest/{shards.digest(ascii(settings).encode())}.json"


def _is_whole(folder: Path, summary: Summary) -> bool:
    """Cleaners of caches remove single files, and a power cut shortens them."""
    return all(
        (folder / name).is_file() and (folder / name).stat().st_size == size for name, size in summary.files.items()
    )


def _move_in(scratch: Path, folder: Path) -> None:
    """File by file, since another process may be reading the same files, or writing them."""
    for path in files_in(scratch):
        target = folder / path.relative_to(scratch)
        target.parent.mkdir(parents=True, exist_ok=True)
        path.replace(target)


def _remove_abandoned(cache: Path) -> None:
    for folder in cache.glob("partial-*"):
        with suppress(OSError):
            if time.time() - folder.stat().st_mtime > _ABANDONED_S:
                shutil.rmtree(folder)
