"""What bare machines download from, through a throttled link: an index of packages, and a hub."""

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
    """The training dependencies as this computer's pip finds them. They are kept in the user's cache folder."""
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
    bits_per_s = 1e9

    def __init__(self, wheels, serve):
        self.files = {path.name: path for path in wheels.glob("*.whl")}  # Each is served at URL/NAME.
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
            own = [file for file in self.files if f"simple/{canonicalize_name(file.partition('-')[0])}" == name]
            links = "".join(f'<a href="/{file}" data-core-metadata="true">{file}</a>' for file in own)
            return 200 if own else 404, {"Content-Type": "text/html"}, links.encode()
        if not (path := self.files.get(name.removesuffix(".metadata"))):
            return 404, {}, b""
        if name.endswith(".metadata"):
            with zipfile.ZipFile(path) as wheel:
                (found,) = (
                    each for each in wheel.namelist() if each.endswith(".dist-info/METADATA") and each.count("/") == 1
                )
                return 200, {}, wheel.read(found)
        self.fetched.append(name)
        return 200, {}, path.read_bytes()
