"""The short-lived bucket keys that a machine holds, and how renewed ones reach each of its processes.

The first keys arrive in the job's environment, together with a private key. Renewed ones are encrypted for that
private key, so they can pass through the bucket and lie on the machine's disk without opening anything.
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
    access_key: str
    secret_key: str = field(repr=False)
    token: str | None = field(repr=False)
    paths: Sequence[str] = ()  # What it opens, each as BUCKET/KEY or BUCKET/FOLDER/.


@dataclass(frozen=True)
class Keys:
    """Several keys where one cannot open all that a run needs. Those that may write come first."""

    keys: Sequence[Key]
    minted_at: float  # Both times are on the store's clock.
    expires_at: float

    @property
    def lifetime_s(self) -> float:
        return self.expires_at - self.minted_at

    @property
    def renew_at(self) -> float:
        """Renewing early leaves a machine most of a lifetime if its supervisor is switched off."""
        return self.minted_at + min(self.lifetime_s / 3, _RENEW_AFTER_S)

    def for_path(self, path: str) -> Key:
        return next((key for key in self.keys if any(opens(each, path) for each in key.paths)), self.keys[0])


def opens(granted: str, path: str) -> bool:
    return path.startswith(granted) if granted.endswith("/") else path == granted


def new_key_pair() -> tuple[str, str]:
    """Returns a private key and its public key, in hex."""
    from nacl.public import PrivateKey  # Runs on this computer do without it.

    private = PrivateKey.generate()
    return bytes(private).hex(), bytes(private.public_key).hex()


def as_variable(keys: Keys, private_key: str) -> str:
    return f"{private_key}.{base64.urlsafe_b64encode(_encode(keys)).decode()}"


def encrypt(keys: Keys, public_key: str) -> str:
    from nacl.public import PublicKey, SealedBox

    return base64.b64encode(SealedBox(PublicKey(bytes.fromhex(public_key))).encrypt(_encode(keys))).decode()


def held_keys() -> Keys | None:
    """Returns the newest keys of this process's job, or None if it was given no minted keys."""
    if not (variable := os.environ.get(KEYS_VARIABLE)):
        return None
    renewed = ""
    with suppress(OSError, KeyError):
        renewed = Path(os.environ[RENEWED_FILE_VARIABLE]).read_text(encoding="ascii", errors="replace")
    return newest(variable, renewed)


@functools.lru_cache(maxsize=2)
def newest(variable: str, encrypted: str) -> Keys:
    """Returns the variable's keys, unless the encrypted ones are whole and newer."""
    from nacl.exceptions import CryptoError
    from nacl.public import PrivateKey, SealedBox

    private_key, _, encoded = variable.partition(".")
    found = [_decode(base64.urlsafe_b64decode(encoded))]
    with suppress(CryptoError, ValueError):
        found.append(_decode(SealedBox(PrivateKey(bytes.fromhex(private_key))).decrypt(base64.b64decode(encrypted))))
    return max(found, key=lambda keys: keys.minted_at)


def _encode(keys: Keys) -> bytes:
    return json.dumps(asdict(keys)).encode()


def _decode(data: bytes) -> Keys:
    fields = json.loads(data)
    return Keys([Key(**key) for key in fields["keys"]], fields["minted_at"], fields["expires_at"])
