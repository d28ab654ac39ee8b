"""What this machine has: its device, its fastest safe precision and its memory."""

import ctypes
import gc
import os
import platform
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, Literal, NamedTuple

import psutil
import torch

from scm.errors import unknown

Precision = Literal["auto", "fp32", "bf16", "fp16"]
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
FASTEST_CLOCK = 3e9  # of any GPU, in cycles a second


class Card(NamedTuple):
    name: str
    capability: int  # 89 for sm_89
    processors: int


def best_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("mps" if torch.backends.mps.is_available() else "cpu")


def with_fp64(device: torch.device) -> torch.device:
    """It, or the CPU in place of Apple's GPUs, which have none."""
    return device if device.type == "cuda" else torch.device("cpu")


def card_of(device: torch.device) -> Card:
    if device.type != "cuda":
        return Card(f"{device.type}, {platform.machine()} {torch.backends.cpu.get_cpu_capability()}", 0, 1)
    card = torch.cuda.get_device_properties(device)
    return Card(card.name, 10 * card.major + card.minor, card.multi_processor_count)


def choose_precision(precision: str, device: torch.device) -> str:
    if precision in DTYPES:
        return precision
    if precision != "auto":
        raise unknown("precision", precision, ["auto", *DTYPES])
    if device.type == "cuda":
        return "bf16" if card_of(device).capability >= 80 else "fp16"
    return "bf16" if device.type == "cpu" and _cpu_gains_by_bf16() else "fp32"


def _cpu_gains_by_bf16() -> bool:
    """With no instructions for it, bf16 is ten times slower than fp32. With Intel's AVX-512 alone, a quarter slower."""
    has = torch.cpu.get_capabilities().get
    is_amd = has("sse4a")
    return bool(has("amx_bf16") or (is_amd and has("avx512_bf16")))


def autocast(precision: str, device: torch.device) -> torch.autocast:
    """Mixed precision. A meta device follows the CPU's setting."""
    half = None if precision == "fp32" else DTYPES[precision]
    kind = "cpu" if device.type == "meta" else device.type
    return torch.autocast(kind, half, enabled=half is not None, cache_enabled=False)


@contextmanager
def true_fp32(on: bool = True) -> Iterator[None]:
    """Left to itself, a GPU rounds the inputs of an fp32 convolution to TF32, which has the digits of fp16."""
    # Read by the new names and set by the old: torch refuses to read the old ones once only the new have changed.
    backends: Any = torch.backends
    modes = {backends.cudnn: backends.cudnn.conv, backends.cuda.matmul: backends.cuda.matmul}
    rounding = [backend for backend, mode in modes.items() if on and mode.fp32_precision == "tf32"]
    for backend in rounding:
        backend.allow_tf32 = False
    try:
        yield
    finally:
        for backend in rounding:
            backend.allow_tf32 = True


@contextmanager
def arithmetic(precision: str, device: torch.device) -> Iterator[None]:
    """Mixed precision, or fp32 with all its digits."""
    with autocast(precision, device), true_fp32() if precision == "fp32" and device.type == "cuda" else nullcontext():
        yield


def precision_of(dtype: torch.dtype) -> str:
    return {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(dtype, "fp32")


def _autocast_dtype(device: torch.device) -> torch.dtype | None:
    kind = "cpu" if device.type == "meta" else device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def compute_precision(device: torch.device) -> str:
    """The one that autocast asks for."""
    return precision_of(_autocast_dtype(device) or torch.float32)


def compute_dtype(x: torch.Tensor) -> torch.dtype:
    """The type that autocast asks for, else that of `x`."""
    dtype = _autocast_dtype(x.device)
    return x.dtype if dtype is None else dtype


def usable_memory(device: torch.device) -> int:
    """The bytes that this process could yet fill. On a GPU, those of other programs and of live tensors are not."""
    if device.type != "cuda":
        return psutil.virtual_memory().total
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    free, _ = torch.cuda.mem_get_info(device)
    return free + cached


def release_memory() -> None:
    """Free the GPU's memory that only cycles keep alive, and hand what is unused back to other processes."""
    if torch.cuda.is_available():
        gc.collect()
        torch.cuda.empty_cache()


def wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    elif device.type == "mps":
        torch.mps.synchronize()


def is_alive(device: torch.device) -> bool:
    """After some faults of a kernel, every further call to the GPU fails."""
    try:
        wait_for(device)
    except RuntimeError:
        return False
    return True


class Timing(NamedTuple):
    launching: float  # the seconds until the host has launched a call
    seconds: float  # and until the device has finished it


def timed(work: Callable[[], Any], device: torch.device, calls: int = 1) -> Timing:
    wait_for(device)
    began = time.perf_counter()
    for _ in range(calls):
        work()
    launched = time.perf_counter()
    wait_for(device)
    return Timing((launched - began) / calls, (time.perf_counter() - began) / calls)


def device_seconds(work: Callable[[], Any], device: torch.device, calls: int = 4) -> float:
    """What a call costs the device alone. It is kept busy meanwhile, so that it never waits for a launch."""
    work()
    launching, whole = timed(work, device)
    if device.type != "cuda":
        return whole
    found = []
    with torch.cuda.device(device):
        for _ in range(3):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            torch.cuda._sleep(int(launching * calls * FASTEST_CLOCK))
            start.record()
            for _ in range(calls):
                work()
            end.record()
            end.synchronize()
            found.append(start.elapsed_time(end) / 1000 / calls)
    return min(found)


def tune_process() -> None:
    """Process-wide settings for speed, which the commands make and a library call does not."""
    torch.backends.cudnn.benchmark = True
    launched = "ACCELERATE_MIXED_PRECISION" in os.environ or "LOCAL_WORLD_SIZE" in os.environ
    if launched and os.environ.get("OMP_NUM_THREADS", "1") == "1":  # the launchers' own default
        cores = min(psutil.cpu_count(logical=False) or 1, _allowed_cores())
        torch.set_num_threads(max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1))))
    if platform.libc_ver()[0] == "glibc":
        # Keep freed activations in the heap. Given back to the system, each costs its page faults again.
        trim_threshold = -1
        mmap_threshold = -3
        for option, size in (trim_threshold, 2**31 - 1), (mmap_threshold, 2**28):
            ctypes.CDLL(None).mallopt(option, size)


def _allowed_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
