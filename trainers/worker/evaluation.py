"""Evaluate a run whose model is stored. In a process of its own, so that nothing in it can cost the run."""

import time
from collections.abc import Callable

from orchestrator.evaluation.records import ORDER_FILE
from orchestrator.runs.records.layout import RunKeys
from trainers.worker import commands
from trainers.worker.output import Log
from trainers.worker.preparation import Context
from trainers.worker.processes import Tree

_TRIES = 2  # Over all attempts. It may be the evaluation that takes their machines down.
_LOOK_S = 0.2


def evaluation_problem(context: Context, log: Log, step: int, is_stopped: Callable[[], bool]) -> str | None:
    """Returns None once the answers of the result, which is of `step`, are stored."""
    spec, scratch, tries = context.spec, context.scratch, f"{RunKeys(context.spec.name).evaluations}begun/"
    if context.nodes.count > 1:
        return "it would keep the other nodes waiting"
    if len(context.store.list(f"{tries}{step}/")) >= _TRIES:
        return f"it was begun on {_TRIES} machines that were then lost"
    context.store.put(f"{tries}{step}/{context.attempt.id}", b"")
    options = {"store": context.store.url, "run": spec.name, "step": step, "scratch": scratch.root}
    options |= {"order": scratch / "uploads" / "eval" / ORDER_FILE, "result": scratch / "export"}
    command = commands.evaluator(spec, context.attempt, context.nodes, scratch, options)
    log.forget_tail()
    tree = Tree(command.argv, command.env, command.cwd, log.write)
    try:
        seen_bytes, changed_at = log.bytes_seen, time.monotonic()
        while (code := tree.exit_code()) is None:
            if log.bytes_seen != seen_bytes:
                seen_bytes, changed_at = log.bytes_seen, time.monotonic()
            if is_stopped():
                return "the machine had to stop"
            if time.monotonic() - changed_at > spec.recipe.limits.stall_minutes * 60:
                return "it printed nothing for limits.stall_minutes"
            time.sleep(_LOOK_S)
    finally:
        tree.kill()
    return (log.tail().strip().rpartition("\n")[2] or f"it ended with status {code}") if code else None
