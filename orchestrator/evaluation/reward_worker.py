"""`python reward_worker.py TIMEOUT_S FILE:FUNCTION...`: runs a user's reward functions, and imports nothing of orch.

Each line of its input is a call in JSON: the function's index, the answer, and the row's columns. Each line of its
output is a number, or a text that says what went wrong. The first line is 0 once the functions are loaded.
"""

import asyncio
import faulthandler
import importlib.util
import inspect
import json
import math
import os
import sys
import traceback
from collections.abc import Callable
from functools import cache
from types import ModuleType
from typing import Any

_GRACE_S = 1.0


@cache
def _load(path: str) -> ModuleType:
    name = os.path.basename(path).removesuffix(".py")
    name = f"reward_{name}" if name in sys.modules else name
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    sys.path.insert(0, os.path.dirname(path))
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _call(function: Callable[..., Any], answer: str, columns: dict[str, Any]) -> float | str:
    """Passes the columns that the function takes. One that is named like its first parameter is `original_NAME`."""
    parameters = list(inspect.signature(function).parameters.values())
    if parameters and parameters[0].kind is inspect.Parameter.POSITIONAL_OR_KEYWORD and parameters[0].name in columns:
        columns[f"original_{parameters[0].name}"] = columns.pop(parameters[0].name)
    if not any(parameter.kind is inspect.Parameter.VAR_KEYWORD for parameter in parameters):
        columns = {parameter.name: columns[parameter.name] for parameter in parameters[1:] if parameter.name in columns}
    result = function(answer, **columns)
    result = asyncio.run(result) if inspect.iscoroutine(result) else result
    if hasattr(result, "__float__") and math.isfinite(result):
        return float(result)
    return f"returned {result!r:.200}, and not a finite number"


def _describe(error: BaseException) -> str:
    """Returns the error with the user's part of its traceback."""
    frames = traceback.extract_tb(error.__traceback__)
    own = traceback.format_list([frame for frame in frames if frame.filename != __file__ and frame.line][-4:])
    return f"raised an error:\n{''.join([*own, *traceback.format_exception_only(error)]).rstrip():.3000}"


def main() -> None:
    # A function may print, or read its input, so the calls and replies move to other descriptors.
    calls, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    timeout_s, places = float(sys.argv[1]), [argument.rpartition(":") for argument in sys.argv[2:]]
    try:
        functions = [getattr(_load(path), name) for path, _, name in places]
    except BaseException as error:
        print(json.dumps(_describe(error)), file=replies)
        return
    print(0, file=replies)
    for index, answer, columns in map(json.loads, calls):
        # A function that hangs must end even if the trainer is killed meanwhile.
        faulthandler.dump_traceback_later(timeout_s + _GRACE_S, exit=True)
        try:
            reply = _call(functions[index], answer, columns)
        except BaseException as error:
            reply = _describe(error)
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(reply), file=replies)


if __name__ == "__main__":
    main()
