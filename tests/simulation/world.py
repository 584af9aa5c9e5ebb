"""A fake clock that runs generators as processes, and spans of time in which something is broken."""

import heapq
import inspect
import itertools
from concurrent.futures import Future

from orchestrator.messages.errors import OrchError
from orchestrator.runs.clock import Clock

START = 1_800_000_000.0


class Killed(BaseException):
    """The supervisor's process is gone; none of its handlers run."""


class World(Clock):
    """A clock that advances only in `sleep`, where it runs the processes that fall due."""

    def __init__(self, random):
        self.random = random
        self._now = START
        self._queue = []
        self._order = itertools.count()
        self.in_background_task = False

    def now(self):
        return self._now

    def token(self):
        return f"{self.random.getrandbits(24):06x}"

    def sleep(self, seconds):
        until = self._now + seconds
        while self._queue and self._queue[0][0] <= until:
            self._now, _, process, future = heapq.heappop(self._queue)
            self._step(process, future)
        self._now = until

    def spawn(self, process):
        """Starts a generator that yields the seconds that it waits, and returns a future of its result."""
        future = Future()
        self._step(process, future)
        return future

    def submit(self, call):
        """Runs a call that would really run in a thread. The simulated cloud's slow calls are generators."""
        future = Future()
        try:
            result = call()
        except Exception as error:
            future.set_exception(error)
            return future
        if inspect.isgenerator(result):
            return self.spawn(result)
        future.set_result(result)
        return future

    def _step(self, process, future):
        outer, self.in_background_task = self.in_background_task, True
        try:
            heapq.heappush(self._queue, (self._now + next(process), next(self._order), process, future))
        except StopIteration as stop:
            future.set_result(stop.value)
        except OrchError as error:
            future.set_exception(error)
        finally:
            self.in_background_task = outer


class FaultWindows:
    """Random spans of time in which something is broken. The object is true during those spans."""

    def __init__(self, world, chance, longest_s, horizon_s):
        self._world = world
        starts = [START + world.random.uniform(0, horizon_s) for _ in range(2) if world.random.random() < chance]
        self.spans = [(start, start + world.random.uniform(30, longest_s / 2)) for start in starts]

    def __bool__(self):
        return bool(self.spans) and any(start <= self._world.now() < end for start, end in self.spans)
