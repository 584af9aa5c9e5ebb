"""Sorts a failure into the kind that decides the supervisor's response."""

import re
import textwrap
import traceback

from orchestrator.files.hub import HubUnreachable
from orchestrator.messages.errors import OrchError
from orchestrator.runs.records.messages import Cause, Outcome
from orchestrator.storage.base import Missing, StoreError

_MAX_MESSAGE_CHARS, _MAX_LINE_CHARS = 6000, 2000

_OUT_OF_RAM = Outcome(kind="out_of_memory", cause="ram")
_NETWORK_ERRORS = (
    r"\b(httpx2?|httpcore2?|urllib3|requests|aiohttp)\.[\w.]*(Timeout|Connect|Protocol|Read|Write|Chunked|MaxRetry)\w*:"
    r"|CAS service error|IncompleteRead|Connection(Reset|Aborted)Error|failure in name resolution|URLError"
    r"|HTTPError.*\b(408|429|5\d\d)\b|couldn't connect to 'http"
)
_MACHINE_ERROR = Outcome(kind="error", cause="machine")
# The first pattern that matches decides the outcome.
_ERROR_PATTERNS: tuple[tuple[Outcome, str], ...] = (
    (_OUT_OF_RAM, r"cudaHost(Alloc|Register)|CachingHostAllocator"),
    (
        Outcome(kind="out_of_memory"),
        r"OutOfMemoryError|(CUDA|HIP|MPS backend)( error:)? out of memory|CU(BLAS|DNN)_STATUS_ALLOC_FAILED"
        r"|Cuda failure.*out of memory|\[CUDA\]: out of memory|CUDA driver error: out of memory",
    ),
    (_OUT_OF_RAM, r"\bMemoryError\b|std::bad_alloc|can't allocate memory|Cannot allocate memory"),
    (Outcome(kind="error", cause="disk"), r"No space left on device|Disk quota exceeded"),
    (
        Outcome(kind="bad_host"),
        r"uncorrectable (ECC|NVLink) error|driver on your system is too old|CUDA driver version is insufficient"
        r"|No CUDA GPUs are available|fallen off the bus|CUDA-capable device\(s\) is/are busy or unavailable"
        r"|CUDA driver initialization failed|no kernel image is available for execution|CUDA unknown error"
        r"|Error 80[234]:|system not yet initialized|unsupported display driver|over nvlink or a hardware error"
        r"|forward compatibility was attempted|Found no NVIDIA driver",
    ),
    (
        Outcome(kind="killed"),
        r"Dist(Network|Store)Error|gloo/transport|nccl(Remote|System)Error|NCCL communicator was aborted"
        r"|Watchdog caught collective operation timeout|Rendezvous(Connection|Timeout)Error"
        r"|DataLoader worker \(pid.*(killed by signal: (Killed|Terminated)|exited unexpectedly)",
    ),
    (
        _MACHINE_ERROR,
        r"(CUDA|HIP|NCCL|cuDNN|Triton)( driver)? ([Ee]rror|failure)|CU(BLAS|DNN|SOLVER|SPARSE|FFT)_[A-Z_]+"
        r"|nccl[A-Z]\w+Error|AcceleratorError|DistBackendError|NVML_|\btriton\.\w+",
    ),
    (_MACHINE_ERROR, _NETWORK_ERRORS),
)
# These errors of Python's show only that the program is wrong.
_PROGRAMMING_ERROR = re.compile(
    r"(?m)^(\[rank\d+\]: )?(Syntax|Indentation|Name|UnboundLocal|ModuleNotFound|Attribute|Type|Key|Index|Value"
    r"|FileNotFound|ZeroDivision|NotImplemented)Error\b"
)


class BadHost(OrchError):
    """This machine is faulty, and another machine of the same kind should work."""

    def __init__(self, message: str, cause: Cause | None = None) -> None:
        super().__init__(message)
        self.cause = cause


def recognise_error(text: str) -> Outcome | None:
    """Returns the outcome for an error's text if the text shows that the fault may lie outside the user's code."""
    return next((outcome for outcome, pattern in _ERROR_PATTERNS if re.search(pattern, text)), None)


def unrecognised_outcome(text: str) -> Outcome:
    """Returns the outcome for an error that `recognise_error` does not know."""
    return Outcome(kind="error", cause=None if _PROGRAMMING_ERROR.search(text) else "unknown")


def outcome_of(error: BaseException) -> Outcome:
    # The launch checked access to the hub, so an unreachable hub is this machine's fault.
    if isinstance(error, BadHost | HubUnreachable):
        return Outcome(kind="bad_host", cause=getattr(error, "cause", None), message=last_lines(str(error)))
    if isinstance(error, StoreError) and not isinstance(error, Missing):
        return Outcome(kind="store_failed", message=last_lines(str(error)))
    from_cause = recognise_error(repr(error.__cause__)) if error.__cause__ else None
    if isinstance(error, OrchError):
        return (from_cause or Outcome(kind="error")).replace(message=last_lines(str(error)))
    if isinstance(error, KeyboardInterrupt):
        return Outcome(kind="killed", message="The training process was interrupted.")
    cause = "".join(traceback.format_exception_only(error))
    trace = "".join(traceback.format_exception(error))
    # Only the error's own text is searched. The full trace quotes source lines, which may name an error that they
    # handle.
    outcome = recognise_error(cause) or from_cause or unrecognised_outcome(cause)
    headline = textwrap.shorten(json_safe(cause).strip().splitlines()[-1 if isinstance(error, SyntaxError) else 0], 300)
    return outcome.replace(message=f"{headline}\n\n{last_lines(trace)}")


def store_wait_warning(error: StoreError) -> str:
    return f"Waiting for the store, for up to checkpoint.max_unsaved_minutes. {error}"


def json_safe(text: str) -> str:
    """Escapes what JSON cannot hold, such as a file name in a message that is not UTF-8."""
    return text.encode(errors="backslashreplace").decode()


def last_lines(text: str) -> str:
    """Returns the end of a text, cut between words so that no half of a secret escapes redaction."""
    text = json_safe(text)
    lines = [
        line if len(line) < _MAX_LINE_CHARS else textwrap.shorten(line, _MAX_LINE_CHARS) for line in text.splitlines()
    ]
    end = "\n".join(lines).rstrip()
    return end if len(end) <= _MAX_MESSAGE_CHARS else end[-_MAX_MESSAGE_CHARS:].partition("\n")[2]
