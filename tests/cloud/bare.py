"""Serves a package index and a model hub to bare machines, which start without the training dependencies."""

import hashlib
import shutil
import subprocess
import sys
import threading
import zipfile

import filelock
import platformdirs
from packaging.utils import canonicalize_name

from orchestrator.providers.packages import MACHINE_FILES, pinned_requirements
from tests.cloud.network import GATEWAY
from tests.cloud.servers import serve_http
from tests.data.fake_hub import Hub

_PORT = 8080
URL = f"http://{GATEWAY}:{_PORT}"


def wheelhouse():
    """Returns a folder of the training dependencies' wheels, which this computer's pip puts in the user's cache."""
    wanted = [*pinned_requirements("train"), "pip", "setuptools", "uv", "wheel"]
    constraints = MACHINE_FILES / "constraints.txt"
    key = hashlib.sha256(f"{wanted} {sys.version}".encode()).hexdigest()[:12]
    folder = platformdirs.user_cache_path("orch", ensure_exists=True) / f"test-cloud-wheels-{key}"
    with filelock.FileLock(f"{folder}.lock"):
        if not folder.exists():
            partial = folder.with_suffix(".partial")
            shutil.rmtree(partial, ignore_errors=True)
            pip = [
                sys.executable,
                "-m",
                "pip",
                "--quiet",
                "wheel",
                "--constraint",
                constraints,
                "--wheel-dir",
                partial,
            ]
            subprocess.run([*pip, *wanted], check=True, stdout=sys.stderr)
            partial.rename(folder)
    return folder


class Bare:
    """The package index and the hub, with the settings that point a machine at them and the speed of its link."""

    bits_per_s = 1e9

    def __init__(self, wheels, serve):
        self.files = {path.name: path for path in wheels.glob("*.whl")}  # Each wheel is served at URL/NAME.
        self.fetched = []
        self.hub = Hub(GATEWAY)
        threading.Thread(target=self.hub.serve_forever, daemon=True).start()
        serve(self.hub)
        serve(serve_http(_PORT, self._respond))
        self.hub_settings = {"HF_ENDPOINT": self.hub.url, "HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}
        index = {"UV_OFFLINE": "0", "UV_DEFAULT_INDEX": f"{URL}/simple", "UV_PYTHON_DOWNLOADS": "never"}
        index |= {"PIP_NO_INDEX": "0", "PIP_INDEX_URL": f"{URL}/simple", "PIP_TRUSTED_HOST": GATEWAY}
        self.settings = self.hub_settings | index

    def _respond(self, request):
        name = request.path.strip("/")
        if name.startswith("simple/"):
            wheel_names = [file for file in self.files if f"simple/{canonicalize_name(file.partition('-')[0])}" == name]
            links = "".join(f'<a href="/{file}" data-core-metadata="true">{file}</a>' for file in wheel_names)
            return 200 if wheel_names else 404, {"Content-Type": "text/html"}, links.encode()
        if not (path := self.files.get(name.removesuffix(".metadata"))):
            return 404, {}, b""
        if name.endswith(".metadata"):
            with zipfile.ZipFile(path) as wheel:
                (metadata_path,) = (
                    member
                    for member in wheel.namelist()
                    if member.endswith(".dist-info/METADATA") and member.count("/") == 1
                )
                return 200, {}, wheel.read(metadata_path)
        self.fetched.append(name)
        return 200, {}, path.read_bytes()
