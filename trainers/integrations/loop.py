"""`orch.Loop` gives a plain PyTorch or Accelerate loop checkpoints, resuming, metrics and preemption notices."""

from collections.abc import Callable, Iterator, Mapping
from types import TracebackType
from typing import Self, SupportsFloat

from orchestrator.checkpoints.manifest import Manifest
from orchestrator.messages.errors import InputError
from orchestrator.runs.locate import StoreName
from orchestrator.runs.records import codec
from trainers.integrations.registered_state import RegisteredState, Stateful
from trainers.integrations.standalone import STOPPED_EXIT_CODE, script_session
from trainers.runtime.ranks import Ranks


class Loop:
    """Restores the registered state on entry, and saves it between steps.

        with Loop({"model": model, "optimizer": optimizer}) as loop:
            for step in loop.steps(1000):
                ...
                loop.log(loss=loss)

    Every rank runs the same block. `store` and `name` apply outside `orch launch` only, and the intervals and
    `keep` where the recipe sets none. With `overlap`, the state is copied during the next forward and backward
    pass, which is safe only if nothing but `optimizer.step()` changes the weights.
    """

    def __init__(
        self,
        state: Mapping[str, Stateful],
        *,
        per_rank: Mapping[str, Stateful] | None = None,
        store: StoreName = None,
        name: str | None = None,
        every_steps: int | None = None,
        every_minutes: float | None = None,
        keep: int | None = None,
        overlap: bool = False,
    ) -> None:
        if not isinstance(state, Mapping):
            raise InputError('Give Loop its state by name, like Loop({"model": model, "optimizer": optimizer}).')
        self._registered = RegisteredState(state, per_rank or {})
        self._session = script_session(store, name, every_steps=every_steps, every_minutes=every_minutes, keep=keep)
        self._overlap = overlap
        self._entered = self._steps_called = self._in_step = False
        self._values: dict[str, float] = {}
        self._hook_removers: list[Callable[[], None]] = []
        self._set_random_state: Callable[[], None] = lambda: None
        self._step = 0

    @property
    def step(self) -> int:
        """Returns how many steps are finished, including those of earlier attempts."""
        return self._step

    def __enter__(self) -> Self:
        session = self._session.open()
        try:
            self._registered.state()  # State that cannot be saved fails here, and not at the first checkpoint.
            if restored := session.checkpoints.restore(self._registered.state_to_fill):
                self._step = restored.step
                self._set_random_state = self._registered.load(restored, session.reporter.warn)
            session.checkpoints.checkpointer.warm(self._registered.state())
        except BaseException as error:
            session.close(error)
            raise
        for optimizer in self._registered.optimizers:
            self._hook_removers.append(
                optimizer.register_step_pre_hook(lambda *_: session.checkpoints.before_update()).remove
            )
        self._entered = True
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        self._entered = False
        for remove_hook in self._hook_removers:
            remove_hook()
        is_clean_exit = isinstance(error, SystemExit) and (self._session.stopped or not error.code)
        if self._in_step and self._values:  # The script left the loop inside a step.
            self._session.reporter.log(self._step + 1, self._values)
        self._session.close(None if is_clean_exit else error)

    def steps(self, total: int, *, steps_per_epoch: float | None = None) -> Iterator[int]:
        """Yields the remaining steps from 1 to `total`. When the run must stop, it saves and raises SystemExit."""
        if not self._entered or self._steps_called:
            raise InputError("Call loop.steps() once, inside `with Loop(...) as loop:`.")
        session, self._steps_called = self._session, True
        session.begin(self._step, total, steps_per_epoch)
        self._set_random_state()
        for step in range(self._step + 1, total + 1):
            self._in_step = True
            yield step
            values, self._values, self._step, self._in_step = self._values, {}, step, False
            if not session.after_step(step, values, self._registered.state):
                raise SystemExit(STOPPED_EXIT_CODE)
            if not (self._overlap and self._registered.only_optimizers_change_it):
                session.checkpoints.before_update()
        # The code after the loop may change the state, which a second try at saving would read.
        session.checkpoints.finish()

    def load_best(self) -> int:
        """Loads the state of the step with the lowest `eval_loss`, and returns that step."""
        session = self._session
        if not self._entered:
            raise InputError("Call loop.load_best() after the steps, inside `with Loop(...) as loop:`.")
        session.checkpoints.wait_for_save()
        chosen = Ranks().run_on_first(
            lambda: codec.encode(best) if (best := session.checkpoints.best_checkpoint()) else None
        )
        if not chosen:
            raise InputError("No saved step has an eval_loss. Report it inside a step: loop.log(eval_loss=loss).")
        manifest = Manifest.model_validate_json(chosen)
        self._registered.load(
            session.checkpoints.checkpointer.load(manifest, self._registered.state_to_fill), session.reporter.warn
        )
        session.reporter.add_downloaded_bytes(0 if session.rank else manifest.bytes)
        return manifest.step

    def log(self, values: Mapping[str, SupportsFloat] | None = None, /, **named: SupportsFloat) -> None:
        """Reports numbers for this step. `orch` shows `loss` and `eval_loss`, and derives the speed from `tokens`."""
        numbers = {name: _number(value) for name, value in {**(values or {}), **named}.items()}
        if self._in_step:
            self._values |= numbers
            self._session.reporter.keep_alive()
        else:
            self._session.reporter.log(self._step, numbers)


def _number(value: SupportsFloat) -> float:
    return float(value.detach() if hasattr(value, "detach") else value)
