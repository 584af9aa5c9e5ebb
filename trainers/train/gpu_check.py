"""Checks, before anything is downloaded, that torch can compute on the rented GPUs and communicate between them."""

import math
import time
import warnings

import torch
import torch.distributed as dist

from orchestrator.runs.records.offers import Candidate
from orchestrator.system.threads import in_background
from trainers.session.failures import BadHost
from trainers.train.hardware import Hardware
from trainers.worker.host import requires_gpus
from trainers.worker.settings import number_setting

TIMEOUT_S = 300.0  # NCCL hangs for good on a host whose peer-to-peer transfers are broken.
_MATRIX_SIZE = 256
# The messages are large enough to measure bandwidth, and not latency.
_GPU_MESSAGE_BYTES, _CPU_MESSAGE_BYTES = 256 << 20, 4 << 20
_ROUNDS = 3  # The fastest round counts, so that one slow moment does not reject a machine.


def require_cuda(candidate: Candidate) -> None:
    """Raises if torch cannot use all of the offer's GPUs, since it would otherwise train on the CPU.

    Call this before anything else asks torch about CUDA, since torch gives its reason only once.
    """
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        usable = torch.cuda.device_count() if torch.cuda.is_available() else 0
    offer = candidate.offer
    if usable < offer.gpu_count and requires_gpus(offer) and offer.capabilities.remote:
        reasons = " ".join(str(warning.message) for warning in caught)
        raise BadHost(f"torch {torch.__version__} can use {usable} of {offer.gpu_count} GPUs. {reasons}".strip())


def check_gpus(hardware: Hardware, candidate: Candidate) -> float | None:
    """Raises if a GPU or a link is faulty. Returns the GB/s between ranks, if there are several. This is collective."""
    if not candidate.offer.capabilities.remote:
        return None
    try:
        gb_s = in_background(_exercise, hardware).result(TIMEOUT_S)
    except TimeoutError:
        raise BadHost(f"A first kernel and collective did not end within {TIMEOUT_S:g} s.") from None
    planned_gb_s = candidate.least_link_gb_s if hardware.capability else 0.0
    if gb_s is not None and gb_s < (least := number_setting("ORCH_MIN_LINK_GB_PER_S", planned_gb_s)):
        raise BadHost(f"The GPUs exchange {gb_s:.3g} GB/s, and the plan needs at least {least:.3g}.", "link")
    return gb_s


def _exercise(hardware: Hardware) -> float | None:
    if hardware.device.type == "cuda":
        torch.cuda.set_device(hardware.device)  # The current device is set for each thread separately.
    # The matrix holds small whole numbers, whose products are exact in any precision and order.
    matrix = (torch.arange(_MATRIX_SIZE * _MATRIX_SIZE) % 7 - 3).float().view(_MATRIX_SIZE, _MATRIX_SIZE)
    on_gpu = matrix.to(hardware.device)
    if not (on_gpu @ on_gpu.T).cpu().equal(matrix @ matrix.T):
        raise BadHost(f"A matrix product on {hardware.device} gave a wrong result.")
    return _link_gb_s(hardware) if hardware.ranks > 1 else None


def _link_gb_s(hardware: Hardware) -> float:
    """Returns the bus bandwidth of a ring all-reduce, as the planner counts it. All ranks get the slowest's figure."""
    ranks, size = hardware.ranks, _GPU_MESSAGE_BYTES if hardware.capability else _CPU_MESSAGE_BYTES
    message, best_s = torch.empty(size // 4, device=hardware.device), math.inf
    for _ in range(1 + _ROUNDS):  # The extra first round also sets up the connections.
        float(message.fill_(hardware.rank + 1)[0])  # Reading a value waits for the GPU to finish.
        began_at = time.perf_counter()
        low, high = map(float, hardware.sum(message).aminmax())
        best_s = min(best_s, time.perf_counter() - began_at)
        if not low == high == ranks * (ranks + 1) / 2:
            raise BadHost("A sum across the GPUs gave a wrong result.")
    slowest_s = torch.tensor(best_s, device=hardware.device)
    dist.all_reduce(slowest_s, dist.ReduceOp.MAX)
    return 2 * (ranks - 1) / ranks * size / 1e9 / float(slowest_s)
