"""Builds the home folder that machines start with, in which SkyPilot's runtime is installed already.

A real machine downloads all this during set-up, but the test cloud's machines have no route out. The folder is built
on first use (about a minute, 700 MB) and kept in the user's cache folder.
"""

import hashlib
import os
import shutil
import subprocess
import sys
from importlib.metadata import version

import filelock
import platformdirs
import uv

# SkyPilot's own set-up script asks for these packages, so it finds nothing left to do.
RAY = ["setuptools<70", "ray[default]==2.9.3", "pydantic-core==2.41.1", "click<8.3"]
SKYPILOT = f"skypilot[aws,lambda,runpod,remote]=={version('skypilot')}"
# Ray 2.9.3 has no build for Python 3.12, so uv then finds or fetches the 3.10 that a real machine has.
PYTHON = os.path.realpath(sys.executable) if sys.version_info < (3, 12) else "3.10"
BUILD_WHEEL = "from sky.backends import wheel_utils; wheel_utils.build_sky_wheel()"


def home_image():
    """Returns the path of the home folder, which is built first if the cache lacks it."""
    key = hashlib.sha256(f"{SKYPILOT} {PYTHON} {RAY}".encode()).hexdigest()[:12]
    image = platformdirs.user_cache_path("orch", ensure_exists=True) / f"test-cloud-{key}"
    with filelock.FileLock(f"{image}.lock"):
        if not image.exists():
            partial = image.with_suffix(".partial")
            shutil.rmtree(partial, ignore_errors=True)
            _build(partial)
            partial.rename(image)
    return image


def interpreter_of(image):
    """Returns the Python installation outside the image that the image's runtime links to."""
    return (image / "skypilot-runtime/bin/python").resolve().parents[1]


def _build(home):
    (home / ".local/bin").mkdir(parents=True)
    shutil.copy(uv.find_uv_bin(), home / ".local/bin/uv")
    for name in ("skypilot-runtime", "sky-user-env"):
        _uv("venv", "--seed", "--relocatable", "--python", PYTHON, home / name)
    install = ("pip", "install", "--python", home / "skypilot-runtime", "--link-mode=copy")
    _uv(*install, *RAY)
    _uv(*install, "--compile-bytecode", SKYPILOT)

    # SkyPilot ships a wheel of itself, and reinstalls it unless the machine has the same hash.
    scratch = home / "scratch"
    scratch.mkdir()
    settings = {
        "HOME": str(scratch),
        "TMPDIR": str(scratch),
        "PIP_NO_INDEX": "1",
        "PIP_NO_BUILD_ISOLATION": "0",  # pip reads this variable backwards, so "0" turns build isolation off.
        "SKYPILOT_DISABLE_USAGE_COLLECTION": "1",
    }
    subprocess.run([sys.executable, "-c", BUILD_WHEEL], env=settings, check=True)
    wheels = shutil.copytree(scratch / ".sky/wheels", home / ".sky/wheels")
    (built,) = wheels.iterdir()
    (wheels / "current_sky_wheel_hash").write_text(f"{built.name}\n")
    shutil.rmtree(scratch)


def _uv(*arguments):
    subprocess.run([uv.find_uv_bin(), "--quiet", "--no-config", *arguments], check=True)
