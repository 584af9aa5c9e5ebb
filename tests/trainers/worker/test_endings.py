"""Tests how a job's exit status, exceptions and output determine its outcome."""

import logging

import pytest

from orchestrator.files.hub import HubUnreachable
from orchestrator.messages.errors import OrchError
from orchestrator.runs.records.messages import Outcome
from orchestrator.storage.base import StoreDenied
from trainers.session.failures import outcome_of
from trainers.worker.endings import JobEnding, determine_outcome

TRACEBACK = 'Traceback (most recent call last):\n  File "train.py", line 3, in <module>\n    {}\n{}\n'
LAUNCHER = "failed (exitcode: {}) local_rank: 1\n" + TRACEBACK.format("main()", "errors.ChildFailedError: \nRoot Cause")
ERROR, LOST_PEER = Outcome(kind="error", message="mine"), Outcome(kind="killed", message="Connection closed by peer")


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (RuntimeError("CUDA error: out of memory"), "out_of_memory"),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 9 bytes"), "out_of_memory"),
        (RuntimeError("[gloo/transport/tcp/pair.cc:547] Connection closed by peer [10.0.0.2]"), "killed"),
        (RuntimeError("NCCL error: ncclRemoteError: a remote process exited"), "killed"),
        (RuntimeError("CUDA error: uncorrectable ECC error encountered"), "bad_host"),
        (RuntimeError("CUDA error: device-side assert triggered"), "error"),
        (ConnectionResetError("Connection reset by peer"), "error"),
        (StoreDenied("Access denied."), "store_failed"),
        (HubUnreachable("No answer."), "bad_host"),
        (OrchError("The loss is not finite."), "error"),
    ],
)
def test_an_exception_is_classified_by_its_cause(error, kind):
    assert outcome_of(error).kind == kind


@pytest.mark.parametrize(
    ("text", "kind", "cause"),
    [
        ("RuntimeError: CUDA error: unspecified launch failure", "error", "machine"),
        ("torch.AcceleratorError: CUDA error: an illegal memory access was encountered", "error", "machine"),
        (
            "RuntimeError: CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`",
            "error",
            "machine",
        ),
        ("ncclUnhandledCudaError: Call to CUDA function failed.", "error", "machine"),
        ("RuntimeError: cuDNN error: CUDNN_STATUS_INTERNAL_ERROR", "error", "machine"),
        ("RuntimeError: Triton Error [CUDA]: device kernel image is invalid", "error", "machine"),
        ("httpx.RemoteProtocolError: peer closed connection without sending complete message body", "error", "machine"),
        ("httpx.ReadTimeout: The read operation timed out", "error", "machine"),
        ("RuntimeError: Data processing error: CAS service error : Reqwest Error", "error", "machine"),
        ("huggingface_hub.errors.HfHubHTTPError: 429 Client Error: Too Many Requests", "error", "machine"),
        ("RuntimeError: CUDA unknown error - this may be due to an incorrectly set up environment", "bad_host", None),
        (
            "RuntimeError: Unexpected error from cudaGetDeviceCount(). Error 802: system not yet initialized",
            "bad_host",
            None,
        ),
        ("RuntimeError: Error 803: system has unsupported display driver / cuda driver combination", "bad_host", None),
        (
            "RuntimeError: CUDA error: Invalid access of peer GPU memory over nvlink or a hardware error",
            "bad_host",
            None,
        ),
        ("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB", "out_of_memory", None),
        ("RuntimeError: DefaultCPUAllocator: can't allocate memory", "out_of_memory", "ram"),
        ("OSError: [Errno 28] No space left on device", "error", "disk"),
        ("ImportError: libcudnn.so.9: cannot open shared object file", "error", "unknown"),
        ("ModuleNotFoundError: No module named 'pandsa'", "error", None),
        ("KeyError: 'text'", "error", None),
    ],
)
def test_the_error_messages_of_libraries_are_classified_by_their_cause(text, kind, cause):
    outcome = determine_outcome(JobEnding(1, output=TRACEBACK.format("f()", text), runs_command=True))
    assert (outcome.kind, outcome.cause) == (kind, cause)


def test_a_full_disk_is_recognised_as_the_cause_of_an_orch_error():
    error = OrchError("The export could not be written.")
    error.__cause__ = OSError(28, "No space left on device")
    assert outcome_of(error) == Outcome(kind="error", cause="disk", message=str(error))


def test_running_out_of_memory_is_recognised_when_transformers_only_logs_it(caplog):
    from transformers.utils.loading_report import LoadStateDictInfo, log_state_dict_report

    errors = {"lm_head.weight": "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 448.00 MiB"}
    info = LoadStateDictInfo(set(), set(), set(), [], errors, set())
    with pytest.raises(RuntimeError) as caught:
        log_state_dict_report(None, "org/model", False, info, logging.getLogger("report"))
    assert determine_outcome(JobEnding(1, [outcome_of(caught.value)], output=caplog.text)).kind == "out_of_memory"


@pytest.mark.parametrize(
    ("evidence", "kind"),
    [
        (JobEnding(137, oom_killed=True), "out_of_memory"),
        (JobEnding(1, [LOST_PEER], vanished=True, oom_killed=True), "out_of_memory"),
        (JobEnding(137), "killed"),
        (JobEnding(1, [ERROR], oom_killed=True), "error"),
        (JobEnding(None, [LOST_PEER, ERROR]), "error"),
        (JobEnding(None, [LOST_PEER], vanished=True), "killed"),
        (JobEnding(1, output=LAUNCHER.format(-9)), "killed"),
        (
            JobEnding(1, output=TRACEBACK.format("f()", "torch.OutOfMemoryError: no") + LAUNCHER.format(1)),
            "out_of_memory",
        ),
        (JobEnding(1, output=TRACEBACK.format("except torch.OutOfMemoryError:", "NameError: torch")), "error"),
        (JobEnding(1, output="CUDA out of memory, retrying\n" + TRACEBACK.format("f()", "KeyError: 1")), "error"),
        (JobEnding(1, [ERROR], stop="notice"), "stopped"),
        (JobEnding(0, stop="cancel", signalled=True, runs_command=True), "stopped"),
        (JobEnding(0, stop="cancel", runs_command=True), "succeeded"),
        (JobEnding(0, [ERROR], runs_command=True), "succeeded"),  # The script caught the error.
        (JobEnding(1, [Outcome(kind="succeeded")], runs_command=True), "error"),  # The script failed after its loop.
        (JobEnding(0), "error"),  # The built-in trainer always says how it ended.
    ],
)
def test_a_jobs_outcome_follows_its_root_cause(evidence, kind):
    assert determine_outcome(evidence).kind == kind


def test_the_users_traceback_is_shown_and_not_the_launchers():
    message = determine_outcome(
        JobEnding(1, output="noise\n" + TRACEBACK.format("f()", "KeyError: 1") + LAUNCHER.format(1))
    ).message
    assert "KeyError: 1" in message
    assert "ChildFailedError" not in message and "noise" not in message
