"""Recognises the files that hold secrets, by their names and by their contents."""

import os
import re
from fnmatch import fnmatchcase
from pathlib import Path

import yaml

from orchestrator.text.secrets import PRIVATE_KEY, WITHHELD_PREFIX, find_secrets, is_secret, is_secret_by_name

MAX_READ_BYTES = 1_000_000  # A larger file is judged by its name alone.
_MAX_RECIPE_CHARS = 50_000
_MIN_KNOWN_CHARS = 16  # A shorter value in the environment may be an ordinary word.
_KEY_FOLDERS = (
    *(".ssh", ".gnupg", ".aws", ".azure", ".kube", ".oci", ".config/gcloud", ".config/gh", ".huggingface"),
    *(".runpod", ".lambda_cloud", ".verda", ".nebius", ".sky", ".cloudflare", ".kaggle", ".secrets"),
    *(".config/vastai", ".config/cudo", ".config/doctl", ".config/mithril", ".fluidstack", ".hyperbolic"),
    *(".paperspace", ".prime", ".scp", ".seeweb_cloud", ".shadeform", ".yotta"),
)
_KEY_FILES = (
    *(".env", ".env.*", ".env[-_]*", "*.env", ".envrc", ".envrc.*", ".netrc", "_netrc", ".git-credentials", ".pypirc"),
    *(".npmrc", ".pgpass", ".htpasswd", ".boto", ".s3cfg", ".dockercfg", ".vault-token", ".secrets", "rclone.conf"),
    *("id_rsa*", "id_dsa*", "id_ecdsa*", "id_ed25519*", "*.pem", "*.key", "*.p12", "*.pfx", "*.ppk", "*.jks"),
    *("*.keystore", "*.kdbx", "*.tfstate", "*.tfstate.backup", "kubeconfig", "*.kubeconfig", "kaggle.json"),
    *("credentials", "credentials.json", "*[-_]credentials.json", "client_secret*.json", "service[-_]account*.json"),
    *("*accesskeys.csv", "rootkey.csv", "secrets.json", "secrets.toml", "secrets.yaml", "secrets.yml", "lambda_keys"),
    *(
        "token",
        ".token",
        "stored_tokens",
        "hf[-_]token",
        "*[-_]token.txt",
        ".*[-_]token",
        "*api[-_]key",
        "*api[-_]key.txt",
    ),
)
_PUBLIC_BLOCK = re.compile(r"-----BEGIN (CERTIFICATE|(RSA )?PUBLIC KEY)-----")
_KEY_FORMATS = re.compile(r"\APuTTY-User-Key-File-\d|\A.{0,80}Access key ID,Secret access key")
_WEBHOOK_SETTING = re.compile(r"\bwebhook[\"']?: *[\"']?https?://")
# These files are not searched, since data rows may quote anything and a tokenizer's vocabulary has every word.
# Leaving either out of an upload would change what is trained.
_NEVER_READ = re.compile(
    r".*\.(jsonl|ndjson|tsv|jinja|model|tiktoken|safetensors)|(vocab|merges)\.txt"
    r"|(tokenizer|vocab|added_tokens|special_tokens_map)\.json"
)
_SETTINGS_SUFFIXES = (
    *("", ".yaml", ".yml", ".json", ".toml", ".ini", ".cfg", ".conf", ".properties", ".tfvars"),
    *(".sh", ".bash", ".zsh", ".slurm", ".sbatch"),
)


def is_key_folder(path: Path) -> bool:
    return any(path.as_posix().lower().endswith(f"/{name}") for name in _KEY_FOLDERS)


def is_key_file(path: Path) -> bool:
    """Returns whether the file exists to hold keys. A link counts by its own name and by its target's."""
    real = Path(os.path.realpath(path))
    text = _searchable_text(path)
    if _KEY_FORMATS.search(text) or any(len(match[0]) > 64 for match in PRIVATE_KEY.finditer(text)):
        return True
    if _PUBLIC_BLOCK.search(text) and path.suffix in (".pem", ".key") and "PRIVATE" not in text:
        return False
    if path.is_symlink() and any(map(is_key_folder, real.parents)):
        return True
    names = [name.lower() for name in (path.name, real.name) if not name.endswith((".pub", ".py"))]
    return real.as_posix().endswith("/.docker/config.json") or any(
        fnmatchcase(name, pattern) for name in names for pattern in _KEY_FILES
    )


def known_secrets() -> list[str]:
    """Returns the values of this process's secret variables, to look for in files."""
    return [
        value
        for name, value in os.environ.items()
        if len(value) >= _MIN_KNOWN_CHARS and (name.startswith(WITHHELD_PREFIX) or is_secret_by_name(name, value))
    ]


def line_with_secret(path: Path, known: list[str]) -> int | None:
    """Returns the number of a line that holds a secret, in a file that has some other purpose."""
    text, suffix = "" if path.suffix == ".csv" else _searchable_text(path), path.suffix.lower()
    if suffix == ".ipynb":  # A notebook's code lies in JSON strings, where quotes are escaped.
        text = text.replace('\\"', '"')
    spans = find_secrets(text, source_code=suffix not in _SETTINGS_SUFFIXES, skip_examples=True)
    starts = [start for start, _ in spans]
    starts += [start for value in known if (start := text.find(value)) >= 0]
    if suffix in (".yaml", ".yml", ".json"):
        starts += [match.start() for match in _WEBHOOK_SETTING.finditer(text)]
        starts += _secret_variables(text) if "env" in text and len(text) < _MAX_RECIPE_CHARS else []
    return text.count("\n", 0, min(starts)) + 1 if starts else None


def _secret_variables(text: str) -> list[int]:
    """Returns the offsets at which a recipe or a SkyPilot task sets a variable that `is_secret` accepts."""
    try:
        root = yaml.compose(text, yaml.SafeLoader)  # Composing expands no YAML aliases.
    except (yaml.YAMLError, RecursionError):
        return []
    top_level = root.value if isinstance(root, yaml.MappingNode) else []
    sections = [section for key, section in top_level if key.value in ("env", "envs")]
    pairs = [pair for section in sections if isinstance(section, yaml.MappingNode) for pair in section.value]
    texts = [(name, value) for name, value in pairs if isinstance(name.value, str) and isinstance(value.value, str)]
    return [name.start_mark.index for name, value in texts if is_secret(name.value, value.value)]


def _searchable_text(path: Path) -> str:
    """Returns the file's text, or an empty string if the file is large, binary or unreadable.

    Secrets are ASCII, so dropping the zero bytes makes UTF-16 searchable, even in a file that mixes it with UTF-8.
    """
    try:
        if _NEVER_READ.fullmatch(path.name) or path.stat().st_size > MAX_READ_BYTES:
            return ""
        data = path.read_bytes()
    except OSError:
        return ""
    is_binary = b"\0" in data and not data.startswith((b"\xff\xfe", b"\xfe\xff"))
    return "" if is_binary else data.replace(b"\0", b"").decode(errors="ignore")
