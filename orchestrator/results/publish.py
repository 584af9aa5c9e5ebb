"""Upload an export to the Hugging Face hub."""

import glob
import json
import re
import shlex
from collections.abc import Callable
from pathlib import Path

from orchestrator.files import hub
from orchestrator.launch.workdir import without_key_files
from orchestrator.messages.errors import InputError, OrchError
from orchestrator.results.staging import STAGING
from orchestrator.storage.folder_sync import checksums_match, files_in, write_checksums
from orchestrator.system.cache import replace_text

# transformers would load these in place of the new ones. A `*` would match in folders too.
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
_CARD_BASE = re.compile(r"^(base_model: *|- base_model:adapter:)(/.*)$", re.MULTILINE)  # As PEFT writes a card.
_IN_HUB_CACHE = re.compile(r".*/models--([^/]+?)--([^/]+)/snapshots/[^/]+/?")


def check_repository(repo: str) -> None:
    """Before the export, which may take long."""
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
    """Returns its address. A repository that exists keeps its other files, but for those of an earlier model."""
    from huggingface_hub import HfApi

    _remove_locations(folder, warn)
    files = files_in(folder)
    kept, notes = without_key_files(folder, files)
    private = [glob.escape(path.relative_to(folder).as_posix()) for path in sorted(set(files) - set(kept))]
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
            ignore_patterns=[f"{STAGING}*", *private],
        )
    except OrchError:
        raise
    except Exception as error:  # The hub's client lets its HTTP library's errors through.
        cause = str(error).strip().rpartition("\n")[2]
        options = [*([] if public else ["--private"]), *(f"--exclude={each}" for each in private)]
        again = shlex.join(["hf", "upload", repo, str(folder), *options])
        raise OrchError(
            f"The upload to {repo} failed: {cause}\nThe export is in {folder}. To try again: {again}"
        ) from error
    return f"{hub.endpoint()}/{repo}"


def _remove_locations(folder: Path, warn: Callable[[str], None]) -> None:
    """Takes this computer's paths and the bucket's name out of the settings, so that the folder is what is uploaded."""

    def in_settings(found: re.Match[str]) -> str:
        name = _public_name(location := json.loads(found["value"]))
        if "base_model" in found["key"] and name.startswith("./"):
            warn(f"The adapter's base, {location}, is not on the hub, so it is now named {name}. --merge includes it.")
        return found["key"] + json.dumps(name)

    try:
        has_checksums, is_changed = checksums_match(folder), False
        for path in filter(Path.is_file, (*folder.rglob("*config.json"), *folder.rglob("README.md"))):
            text = path.read_text(encoding="utf-8", errors="replace")
            new = _CARD_BASE.sub(lambda found: found[1] + Path(found[2]).name, _LOCATION.sub(in_settings, text))
            if new != text:
                replace_text(path, new)
                is_changed = True
        if has_checksums and is_changed:
            write_checksums(folder)
    except OSError as error:
        raise OrchError(f"Cannot write to {folder}: {error.strerror}. Nothing was uploaded.") from error


def _public_name(location: str) -> str:
    """A folder gets a leading `./`, or it could be taken for somebody else's model on the hub."""
    path = location.replace("\\", "/")
    cached = _IN_HUB_CACHE.fullmatch(path)
    return "/".join(cached.groups()) if cached else f"./{path.rstrip('/').rpartition('/')[2]}"
