"""Which files a recipe's data means: a file, a folder, an S3 prefix or a data set on the hub, for each source."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from orchestrator.data.formats import format_by_name
from orchestrator.data.mixing import EVAL_PATH, source_names
from orchestrator.data.splits import doubts, split_of, words_of
from orchestrator.files.base import Source
from orchestrator.files.bucket_models import in_bucket
from orchestrator.files.hub import HubLocation, Repository
from orchestrator.files.locations import open_location
from orchestrator.messages.errors import InputError
from orchestrator.messages.units import some
from orchestrator.recipe.schema import Data, DataSource

# With what `datasets` keeps beside its rows.
_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[cs]e|copying|dataset_infos?|dataset_dict)(\.\w+)?|cache-\w+\.arrow", re.IGNORECASE
)
_FOR_EVALUATION = ""  # As a split: whichever is meant for it.
_KINDS = "JSONL, JSON, CSV, TSV, Parquet, Arrow, Excel or text"

Note = Callable[[str], None]


class Feed(NamedTuple):
    """What is packed together: one source's files, and those of its `eval_path`."""

    name: str
    source: DataSource
    train: list[Source]
    held_out: list[Source]

    @property
    def held_out_source(self) -> DataSource:
        """Every row of those files is evaluated, whichever split it says that it is of."""
        return self.source.model_copy(update={"split": "all"})


def file_names(feeds: Sequence[Feed]) -> list[str]:
    return list(dict.fromkeys(file.name for feed in feeds for file in (*feed.train, *feed.held_out)))


def find_feeds(data: Data, note: Note) -> list[Feed]:
    """One for each source. The `eval_path` of a whole mixture comes last, as a feed with nothing to train."""
    if not data.sources:
        raise InputError("data.path is missing. Give a file, a folder, an s3:// address or a hub id.")
    named = list(zip(source_names(data), data.sources, strict=True))
    if data.mix and data.eval_path:
        whole = data.model_dump(include={"eval_path", "eval_split", "max_rows"})
        named.append((EVAL_PATH, DataSource(path=data.eval_path, **whole)))
    held_out = [held_out_files(source, note) for _, source in named]
    taken = {file.name for files in held_out for file in files}
    feeds = []
    for (name, source), own in zip(named, held_out, strict=True):
        files = find_sources(source, note) if name != EVAL_PATH else []
        if files and not (files := [file for file in files if file.name not in taken]):
            raise InputError(f"{source.path}: data.eval_path takes all of its files, so none is left to train on.")
        feeds.append(Feed(name, source, files, own))
    return feeds


def find_sources(data: DataSource, note: Note) -> list[Source]:
    if "://" in data.path and not in_bucket(data.path):
        raise InputError(f"data.path: cannot read {data.path}. Give a file, a folder, an s3:// address or a hub id.")
    location = open_location(data.path, data.revision, "dataset")
    if file := location.single_file():
        return [file]
    if isinstance(location, HubLocation):  # Only there can a data set's card say which files make up each split.
        names = _choose_on_hub(location.repository, data, note)
    else:
        names = _choose(location.file_names(), data, note)
    return [location.file(name) for name in names]


def held_out_files(source: DataSource, note: Note) -> list[Source]:
    if not source.eval_path:
        return []
    changes = {"path": source.eval_path, "split": source.eval_split or _FOR_EVALUATION}
    if source.eval_path == source.path:  # What it leaves out is what is trained.
        return find_sources(source.model_copy(update=changes), lambda text: None)
    return find_sources(source.model_copy(update=changes | {"subset": None, "revision": None}), note)


def _choose_on_hub(found: Repository, data: DataSource, note: Note) -> list[str]:
    config = _subset_in_card(found, data)
    folder = "".join(f"{part}/" for part in PurePosixPath(str(config.get("data_dir") or "")).parts if part != "/")
    names = _readable([name.removeprefix(folder) for name in found.files if name.startswith(folder)])
    inside = data.model_copy(update={"subset": None}) if folder else data
    return [folder + name for name in _declared(names, config, data) or _undeclared(names, inside, note)]


def _subset_in_card(found: Repository, data: DataSource) -> dict[str, Any]:
    configs = {str(config.get("config_name", "default")): config for config in found.configs}
    if not configs:
        return {}
    defaults = [name for name, config in configs.items() if config.get("default") or len(configs) == 1]
    subset = data.subset or next(iter(defaults), "default")
    if subset not in configs:
        raise InputError(f"{data.path}: set data.subset to one of: {some(list(configs), 20)}.")
    return configs[subset]


def _declared(names: list[str], config: dict[str, Any], data: DataSource) -> list[str]:
    """The files that the data set's card assigns to the split."""
    splits = _patterns_by_split(config.get("data_files"))
    split = data.split or next(iter(_for_evaluation(list(splits))), "")
    if splits and split not in splits:
        key, lacks = ("split", f"split {split}") if split else ("eval_split", "split for evaluation")
        raise InputError(f"{data.path} has no {lacks}. Set data.{key} to one of: {some(list(splits), 20)}.")
    return [name for name in names if any(_matches(name, p) for p in splits.get(split, []))]


def _matches(name: str, pattern: str) -> bool:
    """Only `**` crosses folders."""
    pattern = pattern.removeprefix("./")
    return ("**" in pattern or name.count("/") == pattern.count("/")) and fnmatchcase(name, pattern.replace("**/", "*"))


def _patterns_by_split(declared: Any) -> dict[str, list[str]]:
    def listed(value: Any) -> list[Any]:
        return value if isinstance(value, list) else [value] if value else []

    if isinstance(declared, dict):
        declared = [{"split": split, "path": path} for split, path in declared.items()]
    splits: dict[str, list[str]] = {}
    for entry in listed(declared):
        split, paths = (entry.get("split"), entry.get("path")) if isinstance(entry, dict) else ("train", entry)
        splits.setdefault(str(split), []).extend(map(str, listed(paths)))
    return splits


def _undeclared(names: list[str], data: DataSource, note: Note) -> list[str]:
    if not names:
        raise InputError(f"{data.path} has no {_KINDS} files. Try --set data.revision=refs/convert/parquet.")
    # A repository that holds its rows in two formats would otherwise be trained on twice.
    kinds = Counter(format_by_name(name) for name in names)
    kind = max(kinds, key=lambda kind: (kind != "text", kinds[kind], kind == "parquet"))
    if others := [name for name in names if format_by_name(name) != kind]:
        note(f"Left out, as they are in another format than the rest: {some(others)}.")
    return _choose([name for name in names if format_by_name(name) == kind], data, note)


def _choose(names: Sequence[str], data: DataSource, note: Note) -> list[str]:
    """Of a folder's files, those that hold the wanted subset and split, in the order of their names."""
    chosen = _readable(names)
    if unread := sorted(name for name in names if _may_be_data(name) and not format_by_name(name)):
        note(f"Left out, as they are not {_KINDS}: {some(unread)}.")
    if data.subset:
        chosen = [name for name in chosen if data.subset in (*name.split("/")[:-1], PurePosixPath(name).stem)]
    if not chosen:
        where = f"{data.path}, subset {data.subset}" if data.subset else data.path
        raise InputError(f"{where}: there are no {_KINDS} files here.")
    if data.split == _FOR_EVALUATION:
        in_split = _for_evaluation(chosen) or [name for name in chosen if split_of(name) is None]
    elif data.split == "train":  # A file that names no split is training data too.
        in_split = [name for name in chosen if split_of(name) in (None, "train")]
    elif data.split.isalpha() and split_of(data.split):
        in_split = [name for name in chosen if split_of(name) == split_of(data.split)]
    else:
        in_split = [name for name in chosen if _is_named(name, data.split)]
        in_split = in_split or (chosen if data.split == "all" else [])
    if not in_split:
        wanted = f"the split {data.split}" if data.split else "a split for evaluation"
        raise InputError(
            f"{data.path}: no file is named after {wanted}. It has {some(chosen)}. Set data.split, which may be `all`."
        )
    for doubt in doubts(chosen) if data.split != "all" else ():
        note(doubt)
    if others := sorted(set(chosen) - set(in_split)):
        note(f"Left out, as they are not of the split {data.split or 'for evaluation'}: {some(others)}.")
    if rejected := [name for name in in_split if "rejected" in words_of(name)]:
        note(f"Trained on, although named like rejected answers: {some(rejected)}. If they are, move them away.")
    return in_split


def _is_named(name: str, split: str) -> bool:
    return split.lower() in words_of(name) or bool(re.search(rf"(^|/){re.escape(split)}([-./]|$)", name, re.IGNORECASE))


def _for_evaluation(names: Sequence[str]) -> list[str]:
    by_split = ([name for name in names if split_of(name) == split] for split in ("validation", "test"))
    return next(filter(None, by_split), [])


def _may_be_data(name: str) -> bool:
    parts = name.split("/")
    return not any(part.startswith((".", "~$", "__")) for part in parts) and not _ABOUT_THE_DATA.fullmatch(parts[-1])


def _readable(names: Sequence[str]) -> list[str]:
    states = {name.replace("dataset_info.json", "state.json") for name in names if name.endswith("dataset_info.json")}
    return sorted(name for name in names if _may_be_data(name) and format_by_name(name) and name not in states)
