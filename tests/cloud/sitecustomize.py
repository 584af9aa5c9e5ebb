"""Adapts Python to the test cloud; this file is copied to every host, where Python loads it at start-up.

SkyPilot tests its connection against two public addresses that no setting changes. This points that
test at the test cloud's own server. And since all hosts share this computer's cores, each computes on one thread.
"""

import atexit
import gc
import os
import sys
from importlib.machinery import PathFinder

os.environ.setdefault("OMP_NUM_THREADS", "1")
# Searching the libraries' objects for garbage takes a fifth of a short process's time, and more as it exits.
gc.set_threshold(50_000)
atexit.register(gc.freeze)


class _Finder:
    """An import hook that replaces SkyPilot's test addresses as soon as their module is loaded."""

    @staticmethod
    def find_spec(name, path, _target=None):
        if name != "sky.backends.backend_utils":
            return None
        spec = PathFinder.find_spec(name, path)
        load = spec.loader.exec_module

        def load_and_redirect(module):
            load(module)
            module._TEST_IP_LIST[:] = ["http://10.77.0.1"]

        spec.loader.exec_module = load_and_redirect
        return spec


sys.meta_path.insert(0, _Finder)
