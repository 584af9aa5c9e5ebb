"""Uploads an export to the Hugging Face hub."""

import glob
import json
import re
import shlex
from collections.abc import Callable
from pathlib import Path

from orchestrator.files import hub
from orchestrator.launch.workdir import without_key_files
from orchestrator.messages.errors import InputError, OrchError
from orchestrator.results.staging import STAGING_PREFIX
from orchestrator.storage.folder_sync import checksums_match, files_in, write_checksums
from orchestrator.system.cache import replace_text

# An upload deletes these files of an earlier model, which transformers would load in place of the new ones. The
# patterns avoid `*`, which would match in subfolders too.
_EARLIER_FILES = [
    "model.safetensors",
    "model-?????-of-?????.safetensors",
    "model.safetensors.index.json",
    "adapter_model.safetensors",
    "adapter_config.json",
    "config.json",
    "generation_config.json",
    "chat_template.jinja",
    "special_tokens_map.json",
    "added_tokens.json",
]
_LOCATION = re.compile(r'(?P<key>"\w*(?:name_or_path|_file)": *)(?P<value>"(?:/|[A-Za-z]:\\\\|s3://)(?:[^"\\]|\\.)*")')
# This matches the base's path in a card that PEFT wrote.
_CARD_BASE = re.compile(r"^(base_model: *|- base_model:adapter:)(/.*)$", re.MULTILINE)
_IN_HUB_CACHE = re.compile(r".*/models--([^/]+?)--([^/]+)/snapshots/[^/]+/?")


def check_repository(repo: str) -> None:
    """Raises InputError if `--push` cannot work. Call it before the export, which may take long."""
    from huggingface_hub.errors import HFValidationError
    from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

    try:
        validate_repo_id(repo)
    except HFValidationError as error:
        raise InputError(f"--push takes OWNER/NAME. {error}") from error
    if "/" not in repo or not hub.token():
        raise InputError("--push takes OWNER/NAME, and a token that may write: set HF_TOKEN or run `hf auth login`.")


def push(
    folder: Path, repo: str, message: str, *, public: bool, warn: Callable[[str], None] = lambda text: None
) -> str:
    """Uploads the folder, and returns the repository's URL.

    A repository that already exists keeps its other files, except those of an earlier model.
    """
    from huggingface_hub import HfApi

    _remove_locations(folder, warn)
    files = files_in(folder)
    kept, notes = without_key_files(folder, files)
    excluded = [glob.escape(path.relative_to(folder).as_posix()) for path in sorted(set(files) - set(kept))]
    for note in notes:
        warn(note)
    api = HfApi(hub.endpoint())
    try:
        api.create_repo(repo, private=not public, exist_ok=True)
        if not (public or api.repo_info(repo, revision="main").private):
            raise InputError(f"{repo} exists and is public. Add --public, or name another. The export is in {folder}.")
        api.upload_folder(
            repo_id=repo,
            folder_path=folder,
            commit_message=message,
            delete_patterns=_EARLIER_FILES,
            ignore_patterns=[f"{STAGING_PREFIX}*", *excluded],
        )
    except OrchError:
        raise
    except Exception as error:  # The hub's client lets its HTTP library's errors through.
        cause = str(error).strip().rpartition("\n")[2]
        flags = [*([] if public else ["--private"]), *(f"--exclude={pattern}" for pattern in excluded)]
        retry_command = shlex.join(["hf", "upload", repo, str(folder), *flags])
        raise OrchError(
            f"The upload to {repo} failed: {cause}\nThe export is in {folder}. To try again: {retry_command}"
        ) from error
    return f"{hub.endpoint()}/{repo}"


def _remove_locations(folder: Path, warn: Callable[[str], None]) -> None:
    """Removes this computer's paths and the bucket's name from the folder's config files and model card.

    The files are changed in place, so that the folder is exactly what is uploaded.
    """

    def public_setting(match: re.Match[str]) -> str:
        name = _public_name(location := json.loads(match["value"]))
        if "base_model" in match["key"] and name.startswith("./"):
            warn(f"The adapter's base, {location}, is not on the hub, so it is now named {name}. --merge includes it.")
        return match["key"] + json.dumps(name)

    try:
        has_checksums, is_changed = checksums_match(folder), False
        for path in filter(Path.is_file, (*folder.rglob("*config.json"), *folder.rglob("README.md"))):
            text = path.read_text(encoding="utf-8", errors="replace")
            cleaned = _CARD_BASE.sub(lambda match: match[1] + Path(match[2]).name, _LOCATION.sub(public_setting, text))
            if cleaned != text:
                replace_text(path, cleaned)
                is_changed = True
        if has_checksums and is_changed:
            write_checksums(folder)
    except OSError as error:
        raise OrchError(f"Cannot write to {folder}: {error.strerror}. Nothing was uploaded.") from error


def _public_name(location: str) -> str:
    """Returns a location's hub id if it is in the hub's cache, and otherwise its last part.

    The last part gets a leading `./`, since it could otherwise be taken for somebody else's model on the hub.
    """
    path = location.replace("\\", "/")
    cached = _IN_HUB_CACHE.fullmatch(path)
    return "/".join(cached.groups()) if cached else f"./{path.rstrip('/').rpartition('/')[2]}"
