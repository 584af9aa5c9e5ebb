"""Gives answers the rewards that `grpo.reward` names: evaluation's own metrics, and the user's functions."""

import json
import os
import posixpath
import subprocess
import sys
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path, PurePosixPath
from typing import Any

from orchestrator.evaluation import reward_worker
from orchestrator.evaluation.records import Prompt, ThoughtMarks
from orchestrator.evaluation.scoring import final_or_none, grade
from orchestrator.messages.errors import OrchError
from orchestrator.recipe.objective_settings import Reward
from orchestrator.recipe.schema import Recipe
from orchestrator.recipe.secrets import job_env
from orchestrator.recipe.values import Metric
from orchestrator.system.processes import process_group
from orchestrator.system.threads import in_background

_LEAST_LOAD_TIMEOUT_S = 600.0  # A function's file may load a model of its own.


class RewardError(OrchError):
    """A reward function could not be loaded, or has failed on an answer."""


def reward_folder(recipe: Recipe) -> PurePosixPath:
    """Returns the folder from which the reward functions are uploaded. It need not exist on this computer."""
    folders = [posixpath.dirname(_with_slashes(reward.file)) for reward in recipe.grpo.functions]
    return PurePosixPath(_with_slashes(recipe.workdir) if recipe.workdir else posixpath.commonpath(folders))


def _with_slashes(path: str) -> str:
    """A recipe from Windows is read on Linux too."""
    return path if path.startswith("/") else path.replace("\\", "/")


class Rewards:
    """Scores answers. The functions run in a process of their own, so that one which hangs or crashes can be named."""

    def __init__(
        self, recipe: Recipe, marks: ThoughtMarks | None, folder: Path | None = None, python: str = sys.executable
    ) -> None:
        """`folder` is a copy of `reward_folder`, if the functions are not to be run in place."""
        self._settings, self._marks, self._stack = recipe.grpo, marks, ExitStack()
        self._metrics: dict[str, Metric] = {metric: metric for metric in recipe.grpo.metrics}
        if not (functions := recipe.grpo.functions):
            return
        source = reward_folder(recipe)
        folder = folder or Path(source)
        places = [folder / PurePosixPath(_with_slashes(reward.reward)).relative_to(source) for reward in functions]
        command = [python, "-P", "-B", reward_worker.__file__, recipe.grpo.reward_timeout_seconds, *places]
        # A fixed seed for hashes keeps the order of a function's sets the same after a preemption.
        env = {"PYTHONHASHSEED": "0", **os.environ, **job_env(recipe)}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        self._process = self._stack.enter_context(process_group(command, cwd=folder, env=env, **pipes))
        if isinstance(problem := self._reply(max(_LEAST_LOAD_TIMEOUT_S, recipe.grpo.reward_timeout_seconds)), str):
            self.close()
            raise RewardError(f"grpo.reward: loading {', '.join(map(_short_name, functions))} {problem}")

    def score(self, prompt: Prompt, answer: str, *, cut_off: bool) -> list[float]:
        """Returns each reward of the answer, unweighted. Under a metric, an answer that was cut off is wrong."""
        final = None if cut_off else final_or_none(answer, prompt, self._marks)
        return [
            self._call(reward, prompt, answer)
            if reward.file
            else float(bool(grade(final, prompt, self._metrics[reward.reward], self._marks)))
            for reward in self._settings.reward
        ]

    def total(self, parts: list[float]) -> float:
        """Returns the weighted sum of what `score` gave."""
        return sum(reward.weight * part for reward, part in zip(self._settings.reward, parts, strict=True))

    def close(self) -> None:
        self._stack.close()

    def _call(self, reward: Reward, prompt: Prompt, answer: str) -> float:
        assert self._process.stdin
        columns: Mapping[str, Any] = prompt.columns or {}
        call = json.dumps([self._settings.functions.index(reward), answer, columns]).encode() + b"\n"
        with suppress(BrokenPipeError):  # The reply says that the process has ended.
            while call:
                call = call[self._process.stdin.write(call) :]
        if isinstance(reply := self._reply(self._settings.reward_timeout_seconds), str):
            self.close()
            row = json.dumps(columns, ensure_ascii=False)
            raise RewardError(
                f"The reward {_short_name(reward)} {reply}\nThe row: {row:.1000}\nThe answer: {answer!r:.1000}"
            )
        return reply

    def _reply(self, timeout_s: float) -> float | str:
        """Returns the process's next number, or the end of a sentence that says what went wrong."""
        assert self._process.stdout
        try:
            line = in_background(self._process.stdout.readline).result(timeout_s)
        except TimeoutError:
            return f"did not return within {timeout_s:g} s. If it needs longer, raise grpo.reward_timeout_seconds."
        reply: float | str = json.loads(line) if line else f"ended its process, with status {self._process.wait()}."
        return reply


def _short_name(reward: Reward) -> str:
    return posixpath.basename(_with_slashes(reward.reward))
