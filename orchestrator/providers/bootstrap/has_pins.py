"""Exits with 0 if this Python can run orch and has every `name==version` in a requirements file.

Usage: has_pins.py REQUIREMENTS
"""

import sys
from importlib.metadata import version
from pathlib import Path


def has(requirement: str) -> bool:
    """Returns whether the pinned version is installed.

    Raises, which also fails the script, if the package is absent.
    """
    name, _, pin = requirement.partition("==")
    # A build for one accelerator, such as 2.13.0+cu128, counts as its version.
    return version(name.partition("[")[0]).partition("+")[0] == pin


if __name__ == "__main__":
    suitable = sys.version_info[:2] in ((3, 11), (3, 12))
    sys.exit(0 if suitable and all(map(has, Path(sys.argv[1]).read_text().split())) else 1)
