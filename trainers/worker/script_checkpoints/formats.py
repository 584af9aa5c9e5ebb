"""Whether a file of a known format is whole, judged by its frame alone. Nothing is loaded or unpickled."""

import json
import zipfile
from pathlib import Path

_TORCH_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".pkl", ".npz")
_MAX_JSON_BYTES = 100_000_000


def is_whole(path: Path) -> bool | None:
    """None for a format that cannot tell."""
    try:
        size = path.stat().st_size
        with path.open("rb") as file:
            head = file.read(8)
            if head.startswith(b"PK\x03\x04"):  # As torch.save writes. Its directory comes last.
                return zipfile.is_zipfile(file)
            if path.suffix == ".safetensors":
                header_bytes = int.from_bytes(head, "little")
                header = json.loads(file.read(min(header_bytes, _MAX_JSON_BYTES)))
                ends = [entry["data_offsets"][1] for name, entry in header.items() if name != "__metadata__"]
                return bool(size == 8 + header_bytes + max(ends, default=0))
            if path.name == "trainer_state.json" and size < _MAX_JSON_BYTES:
                return isinstance(json.loads(head + file.read()), dict)
    except PermissionError:  # The commit names it.
        return None
    except (OSError, ValueError, KeyError, TypeError, AttributeError, IndexError, RecursionError):
        return False
    return False if not size and path.suffix in _TORCH_SUFFIXES else None
