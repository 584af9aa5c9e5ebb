"""Decides what is a secret, by a variable's name and by the form of a value.

Recipes, uploads, logs, reports, webhooks, model cards and imports all use these rules. Every pattern has a bounded
length, since a job's whole output passes through them.
"""

import re
from collections.abc import Iterator

WITHHELD_PREFIX = "ORCH_SECRET_"  # Variables with this prefix carry the secrets that were taken out of a recipe.

_CERTAIN_NAME = re.compile(
    r"(PASSWORD|PASSWD|PASSPHRASE|SECRET|(API|SECRET|ACCESS)_?KEY|(AUTH|API|HF|GH)TOKEN)$"
    r"|(^|_)(TOKEN|CREDENTIALS?|AUTHORIZATION|(PRIVATE|ACCOUNT)_KEY|ACCESS_KEY_ID)$|_(PASS|PWD|PW)$"
)
_LIKELY_NAME = re.compile(r"(^|_)(TOKEN|KEY|SECRET|PASSWORD|PASS|CREDENTIALS?|CREDS|AUTH|PAT|JWT|COOKIE|BEARER)(_|$)")
_HARMLESS_NAME = re.compile(
    r"(^|_)(PAD|EOS|BOS|EOT|EOD|UNK|SEP|CLS|MASK|STOP|START|END|SPECIAL|IMAGE|VIDEO|AUDIO|THINK|PREFIX|SUFFIX|ANSWER"
    r"|MAX|MIN|NUM|PER|NEXT|FIRST|LAST)_TOKEN$"
    r"|(^|_)(FORWARD|BACKWARD|FIRST|SECOND|SINGLE|ONE|TWO|MULTI|PER|EVAL)_PASS$"
    r"|(^|_)(PUBLIC|CACHE|SORT|S3|OBJECT|DATA|DATASET|TEXT|INPUT|OUTPUT|LABEL|PROMPT|METRIC|MODEL|CONFIG|GPG)_KEY$"
    r"|(?<!ACCESS_KEY)_(FILE|PATH|DIR|IDS?|NAME|URL|URI|ENV|VAR|TYPE|MODE|METHOD|SOCK|LEN|LENGTH|LIMIT|COUNT|COLUMN"
    r"|FIELD|BUDGET|PATTERN|HEADER|ENDPOINT|HOST|USER|USERNAME)$|^KEY_VALUE"
)
# In most jobs these names hold a tokenizer's tokens, so they count as secret only if the value looks generated.
_MODEL_TOKEN_NAME = re.compile(
    r"(^|_)(RESPONSE|ASSISTANT|PLACEHOLDER|INITIALIZER|TRIGGER|CLASS|NEW|SPLIT|STEP|YES|NO|GOOD|BAD|TARGET|LABEL)_TOKEN$"
)
# A variable with one of these names is secret even if its value looks like a number or a path.
_ANY_VALUE_NAME = re.compile(r"(PASSWORD|PASSWD|PASSPHRASE|(ACCESS|SECRET)_?KEY|_PASS|_PWD|_PW)$")
_SWITCH = re.compile(r"true|false|yes|no|on|off|none|null|auto|empty|required|optional|str|[01]?", re.IGNORECASE)
_PLACEHOLDER = re.compile(
    r"(?-i:\$[A-Z_]+)|\$[({].*|<.*>|\[.*\]|\{\{.*|\{\w*\}|%s|%\(.*|\(hidden\)|[*.]+|(\w{1,6}[_-])?x{3,}|\S*\.{3}"
    r"|(your|insert|replace)[_-]\D*",
    re.IGNORECASE,
)
_EXAMPLE = re.compile(r"(my_?)?(pass(w(or)?d)?|pwd?|secret|token)|\S+EXAMPLE(KEY)?", re.IGNORECASE)
_NUMBER_OR_PATH = re.compile(
    r"-?[\d.]{1,12}(e\d+|[kKMBT])?|(?!/[A-Za-z0-9+/]{39}$)(/|~/|\.\.?/).*|[\w./-]+\.(jsonl?|ya?ml|txt|pem|key|py|csv)"
)

_TOKENS = re.compile(
    r"(?<![A-Za-z0-9_])(?:hf_(?:oauth_)?[A-Za-z0-9]{30,255}|api_org_[A-Za-z]{34}"  # Hugging Face
    r"|gh[pousr]_[A-Za-z0-9]{30,255}|github_pat_\w{30,255}|glpat-[\w.-]{20,255}"  # GitHub and GitLab
    r"|(?:AKIA|ASIA)[A-Z0-9]{16}(?![A-Za-z0-9])|AIza[\w-]{35}|ya29\.[\w.-]{30,2048}"  # AWS and Google
    r"|sk-(?:(?:proj|ant|or|svcacct|admin)-[\w-]{20,255}|[A-Za-z0-9]{20,255})|gsk_[A-Za-z0-9]{40,255}"  # Model APIs
    r"|xox[abeprs]-[\w-]{16,255}|[sr]k_live_[A-Za-z0-9]{16,255}|pypi-Ag[\w-]{50,512}|npm_[A-Za-z0-9]{36}"
    r"|wandb_v1_\w{30,255}|local-[0-9a-f]{40}|rpa_[A-Za-z0-9]{30,255}|dckr_pat_[\w-]{20,255}|nvapi-[\w-]{40,255}"
    r"|eyJ[\w-]{8,2048}\.eyJ[\w-]{8,8192}\.[\w-]{8,2048})"  # JSON web tokens
)
PRIVATE_KEY = re.compile(
    r"-----BEGIN [A-Z0-9 ]{0,30}PRIVATE KEY[A-Z ]{0,10}-----"
    r"(?:[\w\s+/=:,\\]|-(?!-)){0,16384}+(?:-----END [A-Z0-9 ]{1,50}-----)?"
)
_URL_PART = r"[^\s\"'`<>|;)\\]"
# In each of these patterns, the group is the secret, and the rest is the context that marks it as one.
_SECRETS_IN_CONTEXT = [
    re.compile(pattern)
    for pattern in (
        r"://[^\s/:\"']{0,256}:(?!\d{1,5}/)([^\s/\"']{1,1024}|[\w+/=]{40})@[\w\[$]",
        r"://[\w.%-]{1,256}:(?!\d{1,5}/)([^\s\"'@]{1,256})@[\w\[$]",  # This matches a password that holds a slash.
        r"[?&](?i:(?:access_|private_|auth_)?token|(?:api_?)?key)=(?=[\w-]{0,200}\d)([\w-]{24,512})(?![\w./-])",
        r"\b[Bb]earer (?=[\w+/=.~-]{0,200}\d)([\w+/=.~-]{20,4096})",
        r"\b(?:secret_access_key|aws_secret_access_key|aws_session_token) {1,4}[\"']?([\w+/=]{20,4096})",
        r"\bmachine\s{1,8}\S{1,256}\s{1,8}login\s{1,8}\S{1,256}\s{1,8}password\s{1,8}([^\s\"']{1,512})",
        r"\blogin\((?:key=)?[\"'](?=[\w-]{0,200}\d)([\w-]{30,255})[\"']",
        r"(?:https?|git)://([\w-]{20,512})@\w",
        r"[?&;](?i:sig|signature|x-(?:amz|goog)-(?:signature|security-token)|AccountKey)=([\w%+/=.~-]{8,4096})",
        rf"hooks\.slack\.com/(?:services|workflows|triggers)/({_URL_PART}{{8,512}})",
        rf"(?:discord(?:app)?\.com/api(?:/v\d+)?/webhooks|webhook\.office\.com/webhookb2)/({_URL_PART}{{8,512}})",
        r"api\.telegram\.org/bot(\d{5,16}:[\w-]{20,64})",
        r"(?i:authorization)[\"']?: {0,4}[\"']?(?i:bearer|basic|token) {1,4}([\w+/=.~-]{6,4096})",
        r"\b(?:curl|wget)\b[^\n;&|]{0,300}? (?:-u|--user)[ =][\"']?[^\s:\"']{1,128}:([^\s\"']{1,512})",
        r"\b(?:docker login|sshpass)\b[^\n;&|]{0,300}? -p ?[\"']?([^\s\"']{1,512})",
        r"\bwandb login (?:--\S{1,200} ){0,4}[\"']?([\w-]{30,255})",
    )
]
_KEYWORD = re.compile(r"token(?!s|iz)|key|secret|pass|pwd|cred|auth|_pat|jwt|cookie|bearer|hook", re.IGNORECASE)
_NAME = re.compile(
    r"(?<![\w-])(?:(--[\w-]{1,80}+|(?<=ENV )\w{1,80}+)(?:=| {1,4})|([A-Za-z_][\w-]{0,80}+)[\"']?\]? {0,4}[=:] {0,4})"
)
_VALUE = re.compile(
    r"\"([^\"\n]{1,4096})\"|'([^'\n]{1,4096})'|([^\s\"'`;&|,(){}\[\]<>\\=-][^\s\"'`;&|,(){}\[\]<>\\]{0,4096}+)(?![(\[])"
)
_IDENTIFIER = re.compile(r"[A-Za-z_]+(\.[A-Za-z_]\w*)+|[A-Za-z]+(_[A-Za-z]+)*_(?i:token|key|secret|password)")
_MAX_SEARCHED_VALUE_CHARS = 256  # Searching inside each longer value would take quadratic time.

Span = tuple[int, int]


def is_secret(name: str, value: str) -> bool:
    """Returns whether a variable is a secret or holds one."""
    return is_secret_by_name(name, value) or bool(find_secrets(value))


def is_secret_by_name(name: str, value: str) -> bool:
    """Returns whether the name marks the whole value as secret. A switch, a number or a path is a setting."""
    words, value = _upper_snake_case(name), value.strip()
    if _SWITCH.fullmatch(value) or _PLACEHOLDER.fullmatch(value):
        return False
    if re.search(r"WEBHOOK|(^|_)HOOK(_|$)", words) and "://" in value:
        return True
    if _MODEL_TOKEN_NAME.search(words) or (words.endswith("AUTH_HEADER") and " " in value):
        return _looks_generated(value)
    if _HARMLESS_NAME.search(words) or (_NUMBER_OR_PATH.fullmatch(value) and not _ANY_VALUE_NAME.search(words)):
        return False
    return bool(_CERTAIN_NAME.search(words) or (_LIKELY_NAME.search(words) and _looks_generated(value)))


def find_secrets(text: str, *, source_code: bool = False, skip_examples: bool = False) -> list[Span]:
    """Returns where the text holds secrets, in order and without overlaps.

    In source code and prose, a value that is assigned to a name counts only if it looks generated. Comments, manuals
    and data spell out what a key or a URL with a password looks like, which `skip_examples` lets pass.
    """
    spans = [*find_credentials(text), *(_assigned_secrets(text, source_code) if _KEYWORD.search(text) else ())]
    if skip_examples:
        spans = [(start, end) for start, end in spans if not _EXAMPLE.fullmatch(text, start, end)]
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((start, end))
    return merged


def find_credentials(text: str) -> Iterator[Span]:
    """Yields the secrets that are known by their form alone: tokens, private keys, and passwords in URLs."""
    for pattern in (_TOKENS, PRIVATE_KEY):
        yield from (match.span() for match in pattern.finditer(text) if not _PLACEHOLDER.fullmatch(match[0]))
    for pattern in _SECRETS_IN_CONTEXT:
        yield from (match.span(1) for match in pattern.finditer(text) if not _is_reference(match[1]))


def _assigned_secrets(text: str, source_code: bool) -> Iterator[Span]:
    """Yields the values in `NAME=value`, `name: value` and `--name value` whose names mark them as secret."""
    position = 0
    while name_match := _NAME.search(text, position):
        name, position = name_match[1] or name_match[2], name_match.end()
        if not (_KEYWORD.search(name) and (value_match := _VALUE.match(text, position))):
            continue
        group = value_match.lastindex or 0
        value, is_quoted = value_match[group], group < 3
        if len(value) > _MAX_SEARCHED_VALUE_CHARS:
            position = value_match.end()
        if _is_reference(value) or _IDENTIFIER.fullmatch(value) or not is_secret_by_name(name, value):
            continue
        is_literal = is_quoted or not source_code or (name.isupper() and _has_long_random_run(value))
        if is_literal and _is_convincing(name, value, source_code):
            yield value_match.span(group)


def _is_convincing(name: str, value: str, source_code: bool) -> bool:
    """Returns whether an assignment that was found in a text is likely to hold a real secret.

    The name alone is not enough: it may be a data column, a constant, or a word as in "Wrong password: retry".
    """
    if not source_code and (name.isupper() or name.startswith("--")):
        return True
    if name.lower() != "token" and _CERTAIN_NAME.search(_upper_snake_case(name)):
        return _is_mixed(value, 6) or (not source_code and _looks_generated(value))
    return name != "key" and _has_long_random_run(value)


def _upper_snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[-.]", "_", name).upper().strip("_")


def _is_reference(value: str) -> bool:
    """Returns whether the value is a variable or a placeholder that stands for a secret."""
    return value.startswith(("$", "{")) or "${" in value or bool(_PLACEHOLDER.fullmatch(value))


def _looks_generated(value: str) -> bool:
    """Returns whether the value looks like a random key rather than a name.

    Names like `gpt4_answer` or `data/fineweb10B` hold a number too, but seldom several in one word.
    """
    if "://" in value:  # The secrets in a URL are left to `find_credentials`.
        return False
    is_one_word = len(value) >= 16 and not re.search(r"[ _./]", value)
    numbers = (re.findall(r"\d+", word) for word in re.split(r"[ _./-]", value) if _is_mixed(word, 8))
    return is_one_word or _has_long_random_run(value) or any(len(digit_runs) > 1 for digit_runs in numbers)


def _has_long_random_run(value: str) -> bool:
    return any(_is_mixed(run, 16) for run in re.findall(r"[A-Za-z0-9]+", value))


def _is_mixed(value: str, min_chars: int) -> bool:
    """Returns whether the value is one word of at least `min_chars` characters, with both letters and digits."""
    return (
        len(value) >= min_chars and " " not in value and bool(re.search(r"\d", value) and re.search("[A-Za-z]", value))
    )
