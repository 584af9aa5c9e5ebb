"""Works out why a job ended, from what its processes reported, their exit status and the end of their output."""

import re
import signal
from collections.abc import Sequence
from dataclasses import dataclass

from orchestrator.runs.records.messages import Outcome, OutcomeKind, StopReason
from trainers.session.failures import last_lines, recognise_error, unrecognised_outcome

# When one rank or node fails, the others fail because it is gone. The earliest kind in this list is the root cause.
_FAILURE_KINDS: tuple[OutcomeKind, ...] = (
    "bad_host",
    "out_of_memory",
    "store_failed",
    "error",
    "crashed",
    "hung",
    "killed",
)
_LAUNCHER_SAW_SIGNAL = re.compile(  # These are the wordings of torchrun, deepspeed and accelerate.
    r"failed \(exitcode: -(\d+)\)|Process \d+ got signal: (\d+)|exits with return code = -(\d+)|<Signals\.\w+: (\d+)>"
)
_TRACEBACK = "Traceback (most recent call last):"
# transformers logs the real cause, and raises only this text.
_CONVERSION_FAILED = "issues during automatic conversion"
# These codes show a mistake in the command: by shell convention, wrong arguments, no such program, or a closed pipe.
_USAGE_EXIT_CODES = {0, 2, 126, 127, 141}
_TAIL_LINES = 40
_USER_ERROR_SIGNALS = {signal.SIGPIPE}  # A pipeline such as `yes | head` ends with SIGPIPE, and no retry helps.
_EXTERNAL_SIGNALS = {signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP}


@dataclass(frozen=True)
class JobEnding:
    """Holds what the worker knows about a job that has ended."""

    exit_code: int | None  # This is None if the worker killed the job.
    reported: Sequence[Outcome] = ()  # The ranks on this node reported these outcomes.
    vanished: bool = False  # A rank died without reporting an outcome.
    output: str = ""
    oom_killed: bool = False  # The kernel's out-of-memory killer killed a process while the job ran.
    stop: StopReason | None = None  # The job was asked to stop for this reason.
    # The worker sent SIGTERM, so exit status 0 does not mean that the job had finished.
    signalled: bool = False
    runs_command: bool = False  # The job is the recipe's `command`, and not the built-in trainer.


def is_failure(outcome: Outcome) -> bool:
    return outcome.kind in _FAILURE_KINDS


def root_cause(outcomes: Sequence[Outcome]) -> Outcome | None:
    return min(filter(is_failure, outcomes), key=lambda outcome: _FAILURE_KINDS.index(outcome.kind), default=None)


def determine_outcome(ending: JobEnding) -> Outcome:
    """Returns the job's outcome. What the ranks reported takes precedence over the exit status and the output."""
    if stopped := next((outcome for outcome in ending.reported if outcome.kind == "stopped"), None):
        return Outcome(kind="stopped", stop_reason=ending.stop or stopped.stop_reason)
    failure = root_cause(ending.reported)
    if ending.runs_command:
        finished = ending.exit_code == 0 and not ending.signalled
    else:
        finished = bool(ending.reported) and not failure and not ending.vanished
    if finished:
        return Outcome(kind="succeeded")
    if ending.stop and not (failure and failure.kind == "store_failed"):
        # Errors during a requested stop are not counted as failures.
        return Outcome(kind="stopped", stop_reason=ending.stop)
    if failure and _CONVERSION_FAILED in failure.message and (recognised := recognise_error(ending.output)):
        return recognised.replace(message=failure.message)
    if failure and failure.kind != "killed":
        return failure
    signal_number = _fatal_signal(ending)
    if ending.oom_killed and (failure or signal_number == signal.SIGKILL or ending.vanished):
        message = "The machine ran out of RAM, and its kernel killed the job."
        return Outcome(kind="out_of_memory", cause="ram", message=message)
    return _outcome_from_output(ending, signal_number, failure)


def _outcome_from_output(ending: JobEnding, signal_number: int | None, failure: Outcome | None) -> Outcome:
    tail = _error_tail(ending.output)
    # Indented lines quote source code, which may name an error that did not happen.
    unquoted = "\n".join(line for line in tail.splitlines() if not re.match(r"(\[rank\d+\]: )?\s", line))
    recognised = recognise_error(unquoted) if signal_number != signal.SIGKILL else None
    if signal_number:
        cause = f"A training process was killed by {signal.Signals(signal_number).name}."
        # The outcome "crashed" is retried on more machines than an error with this cause is.
        recognised = None if recognised and recognised.cause == "machine" else recognised
        # NCCL aborts a rank that has lost its peer, which counts as "killed". After any other fatal signal this rank is
        # the one that crashed, and connection errors in the output come from its peers.
        if signal_number not in _EXTERNAL_SIGNALS and (
            not recognised or (recognised.kind == "killed" and signal_number != signal.SIGABRT)
        ):
            recognised = Outcome(kind="crashed")
        message = cause if signal_number == signal.SIGKILL else f"{cause}\n\n{tail}".strip()
        return (recognised or Outcome(kind="killed")).replace(message=message)
    if failure:
        return failure
    if ending.vanished and ending.exit_code is None:
        return Outcome(kind="killed", message="A training process died without a word.")
    subject = "The command" if ending.runs_command else "The trainer"
    recognised = recognised or (
        Outcome(kind="error") if ending.exit_code in _USAGE_EXIT_CODES else unrecognised_outcome(unquoted)
    )
    return recognised.replace(message=f"{subject} exited with status {ending.exit_code}.\n\n{tail}".strip())


def _fatal_signal(ending: JobEnding) -> int | None:
    """Returns the signal that killed the job, according to its launcher's output or else its exit status."""
    match = _LAUNCHER_SAW_SIGNAL.search(ending.output)
    signal_number = int(next(filter(None, match.groups()))) if match else (ending.exit_code or 0) - 128
    return signal_number if signal_number in set(signal.Signals) - _USER_ERROR_SIGNALS else None


def _error_tail(output: str) -> str:
    """Returns the last traceback and what follows it, or the last lines if there is no traceback.

    A launcher's own traceback is skipped, since it says only that a child process failed.
    """
    blocks = re.split(rf"(?m)^(?=(?:\[rank\d+\]: )?{re.escape(_TRACEBACK)})", output)
    while len(blocks) > 1 and re.search(r"ChildFailedError|(accelerate|deepspeed)[/\\](commands|launcher)", blocks[-1]):
        blocks.pop()
    lines = blocks[-1].splitlines()
    return last_lines("\n".join(lines if len(blocks) > 1 else lines[-_TAIL_LINES:]))
