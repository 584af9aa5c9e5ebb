"""Upload an export to the Hugging Face hub."""

import shlex
from pathlib import Path

from orchestrator import hub
from orchestrator.errors import InputError, OrchError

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


def push(folder: Path, repo: str, message: str, *, public: bool) -> str:
    """Returns its address. A repository that exists keeps its other files, but for those of an earlier model."""
    from huggingface_hub import HfApi

    api = HfApi(hub.endpoint())
    try:
        api.create_repo(repo, private=not public, exist_ok=True)
        if not (public or api.repo_info(repo, revision="main").private):
            raise InputError(f"{repo} exists and is public. Add --public, or name another. The export is in {folder}.")
        api.upload_folder(repo_id=repo, folder_path=folder, commit_message=message, delete_patterns=_EARLIER_FILES)
    except OrchError:
        raise
    except Exception as error:  # The hub's client lets its HTTP library's errors through.
        cause = str(error).strip().rpartition("\n")[2]
        again = shlex.join(["hf", "upload", repo, str(folder), *([] if public else ["--private"])])
        raise OrchError(
            f"The upload to {repo} failed: {cause}\nThe export is in {folder}. To try again: {again}"
        ) from error
    return f"{hub.endpoint()}/{repo}"
