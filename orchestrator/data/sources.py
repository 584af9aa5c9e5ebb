"""Finds the files of each data source in a recipe, by the source's path, subset and split."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from itertools import filterfalse
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from orchestrator.data.formats import format_by_name
from orchestrator.data.mixing import EVAL_PATH, source_names
from orchestrator.data.rows.images import IMAGE_SUFFIX
from orchestrator.data.splits import ambiguity_warnings, split_of, words_of
from orchestrator.files.base import InputFile
from orchestrator.files.bucket import in_bucket
from orchestrator.files.hub import HubLocation, Repository
from orchestrator.files.locations import open_location
from orchestrator.messages.errors import InputError
from orchestrator.messages.units import list_some
from orchestrator.recipe.schema import Data, DataSource

# These files hold no rows. They describe the data, or `datasets` keeps them beside it.
_METADATA_FILE = re.compile(
    r"(readme|licen[cs]e|copying|dataset_infos?|dataset_dict)(\.\w+)?|cache-\w+\.arrow", re.IGNORECASE
)
_IMAGE_FILE = re.compile(rf"{IMAGE_SUFFIX}\Z", re.IGNORECASE)
UNUSED_IMAGES = "Left out, as no row names an image"  # This note is dropped once a row does.
_FOR_EVALUATION = ""  # As the name of a split, this stands for whichever split is meant for evaluation.
_FORMAT_NAMES = "JSONL, JSON, CSV, TSV, Parquet, Arrow, Excel or text"

Note = Callable[[str], None]  # Such a function takes a remark for the user, such as which files were left out.


class Feed(NamedTuple):
    """One data source, with the files that it trains on and those of its `eval_path`. Each feed is packed by itself."""

    name: str
    source: DataSource
    train: list[InputFile]
    held_out: list[InputFile]

    @property
    def held_out_source(self) -> DataSource:
        """Returns the settings for reading the held-out files. All their rows count, whichever split a row names."""
        return self.source.model_copy(update={"split": "all"})


def file_names(feeds: Sequence[Feed]) -> list[str]:
    return list(dict.fromkeys(file.name for feed in feeds for file in (*feed.train, *feed.held_out)))


def find_feeds(data: Data, note: Note) -> list[Feed]:
    """Returns a feed for each source. A mixture's `eval_path` comes last, as a feed with no training files."""
    if not data.sources:
        raise InputError("data.path is missing. Give a file, a folder, an s3:// address or a hub id.")
    named = list(zip(source_names(data), data.sources, strict=True))
    if data.mix and data.eval_path:
        eval_settings = data.model_dump(include={"eval_path", "eval_split", "max_rows"}) | data.image_settings
        named.append((EVAL_PATH, DataSource(path=data.eval_path, **eval_settings)))
    held_out = [held_out_files(source, note) for _, source in named]
    held_out_names = {file.name for files in held_out for file in files}
    feeds = []
    for (name, source), source_held_out in zip(named, held_out, strict=True):
        files = find_files(source, note) if name != EVAL_PATH else []
        if files and not (files := [file for file in files if file.name not in held_out_names]):
            raise InputError(f"{source.path}: data.eval_path takes all of its files, so none is left to train on.")
        feeds.append(Feed(name, source, files, source_held_out))
    return feeds


def find_files(data: DataSource, note: Note) -> list[InputFile]:
    """Returns the files that hold the source's subset and split."""
    if "://" in data.path and not in_bucket(data.path):
        raise InputError(f"data.path: cannot read {data.path}. Give a file, a folder, an s3:// address or a hub id.")
    location = open_location(data.path, data.revision, "dataset")
    if file := location.single_file():
        return [file]
    if isinstance(location, HubLocation):  # Only the hub has cards, which say which files make up each split.
        names = _choose_on_hub(location.repository, data, note)
    else:
        names = _choose_by_name(location.file_names(), data, note)
    return [location.file(name) for name in names]


def held_out_files(source: DataSource, note: Note) -> list[InputFile]:
    """Returns the files of the source's `eval_path`."""
    if not source.eval_path:
        return []
    changes = {"path": source.eval_path, "split": source.eval_split or _FOR_EVALUATION}
    if source.eval_path == source.path:  # The files that are left out here are trained on, so they need no note.
        return find_files(source.model_copy(update=changes), lambda text: None)
    return find_files(source.model_copy(update=changes | {"subset": None, "revision": None}), note)


def _choose_on_hub(repository: Repository, data: DataSource, note: Note) -> list[str]:
    config = _subset_in_card(repository, data)
    folder = "".join(f"{part}/" for part in PurePosixPath(str(config.get("data_dir") or "")).parts if part != "/")
    names = _data_file_names([name.removeprefix(folder) for name in repository.files if name.startswith(folder)])
    inside = data.model_copy(update={"subset": None}) if folder else data
    return [folder + name for name in _choose_by_card(names, config, data) or _choose_without_card(names, inside, note)]


def _subset_in_card(repository: Repository, data: DataSource) -> dict[str, Any]:
    """Returns what the data set's card declares for the wanted subset, or nothing if it declares no subsets."""
    configs = {str(config.get("config_name", "default")): config for config in repository.configs}
    if not configs:
        return {}
    defaults = [name for name, config in configs.items() if config.get("default") or len(configs) == 1]
    subset = data.subset or next(iter(defaults), "default")
    if subset not in configs:
        raise InputError(f"{data.path}: set data.subset to one of: {list_some(list(configs), 20)}.")
    return configs[subset]


def _choose_by_card(names: list[str], config: dict[str, Any], data: DataSource) -> list[str]:
    """Returns the files that the data set's card assigns to the wanted split."""
    splits = _patterns_by_split(config.get("data_files"))
    split = data.split or next(iter(_named_for_evaluation(list(splits))), "")
    if splits and split not in splits:
        key, lacks = ("split", f"split {split}") if split else ("eval_split", "split for evaluation")
        raise InputError(f"{data.path} has no {lacks}. Set data.{key} to one of: {list_some(list(splits), 20)}.")
    return [name for name in names if any(_matches(name, pattern) for pattern in splits.get(split, []))]


def _matches(name: str, pattern: str) -> bool:
    """Returns whether a card's pattern matches the name. Only `**` crosses folders."""
    pattern = pattern.removeprefix("./")
    return ("**" in pattern or name.count("/") == pattern.count("/")) and fnmatchcase(name, pattern.replace("**/", "*"))


def _patterns_by_split(declared: Any) -> dict[str, list[str]]:
    def as_list(value: Any) -> list[Any]:
        return value if isinstance(value, list) else [value] if value else []

    if isinstance(declared, dict):
        declared = [{"split": split, "path": path} for split, path in declared.items()]
    splits: dict[str, list[str]] = {}
    for entry in as_list(declared):
        split, paths = (entry.get("split"), entry.get("path")) if isinstance(entry, dict) else ("train", entry)
        splits.setdefault(str(split), []).extend(map(str, as_list(paths)))
    return splits


def _choose_without_card(names: list[str], data: DataSource, note: Note) -> list[str]:
    """Chooses by name among the files of the repository's main format."""
    if not names:
        raise InputError(f"{data.path} has no {_FORMAT_NAMES} files. Try --set data.revision=refs/convert/parquet.")
    # A repository that holds its rows in two formats would otherwise be trained on twice.
    kinds = Counter(format_by_name(name) for name in names)
    kind = max(kinds, key=lambda kind: (kind != "text", kinds[kind], kind == "parquet"))
    if others := [name for name in names if format_by_name(name) != kind]:
        note(f"Left out, as they are in another format than the rest: {list_some(others)}.")
    return _choose_by_name([name for name in names if format_by_name(name) == kind], data, note)


def _choose_by_name(names: Sequence[str], data: DataSource, note: Note) -> list[str]:
    """Returns the files whose names mark them as part of the wanted subset and split, in sorted order."""
    chosen = _data_file_names(names)
    others = sorted(name for name in names if _may_be_data(name) and not format_by_name(name))
    if images := list(filter(_IMAGE_FILE.search, others)):
        note(f"{UNUSED_IMAGES}: {list_some(images)}.")
    if unread := list(filterfalse(_IMAGE_FILE.search, others)):
        note(f"Left out, as they are not {_FORMAT_NAMES}: {list_some(unread)}.")
    if data.subset:
        chosen = [name for name in chosen if data.subset in (*name.split("/")[:-1], PurePosixPath(name).stem)]
    if not chosen:
        where = f"{data.path}, subset {data.subset}" if data.subset else data.path
        raise InputError(f"{where}: there are no {_FORMAT_NAMES} files here.")
    if data.split == _FOR_EVALUATION:
        in_split = _named_for_evaluation(chosen) or [name for name in chosen if split_of(name) is None]
    elif data.split == "train":  # A file that names no split is training data too.
        in_split = [name for name in chosen if split_of(name) in (None, "train")]
    elif data.split.isalpha() and split_of(data.split):
        in_split = [name for name in chosen if split_of(name) == split_of(data.split)]
    else:
        in_split = [name for name in chosen if _is_named(name, data.split)]
        in_split = in_split or (chosen if data.split == "all" else [])
    if not in_split:
        wanted = f"the split {data.split}" if data.split else "a split for evaluation"
        available = list_some(chosen)
        raise InputError(
            f"{data.path}: no file is named after {wanted}. It has {available}. Set data.split, which may be `all`."
        )
    for warning in ambiguity_warnings(chosen) if data.split != "all" else ():
        note(warning)
    if others := sorted(set(chosen) - set(in_split)):
        note(f"Left out, as they are not of the split {data.split or 'for evaluation'}: {list_some(others)}.")
    if rejected := [name for name in in_split if "rejected" in words_of(name)]:
        note(f"Trained on, although named like rejected answers: {list_some(rejected)}. If they are, move them away.")
    return in_split


def _is_named(name: str, split: str) -> bool:
    return split.lower() in words_of(name) or bool(re.search(rf"(^|/){re.escape(split)}([-./]|$)", name, re.IGNORECASE))


def _named_for_evaluation(names: Sequence[str]) -> list[str]:
    """Returns the names that mention a validation split, or else those that mention a test split."""
    by_split = ([name for name in names if split_of(name) == split] for split in ("validation", "test"))
    return next(filter(None, by_split), [])


def _may_be_data(name: str) -> bool:
    parts = name.split("/")
    return not any(part.startswith((".", "~$", "__")) for part in parts) and not _METADATA_FILE.fullmatch(parts[-1])


def _data_file_names(names: Sequence[str]) -> list[str]:
    """Returns the sorted names of the files in a known format, without the state.json that `datasets` saves."""
    states = {name.replace("dataset_info.json", "state.json") for name in names if name.endswith("dataset_info.json")}
    return sorted(name for name in names if _may_be_data(name) and format_by_name(name) and name not in states)
