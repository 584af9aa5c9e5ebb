"""Tests how the serving job checks the GPU driver and sets vLLM up."""

import os
import sys
from types import SimpleNamespace

import pytest

from orchestrator.messages.errors import OrchError
from trainers.serve import __main__ as serve


@pytest.mark.parametrize(("cuda_version", "is_enough"), [((13, 0), True), ((12, 8), False), (None, False)])
def test_a_driver_that_cannot_run_vllm_is_named(monkeypatch, cuda_version, is_enough):
    monkeypatch.setattr(serve, "find_gpus", lambda: SimpleNamespace(cuda_version=cuda_version))
    if is_enough:
        serve.check_driver()
    else:
        with pytest.raises(OrchError, match="driver 580"):
            serve.check_driver()


def test_vllm_is_set_up_again_on_a_retry_and_sends_no_usage_statistics(monkeypatch, tmp_path):
    run, path = serve.subprocess.run, f"{os.path.dirname(sys.executable)}{os.pathsep}{os.environ['PATH']}"
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", {"PATH": path, "VLLM_USE_FLASHINFER_SAMPLER": "1"})
    monkeypatch.setattr(serve, "_usable_share", lambda: 0.9)
    monkeypatch.setattr(serve.subprocess, "run", lambda argv, **options: argv[1] == "venv" and run(argv, **options))
    first, second = (serve.vllm_command(tmp_path, "sft", "private/server", 8192) for _ in range(2))
    assert (
        first == second
        and "--uds=private/server" in first
        and not any(argument.startswith("--port") for argument in first)
    )
    assert (os.environ["VLLM_NO_USAGE_STATS"], os.environ["VLLM_USE_FLASHINFER_SAMPLER"]) == ("1", "1")
