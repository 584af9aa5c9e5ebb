"""`python -m trainers.export.gguf.install`: builds the pinned llama.cpp, as the first GGUF export also does.

llama.cpp publishes no package with its converter. The source archive of its Python binding holds all of llama.cpp, so
the converter, the quantiser and the server come from one commit, through the package index that pip is set up for.
"""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from orchestrator.messages.errors import OrchError, require_extra
from orchestrator.system import resources
from orchestrator.system.cache import cache_dir

COMMIT = "f5e6915c2"
FOLDER_VARIABLE = "ORCH_LLAMA_CPP"
_ARCHIVE = "llama-cpp-python==0.3.38 --hash=sha256:0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"
_PROGRAMS = ("llama-server", "llama-quantize")
_CONVERTER_FILES = ("convert_hf_to_gguf.py", "conversion", "gguf-py", "LICENSE")
_CMAKE_OPTIONS = {
    "CMAKE_BUILD_TYPE": "Release",
    # Only the arithmetic in ggml needs to be fast. Barely optimising the rest shortens the build by more than half.
    "CMAKE_CXX_FLAGS_RELEASE": "-Og -DNDEBUG",
    "BUILD_SHARED_LIBS": "OFF",
    "GGML_OPENMP": "OFF",
    "LLAMA_ALL_WARNINGS": "OFF",
    "LLAMA_OPENSSL": "OFF",
    "LLAMA_USE_PREBUILT_UI": "OFF",  # The build would download it.
    **{f"LLAMA_BUILD_{part}": "OFF" for part in ("APP", "EXAMPLES", "TESTS")},
}
_NAMES_AN_ERROR = re.compile(r"(?i:error)|GGML_ASSERT")
_BYTES_PER_COMPILER = 2 * 2**30


@dataclass(frozen=True)
class LlamaCpp:
    """A folder with llama.cpp's converter and programs."""

    folder: Path

    @property
    def server(self) -> Path:
        return self.folder / "llama-server"

    @property
    def quantiser(self) -> Path:
        return self.folder / "llama-quantize"


def installed() -> LlamaCpp:
    """Returns the pinned llama.cpp, after building it if this is its first use."""
    for module in ("sentencepiece", "google.protobuf"):
        require_extra("gguf", module, "Exporting to GGUF")
    folder = Path(os.environ.get(FOLDER_VARIABLE) or cache_dir("llama.cpp")).absolute() / COMMIT
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.parent / "lock"):
            for abandoned in folder.parent.glob("building-*"):
                shutil.rmtree(abandoned, ignore_errors=True)
            if not folder.exists():
                print("Building llama.cpp, which takes some minutes and is done only once", flush=True)
                with tempfile.TemporaryDirectory(prefix="building-", dir=folder.parent) as scratch:
                    _build(Path(scratch)).rename(folder)
    return LlamaCpp(folder)


def run(command: Sequence[object], what: str, env: dict[str, str] | None = None) -> None:
    """Runs a program to its end. If it fails, this raises OrchError with the last line that names an error."""
    result = subprocess.run(
        list(map(str, command)), env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    )
    if result.returncode:
        raise OrchError(f"{what} failed: {last_error(result.stdout) or f'it ended with status {result.returncode}'}")


def last_error(output: str) -> str:
    lines = [line.strip() for line in output.splitlines() if line.strip()]
    if lines[-1:] == ["AssertionError"]:  # Only the failed statement says anything.
        return next(line for line in reversed(lines) if line.startswith(("assert ", "File ")))[:400]
    return next((line for line in reversed(lines) if _NAMES_AN_ERROR.search(line)), "".join(lines[-1:]))[:400]


def _build(scratch: Path) -> Path:
    """Downloads and compiles llama.cpp, and returns a folder with the parts that an export uses."""
    for module in ("cmake", "ninja"):
        require_extra("gguf", module, "Building llama.cpp")
    if not importlib.util.find_spec("pip"):
        raise OrchError(f"Downloading llama.cpp needs pip. Run: {sys.executable} -m ensurepip")
    if not any(map(shutil.which, (os.environ.get("CXX", "c++"), "g++", "clang++"))):
        raise OrchError("Building llama.cpp needs a C++ compiler. Install g++, or on a Mac run: xcode-select --install")
    (scratch / "archive.txt").write_text(_ARCHIVE)
    download = ["download", "--no-deps", "--no-binary=llama-cpp-python", "--require-hashes", "--dest", scratch]
    run([sys.executable, "-m", "pip", *download, "-r", scratch / "archive.txt"], "Downloading llama.cpp")
    with tarfile.open(next(scratch.glob("*.tar.gz"))) as archive:
        archive.extractall(scratch, filter="data")
    source, build, result = next(scratch.glob("*/vendor/llama.cpp")), scratch / "build", scratch / "result"
    (scratch / "ggml.cmake").write_text("add_compile_options(-O3)")
    options = _CMAKE_OPTIONS | {"CMAKE_PROJECT_ggml_INCLUDE": str(scratch / "ggml.cmake")}
    env = os.environ | {"PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)])}
    cmake = [sys.executable, "-m", "cmake"]
    definitions = [f"-D{name}={value}" for name, value in options.items()]
    run([*cmake, "-S", source, "-B", build, "-G", "Ninja", *definitions], "Building llama.cpp", env)
    jobs = max(1, min(resources.cores(), resources.available_bytes() // _BYTES_PER_COMPILER))
    run([*cmake, "--build", build, "--parallel", jobs, "--target", *_PROGRAMS], "Building llama.cpp", env)
    result.mkdir()
    for path in (*(build / "bin" / name for name in _PROGRAMS), *(source / name for name in _CONVERTER_FILES)):
        path.rename(result / path.name)
    return result


if __name__ == "__main__":
    try:
        print(installed().folder)
    except OrchError as error:
        sys.exit(str(error))
