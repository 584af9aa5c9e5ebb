"""Makes the base that stands in for the vendors' images, so that a build needs no container registry.

It is a minimal Debian, made on first use (about a minute, 200 MB) and kept in the user's cache folder. This computer's
certificates and package settings are added to each copy, and never to the cache.
"""

import os
import re
import shutil
import ssl
import subprocess
from pathlib import Path

import filelock
import platformdirs

STAND_IN = "stand-in"
SUITE = "bookworm"  # Later releases of Debian have a Python that orch does not support.
CERTIFICATES = "/usr/local/share/stand-in-certificates.pem"
INDEX_VARIABLES = ("PIP_INDEX_URL", "PIP_DEFAULT_TIMEOUT", "UV_DEFAULT_INDEX", "UV_INDEX_URL", "UV_HTTP_TIMEOUT")


def add_stand_in(buildah):
    """Adds the base to buildah's storage under the name in STAND_IN."""
    container = buildah.output("from", "scratch")
    root = Path(buildah.output("mount", container))
    subprocess.run(["cp", "--archive", f"{_debian()}/.", root], check=True)
    _imitate_ubuntu(root)
    (root / "etc/apt/apt.conf.d/99stand-in").write_text(_apt_settings())
    shutil.copy(ssl.get_default_verify_paths().cafile, root / CERTIFICATES.lstrip("/"))
    variables = {name: os.environ[name] for name in INDEX_VARIABLES if name in os.environ} | {
        "PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
        "PIP_CERT": CERTIFICATES,
        "PIP_DISABLE_PIP_VERSION_CHECK": "1",
        "SSL_CERT_FILE": CERTIFICATES,
    }
    buildah.output("config", *(f"--env={name}={value}" for name, value in variables.items()), container)
    buildah.output("commit", "--rm", container, STAND_IN)


def _debian():
    folder = platformdirs.user_cache_path("orch", ensure_exists=True) / f"test-docker-{SUITE}"
    with filelock.FileLock(f"{folder}.lock"):
        if not folder.exists():
            partial = folder.with_suffix(".partial")
            shutil.rmtree(partial, ignore_errors=True)
            # debootstrap mounts /proc in the folder. In a namespace of its own, no mount outlives an interruption.
            debootstrap = ["unshare", "--mount", "debootstrap", "--variant=minbase"]
            subprocess.run([*debootstrap, SUITE, partial, *_mirrors()[:1]], check=True)
            for package in (partial / "var/cache/apt/archives").glob("*.deb"):
                package.unlink()
            partial.rename(folder)
    return folder


def _mirrors():
    """Returns where this computer's apt gets the suite from. If there is no such place, debootstrap has a default."""
    query = ["apt-get", "indextargets", "--format", "$(REPO_URI)", "Origin: Debian", f"Codename: {SUITE}"]
    return subprocess.check_output(query, text=True).split()


def _apt_settings():
    """Returns this computer's settings for proxies and for the age of package lists, and names the certificates."""
    settings = subprocess.check_output(["apt-config", "dump", "--no-empty", "Acquire"], text=True)
    kept = re.findall(r"^Acquire::(?:Check-|https?::Proxy ).*\n", settings, re.MULTILINE)
    return "".join([*kept, f'Acquire::https::CaInfo "{CERTIFICATES}";\n'])


def _imitate_ubuntu(root):
    """Gives the base the habits of Ubuntu 24.04, under both vendors' images, that matter to a container's user."""
    with (root / "etc/login.defs").open("a") as settings:
        settings.write("HOME_MODE 0750\n")
    subprocess.run(["chroot", root, "useradd", "--uid", "1000", "--create-home", "ubuntu"], check=True)
