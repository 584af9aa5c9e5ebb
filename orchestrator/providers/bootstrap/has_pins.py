"""Exit 0 if this Python can run orch and has every `name==version` of a requirements file."""

import sys
from importlib.metadata import version
from pathlib import Path


def has(requirement: str) -> bool:
    name, _, pin = requirement.partition("==")
    # A build for one accelerator, such as 2.13.0+cu128, counts as its version.
    return version(name.partition("[")[0]).partition("+")[0] == pin


if __name__ == "__main__":
    suitable = sys.version_info[:2] in ((3, 11), (3, 12))
    sys.exit(0 if suitable and all(map(has, Path(sys.argv[1]).read_text().split())) else 1)
