"""Holds a machine's short-lived keys to the bucket, and gets renewed keys to each of the machine's processes.

The first keys arrive in the job's environment, together with a private key. Renewed keys are encrypted for that private
key, so they can safely pass through the bucket and lie on the machine's disk.
"""

import base64
import functools
import json
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

KEYS_VARIABLE = "ORCH_STORE_MINTED_SECRET"
RENEWED_FILE_VARIABLE = "ORCH_STORE_RENEWED_FILE"
_RENEW_AFTER_S = 3600.0


@dataclass(frozen=True)
class Key:
    """An S3 access key. A temporary key also has a session token."""

    access_key: str
    secret_key: str = field(repr=False)
    token: str | None = field(repr=False)
    paths: Sequence[str] = ()  # The key gives access to these, each written as BUCKET/KEY or BUCKET/FOLDER/.


@dataclass(frozen=True)
class Keys:
    """The keys that were minted together for a run.

    There are several if one key cannot cover all that the run needs. The keys that may write come first.
    """

    keys: Sequence[Key]
    minted_at: float  # This and `expires_at` are by the store's clock.
    expires_at: float

    @property
    def lifetime_s(self) -> float:
        return self.expires_at - self.minted_at

    @property
    def renew_at(self) -> float:
        """The time to renew the keys. It is early, so most of their lifetime is left if the supervisor goes away."""
        return self.minted_at + min(self.lifetime_s / 3, _RENEW_AFTER_S)

    def for_path(self, path: str) -> Key:
        """Returns the first key that covers BUCKET/KEY, or the first key of all if none does."""
        return next((key for key in self.keys if any(covers(granted, path) for granted in key.paths)), self.keys[0])


def covers(granted: str, path: str) -> bool:
    """Returns whether `path` is the object `granted`, or lies in the folder `granted`."""
    return path.startswith(granted) if granted.endswith("/") else path == granted


def new_key_pair() -> tuple[str, str]:
    """Returns a private key and its public key, in hex."""
    from nacl.public import PrivateKey  # The import is late because a run on this computer does not need PyNaCl.

    private = PrivateKey.generate()
    return bytes(private).hex(), bytes(private.public_key).hex()


def as_variable(keys: Keys, private_key: str) -> str:
    """Returns the value of KEYS_VARIABLE that gives a job its first keys and its private key."""
    return f"{private_key}.{base64.urlsafe_b64encode(_encode(keys)).decode()}"


def encrypt(keys: Keys, public_key: str) -> str:
    """Returns the keys in base64, encrypted so that only the holder of the matching private key can read them."""
    from nacl.public import PublicKey, SealedBox

    return base64.b64encode(SealedBox(PublicKey(bytes.fromhex(public_key))).encrypt(_encode(keys))).decode()


def held_keys() -> Keys | None:
    """Returns the newest keys of this process's job, or None if it was given no minted keys."""
    if not (variable := os.environ.get(KEYS_VARIABLE)):
        return None
    renewed = ""
    with suppress(OSError, KeyError):
        renewed = Path(os.environ[RENEWED_FILE_VARIABLE]).read_text(encoding="ascii", errors="replace")
    return newest_keys(variable, renewed)


@functools.lru_cache(maxsize=2)
def newest_keys(variable: str, encrypted: str) -> Keys:
    """Returns the keys in `encrypted` if they can be decrypted and are newer, and otherwise the keys in `variable`."""
    from nacl.exceptions import CryptoError
    from nacl.public import PrivateKey, SealedBox

    private_key, _, encoded = variable.partition(".")
    key_sets = [_decode(base64.urlsafe_b64decode(encoded))]
    with suppress(CryptoError, ValueError):
        key_sets.append(_decode(SealedBox(PrivateKey(bytes.fromhex(private_key))).decrypt(base64.b64decode(encrypted))))
    return max(key_sets, key=lambda keys: keys.minted_at)


def _encode(keys: Keys) -> bytes:
    return json.dumps(asdict(keys)).encode()


def _decode(data: bytes) -> Keys:
    fields = json.loads(data)
    return Keys([Key(**key) for key in fields["keys"]], fields["minted_at"], fields["expires_at"])
