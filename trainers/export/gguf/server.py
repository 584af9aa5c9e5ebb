"""Runs a GGUF file in llama.cpp's server, on a private Unix socket, and asks it what the export's check needs."""

import os
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import httpx
import psutil

from orchestrator.system import resources
from trainers.export.check import failed
from trainers.export.gguf.install import LlamaCpp, last_error

TOP_TOKENS = 40
_TIMEOUT_S = 1800.0  # A large model takes this long at most to load from a slow disk, or to read a prompt.


class Prediction(NamedTuple):
    """What the model expects at one position."""

    log_prob: float  # This is the log-probability of the token that was asked about.
    top: dict[int, float]  # This maps the likeliest tokens to their log-probabilities, the likeliest first.
    stops: bool  # Generation would end at the token that was asked about.


class LlamaServer:
    def __init__(self, client: httpx.Client) -> None:
        self._client = client

    def render(self, messages: Sequence[Any], tools: Sequence[Any] = ()) -> str:
        """Returns the prompt that a chat request with default settings gets."""
        return str(self._ask("/apply-template", messages=messages, **({"tools": tools} if tools else {}))["prompt"])

    def tokenize(self, text: str, *, as_prompt: bool) -> list[int]:
        """Returns the text's tokens. A prompt also gets whatever tokens llama.cpp adds to one."""
        return list(self._ask("/tokenize", content=text, add_special=as_prompt, parse_special=True)["tokens"])

    def predict(self, context: Sequence[int], token: int) -> Prediction:
        """Makes the model write `token` after `context`. The probabilities that it reports ignore that bias."""
        forced = {"logit_bias": [[token, 1e4]], "temperature": 0, "n_predict": 1, "n_probs": TOP_TOKENS}
        reply = self._ask("/completion", prompt=list(context), **forced)
        (position,) = reply["completion_probabilities"]
        top = {entry["id"]: entry["logprob"] for entry in position["top_logprobs"]}
        return Prediction(position["logprob"], top, reply["stop_type"] == "eos")

    def _ask(self, path: str, **request: Any) -> Any:
        reply = self._client.post(path, json=request)
        if reply.is_error:
            raise failed(f"llama.cpp refuses a request to {path}: {reply.text:.300}")
        return reply.json()


@contextmanager
def running(llama_cpp: LlamaCpp, model: Path, context_tokens: int) -> Iterator[LlamaServer]:
    """Yields the server once it has loaded the model."""
    with tempfile.TemporaryDirectory(prefix="orch-") as folder, Path(folder, "log").open("wb") as log:
        socket_path = f"{folder}/server.sock"
        options = ["--model", model, "--host", socket_path, "--ctx-size", context_tokens, "--threads", _threads()]
        # Repacking would copy the weights, which can otherwise stay mapped from the file.
        flags = ["--offline", "--jinja", "--no-ui", "--no-warmup", "--no-repack", "--parallel", 1, "--cache-ram", 0]
        env = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}
        process = subprocess.Popen([llama_cpp.server, *map(str, options + flags)], env=env, stdout=log, stderr=log)
        transport = httpx.HTTPTransport(uds=socket_path)
        try:
            with httpx.Client(transport=transport, base_url="http://llama", timeout=_TIMEOUT_S) as client:
                _wait_until_loaded(client, process)
                yield LlamaServer(client)
        except httpx.TransportError as error:
            reason = last_error(Path(log.name).read_text(errors="replace"))
            raise failed(f"llama.cpp cannot run it: {reason or error}") from error
        finally:
            process.kill()
            process.wait()


def _threads() -> int:
    return int(os.environ.get("OMP_NUM_THREADS") or min(resources.cores(), psutil.cpu_count(logical=False) or 1))


def _wait_until_loaded(client: httpx.Client, process: "subprocess.Popen[bytes]") -> None:
    give_up_at = time.monotonic() + _TIMEOUT_S
    while process.poll() is None and time.monotonic() < give_up_at:
        with suppress(httpx.TransportError):
            if client.get("/health").is_success:
                return
        time.sleep(0.1)
    raise httpx.ConnectError("It did not start")
