"""Checks that CUDA starts and that each GPU's memory works. `python driver.py COUNT` prints any fault.

NVML still answers where CUDA cannot start, so this script calls the CUDA driver itself. It needs no torch, and takes a
second or two. It runs in a process of its own, so that its CUDA contexts are freed when it exits.
"""

import ctypes
import sys
from typing import Any

_TEST_WORDS, _PATTERN = 1 << 18, 0x5A3C_96E1


class _CudaCallFailed(Exception):
    pass


def find_problem(cuda: Any, count: int) -> str | None:
    """Returns a description of the first fault in `count` GPUs, or None. `cuda` is the loaded driver library."""

    def call(name: str, *arguments: Any) -> None:
        if code := getattr(cuda, name)(*arguments):
            text = ctypes.c_char_p(b"unknown")
            cuda.cuGetErrorString(code, ctypes.byref(text))
            raise _CudaCallFailed(f"{name} gave error {code}: {(text.value or b'unknown').decode()}")

    device_count, device, context, address = ctypes.c_int(), ctypes.c_int(), ctypes.c_void_p(), ctypes.c_uint64()
    try:
        call("cuInit", 0)
        call("cuDeviceGetCount", ctypes.byref(device_count))
    except _CudaCallFailed as failure:
        return f"CUDA does not start on the machine ({failure})."
    if device_count.value < count:
        return f"CUDA finds {device_count.value} of the machine's {count} GPUs."
    for index in range(count):
        words = (ctypes.c_uint32 * _TEST_WORDS)()
        size = ctypes.c_size_t(ctypes.sizeof(words))
        try:
            call("cuDeviceGet", ctypes.byref(device), index)
            call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
            call("cuCtxSetCurrent", context)
            call("cuMemAlloc_v2", ctypes.byref(address), size)
            call("cuMemsetD32_v2", address, _PATTERN, ctypes.c_size_t(_TEST_WORDS))
            call("cuMemcpyDtoH_v2", words, address, size)
        except _CudaCallFailed as failure:
            return f"GPU {index} does not work ({failure})."
        if set(words) != {_PATTERN}:
            return f"GPU {index} does not give back what was written to it."
    return None


if __name__ == "__main__":
    try:
        print(find_problem(ctypes.CDLL("libcuda.so.1"), int(sys.argv[1])) or "")
    except OSError as error:
        print(f"The machine lacks CUDA's driver ({error}).")
