"""Work out why a job ended, from what its processes reported, their exit status and their last words."""

import re
import signal
from collections.abc import Sequence
from dataclasses import dataclass

from orchestrator.runs.records.messages import Outcome, OutcomeKind, StopReason
from trainers.session.failures import last_lines, sign_in, unexplained

# When one rank or node fails, the rest fail of its absence. The first kind here is the root cause.
_CAUSES: tuple[OutcomeKind, ...] = ("bad_host", "out_of_memory", "store_failed", "error", "crashed", "hung", "killed")
_LAUNCHER_SAW_SIGNAL = re.compile(  # As torchrun, deepspeed and accelerate put it.
    r"failed \(exitcode: -(\d+)\)|Process \d+ got signal: (\d+)|exits with return code = -(\d+)|<Signals\.\w+: (\d+)>"
)
_TRACEBACK = "Traceback (most recent call last):"
_CONVERSION_FAILED = "issues during automatic conversion"  # transformers logs why, and raises only this.
_MISUSED = {0, 2, 126, 127, 141}  # By a shell's custom: wrong arguments, no such program, or a closed pipe.
_LAST_WORDS = 40  # Lines of output.
_NO_RETRY_HELPS = {signal.SIGPIPE}  # As in `yes | head`.
_SENT_BY_OTHERS = {signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP}


@dataclass(frozen=True)
class Evidence:
    exit_code: int | None  # None if the worker ended the job.
    reported: Sequence[Outcome] = ()  # By the ranks on this node.
    vanished: bool = False  # A rank died without a word.
    output: str = ""
    oom_killed: bool = False  # The kernel killed something for memory meanwhile.
    stop: StopReason | None = None  # The job was asked to stop,
    signalled: bool = False  # by SIGTERM, so that exit status 0 does not mean that it had finished.
    own_command: bool = False


def is_failure(outcome: Outcome) -> bool:
    return outcome.kind in _CAUSES


def root_cause(outcomes: Sequence[Outcome]) -> Outcome | None:
    return min(filter(is_failure, outcomes), key=lambda outcome: _CAUSES.index(outcome.kind), default=None)


def judge(evidence: Evidence) -> Outcome:
    if stopped := next((outcome for outcome in evidence.reported if outcome.kind == "stopped"), None):
        return Outcome(kind="stopped", stop_reason=evidence.stop or stopped.stop_reason)
    failure = root_cause(evidence.reported)
    if evidence.own_command:
        finished = evidence.exit_code == 0 and not evidence.signalled
    else:
        finished = bool(evidence.reported) and not failure and not evidence.vanished
    if finished:
        return Outcome(kind="succeeded")
    if evidence.stop and not (failure and failure.kind == "store_failed"):
        return Outcome(kind="stopped", stop_reason=evidence.stop)  # What breaks in a shutdown is nobody's error.
    if failure and _CONVERSION_FAILED in failure.message and (found := sign_in(evidence.output)):
        return found.replace(message=failure.message)
    if failure and failure.kind != "killed":
        return failure
    number = _fatal_signal(evidence)
    if evidence.oom_killed and (failure or number == signal.SIGKILL or evidence.vanished):
        message = "The machine ran out of RAM, and its kernel killed the job."
        return Outcome(kind="out_of_memory", cause="ram", message=message)
    return _from_output(evidence, number, failure)


def _from_output(evidence: Evidence, number: int | None, failure: Outcome | None) -> Outcome:
    words = _last_words(evidence.output)
    unquoted = "\n".join(line for line in words.splitlines() if not re.match(r"(\[rank\d+\]: )?\s", line))
    found = sign_in(unquoted) if number != signal.SIGKILL else None
    if number:
        cause = f"A training process was killed by {signal.Signals(number).name}."
        found = None if found and found.cause == "machine" else found  # A crash gets more machines than that would.
        # NCCL aborts a rank that has lost its peer. With any other fault, it is the peers that have lost this one.
        if number not in _SENT_BY_OTHERS and (not found or (found.kind == "killed" and number != signal.SIGABRT)):
            found = Outcome(kind="crashed")
        message = cause if number == signal.SIGKILL else f"{cause}\n\n{words}".strip()
        return (found or Outcome(kind="killed")).replace(message=message)
    if failure:
        return failure
    if evidence.vanished and evidence.exit_code is None:
        return Outcome(kind="killed", message="A training process died without a word.")
    what = "The command" if evidence.own_command else "The trainer"
    found = found or (Outcome(kind="error") if evidence.exit_code in _MISUSED else unexplained(unquoted))
    return found.replace(message=f"{what} exited with status {evidence.exit_code}.\n\n{words}".strip())


def _fatal_signal(evidence: Evidence) -> int | None:
    seen = _LAUNCHER_SAW_SIGNAL.search(evidence.output)
    number = int(next(filter(None, seen.groups()))) if seen else (evidence.exit_code or 0) - 128
    return number if number in set(signal.Signals) - _NO_RETRY_HELPS else None


def _last_words(output: str) -> str:
    """The last traceback and what follows it, but not a launcher's own, which only says that a child failed."""
    blocks = re.split(rf"(?m)^(?=(?:\[rank\d+\]: )?{re.escape(_TRACEBACK)})", output)
    while len(blocks) > 1 and re.search(r"ChildFailedError|(accelerate|deepspeed)[/\\](commands|launcher)", blocks[-1]):
        blocks.pop()
    lines = blocks[-1].splitlines()
    return last_lines("\n".join(lines if len(blocks) > 1 else lines[-_LAST_WORDS:]))
