"""`python -m trainers.serve`: runs an inference server on a run's result, until nobody has used it for a while.

The server listens on a private Unix socket, since vLLM's own key guards only some of its paths. A gateway on the
TCP port checks the key, and forwards each request.
"""

import argparse
import asyncio
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path

import torch

from orchestrator.messages.errors import OrchError, require_extra
from orchestrator.runs.journal import load_spec
from orchestrator.storage.open import open_store
from orchestrator.system.ports import HEALTH_PATH, HOST, KEY_VARIABLE, shared_host_port
from trainers.export.run_folders import RunFolders
from trainers.serve.gateway import Gateway
from trainers.session.link import current_attempt, report_download
from trainers.worker.gpus import find_gpus

VLLM = "vllm==0.36.0"
# vLLM's kernels are built only for this CUDA, whichever torch is installed beside them.
_VLLM_CUDA, _VLLM_DRIVER = (13, 0), 580
_VLLM_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": HOST,  # vLLM's processes talk to each other without a key, so they stay on loopback.
    # This sampler would be compiled at start-up, by whatever nvcc the machine has.
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
}
_START_LIMIT_S = 3600.0
_BOOTSTRAP_FOLDER = Path(__file__).parents[2] / "orchestrator/providers/bootstrap"
_PRINT_EVERY_S = 60.0  # The server prints this often, since a command that neither computes nor prints counts as hung.


def check_driver() -> None:
    """Raises OrchError if the driver is too old for vLLM. Call it before paid time goes into downloading the model."""
    gpus = find_gpus()
    if gpus and (gpus.cuda_version or (0, 0)) < _VLLM_CUDA:
        raise OrchError(
            f"vLLM needs an NVIDIA GPU with driver {_VLLM_DRIVER} or later, which this machine lacks. The run's model "
            "is safely stored. Serve it elsewhere with --provider, or export it."
        )


def vllm_command(folder: Path, name: str, socket_path: str, max_tokens: int) -> list[str]:
    """Installs vLLM and returns the command that starts it.

    It gets its own environment, since it pins another torch.
    """
    environment, python = Path("vllm-env").resolve(), Path("vllm-env/bin/python").absolute()
    uv = shutil.which("uv") or Path.home() / ".local/bin/uv"  # SkyPilot's set-up installs uv there.
    subprocess.run([uv, "venv", "--no-config", "--allow-existing", "--python", sys.executable, environment], check=True)
    subprocess.run([uv, "pip", "install", "--no-config", "--python", python, VLLM], check=True)
    subprocess.run(["bash", _BOOTSTRAP_FOLDER / "compiler.sh", python], check=True)  # Triton needs a C compiler.
    os.environ.update({**_VLLM_ENVIRONMENT, **os.environ, "PATH": f"{python.parent}{os.pathsep}{os.environ['PATH']}"})
    options = {"uds": socket_path, "host": HOST, "served-model-name": name, "max-model-len": max_tokens}
    options |= {"tensor-parallel-size": torch.cuda.device_count(), "gpu-memory-utilization": _usable_share()}
    return [
        str(environment / "bin/vllm"),
        "serve",
        str(folder),
        *(f"--{key}={value}" for key, value in options.items()),
    ]


def _usable_share() -> float:
    """Returns the share of each GPU's memory that vLLM may take.

    vLLM refuses to start unless its whole share is free, and on a user's own host a desktop may hold some memory.
    """
    gpus = find_gpus()
    used_gib = max((sample.get("memory_gib", 0.0) for sample in (gpus.sample() if gpus else ())), default=0.0)
    return round(min(0.9, 0.95 - used_gib * 2**30 / torch.cuda.get_device_properties(0).total_memory), 2)


def transformers_command(folder: Path, name: str, socket_path: str) -> list[str]:
    """Returns the command that starts `transformers serve`.

    That server names a model by the path that it was given, so the folder is linked under the model's name.
    """
    require_extra("serve", "openai", "Serving without vLLM")
    Path(name).symlink_to(folder)
    return [sys.executable, "-P", "-m", "trainers.serve.transformers_server", name, socket_path]


def is_ready(socket_path: str) -> bool:
    with suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(5)
        connection.connect(socket_path)
        connection.sendall(f"GET {HEALTH_PATH} HTTP/1.0\r\n\r\n".encode())
        return connection.recv(64).split()[1:2] == [b"200"]
    return False


async def serve_until_idle(server: "subprocess.Popen[bytes]", gateway: Gateway, port: int, idle_s: float) -> None:
    """Runs the gateway on the port until the server has been idle for `idle_s`. Raises OrchError if the server ends."""
    try:
        listener = await asyncio.start_server(gateway.connect, HOST, port)
    except OSError as error:
        raise OrchError(f"Port {port} cannot be used: {error.strerror}. Run `orch serve` again.") from error
    with closing(listener):
        print("Serving.", flush=True)
        printed_at = time.monotonic()
        while gateway.idle_s < idle_s:
            if server.poll() is not None:
                raise OrchError(f"The server ended with status {server.returncode}.")
            if time.monotonic() - printed_at > _PRINT_EVERY_S:
                print(f"Idle for {gateway.idle_s:.0f} s.", flush=True)
                printed_at = time.monotonic()
            await asyncio.sleep(0.2)
    print(f"Nobody has used the server for {idle_s / 60:g} minutes, so it ends.", flush=True)


def serve(args: argparse.Namespace) -> None:
    if not (key := os.environ.pop(KEY_VARIABLE, "")):
        raise OrchError(f"This server has no API key. Start another with `orch serve {args.run}`.")
    store, attempt = open_store(args.store), current_attempt()
    port = shared_host_port(attempt.machine) if attempt and attempt.candidate.offer.allocation else args.port
    folders = RunFolders(store, load_spec(store, args.run), Path(".scratch").resolve(), report_download)
    if uses_vllm := attempt and attempt.candidate.offer.capabilities.remote and torch.cuda.is_available():
        check_driver()
    folder = folders.result(args.step, whole=True)
    # Only this user can enter the folder. The path is relative, since a socket's path is limited to about 100 bytes.
    socket_path = os.path.join(os.path.basename(tempfile.mkdtemp(prefix=".socket-", dir=".")), "server")
    if uses_vllm:
        command = vllm_command(folder, args.run, socket_path, args.max_tokens)
    else:
        command = transformers_command(folder, args.run, socket_path)
    with subprocess.Popen(command) as server:
        try:
            started_at = time.monotonic()
            while not is_ready(socket_path):
                if server.poll() is not None or time.monotonic() - started_at > _START_LIMIT_S:
                    raise OrchError("The server did not start. Its own words are above, in the log.")
                time.sleep(0.3)
            asyncio.run(serve_until_idle(server, Gateway(socket_path, key), port, args.idle_minutes * 60))
        finally:
            server.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--store", required=True)
    parser.add_argument("--run", required=True)
    for name in ("--step", "--port", "--max-tokens"):
        parser.add_argument(name, required=True, type=int)
    parser.add_argument("--idle-minutes", required=True, type=float)
    try:
        serve(parser.parse_args())
    except OrchError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
