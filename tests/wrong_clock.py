"""`python wrong_clock.py SECONDS MODULE ...` runs a module as on a computer whose clock is so many seconds fast.

The processes that it starts have the right time, as another computer would.
"""

import runpy
import sys
import time


def command(fast_s, module="orchestrator", python=sys.executable):
    """Returns the command that runs a module with a clock that is `fast_s` seconds fast."""
    return [python, "-P", __file__, str(fast_s), module]


if __name__ == "__main__":
    real_time, fast_s = time.time, float(sys.argv[1])
    time.time = lambda: real_time() + fast_s
    sys.argv = sys.argv[2:]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
