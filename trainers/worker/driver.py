"""`python driver.py COUNT`: start CUDA, and write and read each GPU's memory. Prints what fails.

NVML still answers where CUDA cannot start. This asks the driver itself, so it needs no torch, and takes a second or
two. It runs in a process of its own, whose contexts end with it.
"""

import ctypes
import sys
from typing import Any

_WORDS, _PATTERN = 1 << 18, 0x5A3C_96E1


class _Failed(Exception):
    pass


def problem(cuda: Any, count: int) -> str | None:
    def call(name: str, *arguments: Any) -> None:
        if code := getattr(cuda, name)(*arguments):
            text = ctypes.c_char_p(b"unknown")
            cuda.cuGetErrorString(code, ctypes.byref(text))
            raise _Failed(f"{name} gave error {code}: {(text.value or b'unknown').decode()}")

    found, device, context, address = ctypes.c_int(), ctypes.c_int(), ctypes.c_void_p(), ctypes.c_uint64()
    try:
        call("cuInit", 0)
        call("cuDeviceGetCount", ctypes.byref(found))
    except _Failed as failure:
        return f"CUDA does not start on the machine ({failure})."
    if found.value < count:
        return f"CUDA finds {found.value} of the machine's {count} GPUs."
    for index in range(count):
        words = (ctypes.c_uint32 * _WORDS)()
        size = ctypes.c_size_t(ctypes.sizeof(words))
        try:
            call("cuDeviceGet", ctypes.byref(device), index)
            call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
            call("cuCtxSetCurrent", context)
            call("cuMemAlloc_v2", ctypes.byref(address), size)
            call("cuMemsetD32_v2", address, _PATTERN, ctypes.c_size_t(_WORDS))
            call("cuMemcpyDtoH_v2", words, address, size)
        except _Failed as failure:
            return f"GPU {index} does not work ({failure})."
        if set(words) != {_PATTERN}:
            return f"GPU {index} does not give back what was written to it."
    return None


if __name__ == "__main__":
    try:
        print(problem(ctypes.CDLL("libcuda.so.1"), int(sys.argv[1])) or "")
    except OSError as error:
        print(f"The machine lacks CUDA's driver ({error}).")
