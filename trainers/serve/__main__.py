"""`python -m trainers.serve`: runs an inference server on a run's result, until nobody has used it for a while.

The server listens on a private Unix socket, since vLLM's own key guards only some of its paths. A gateway on the
TCP port checks the key, and forwards each request.
"""

import argparse
import asyncio
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path

from orchestrator.data.tokenizing.tokenizer import find_image_processor
from orchestrator.evaluation.chat_format import ChatFormat
from orchestrator.messages.errors import OrchError, require_extra
from orchestrator.runs.journal import load_spec
from orchestrator.storage.open import open_store
from orchestrator.system.ports import HEALTH_PATH, HOST, KEY_VARIABLE, shared_host_port
from orchestrator.system.processes import process_group
from trainers.export.run_folders import RunFolders
from trainers.export.settings import write_json
from trainers.inference import vllm
from trainers.inference.loading import ModelFiles
from trainers.serve.gateway import Gateway
from trainers.serve.images import RequestImages
from trainers.session.link import current_attempt, report_download

_START_LIMIT_S = 3600.0
_PRINT_EVERY_S = 60.0  # The server prints this often, since a command that neither computes nor prints counts as hung.


def write_chat_format(folder: Path, chat: ChatFormat) -> None:
    """Gives the folder's tokenizer the templates with which a server renders chats and parses answers as trained."""
    config, templates = json.loads((folder / "tokenizer_config.json").read_bytes()), chat.templates()
    config["chat_template"] = [{"name": name, "template": source} for name, source in templates.items()]
    if templates.keys() == {"default"}:
        (folder / "chat_template.jinja").write_text(templates["default"], encoding="utf-8")
        del config["chat_template"]
    write_json(
        folder / "tokenizer_config.json",
        config | {"response_template": chat.response_template or config.get("response_template")},
    )


def vllm_command(
    environment: vllm.Vllm, files: ModelFiles, chat: ChatFormat | None, args: argparse.Namespace, socket_path: str
) -> list[object]:
    flags = [*vllm.engine_flags(files, args.max_tokens), *vllm.server_flags(files, args.run, chat)]
    model = flags.pop(0).removeprefix("--model=")  # The server takes the model only as its first argument.
    return [
        environment.folder / "bin/vllm",
        "serve",
        model,
        f"--uds={socket_path}",
        f"--host={HOST}",
        *flags,
        *vllm.users_flags(),
    ]


def transformers_command(folder: Path, name: str, socket_path: str, chat: ChatFormat | None) -> list[object]:
    """Returns the command that starts `transformers serve`.

    That server names a model by the path that it was given, so the folder is linked under the model's name.
    """
    require_extra("serve", "openai", "Serving without vLLM")
    Path(name).symlink_to(folder)
    return [
        sys.executable,
        "-P",
        "-m",
        "trainers.serve.transformers_server",
        name,
        socket_path,
        json.dumps(chat.settings if chat else {}),
    ]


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
    files = None
    if uses_vllm := vllm.is_wanted():
        vllm.check_driver()
        files = ModelFiles.of_result(folders, folders.result(args.step))
    if not (files and vllm.takes(files)):
        files = ModelFiles(folders.spec, str(folders.result(args.step, whole=True)))
    if chat := ChatFormat.of(folders.tokenizer_files(), folders.learnt_sample(args.step)):
        write_chat_format(files.adapter or Path(files.location), chat)
    recipe = folders.spec.recipe
    processor = find_image_processor(files.location, recipe.revision, None)
    if isinstance(processor, str):
        processor = processor.replace(files.location, args.run)
    images = RequestImages(processor, bool(recipe.data and any(source.fetch_urls for source in recipe.data.sources)))
    # Only this user can enter the folder. The path is relative, since a socket's path is limited to about 100 bytes.
    socket_path = os.path.join(os.path.basename(tempfile.mkdtemp(prefix=".socket-", dir=".")), "server")
    if uses_vllm:
        environment = vllm.install(folders.scratch)
        command, env = vllm_command(environment, files, chat, args, socket_path), environment.variables()
    else:
        command, env = transformers_command(Path(files.location), args.run, socket_path, chat), dict(os.environ)
    with process_group(command, env=env) as server:
        started_at = time.monotonic()
        while not is_ready(socket_path):
            if server.poll() is not None or time.monotonic() - started_at > _START_LIMIT_S:
                raise OrchError("The server did not start. Its own words are above, in the log.")
            time.sleep(0.3)
        asyncio.run(serve_until_idle(server, Gateway(socket_path, key, args.run, images), port, args.idle_minutes * 60))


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
