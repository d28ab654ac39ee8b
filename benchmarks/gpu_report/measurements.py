"""What the report measures. Each function is a `Measurement`'s generator.

Without a real GPU the sizes are tiny: such a run only shows that the command works.
"""

import os
import re
import statistics
import subprocess
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import count
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional

import scm
from benchmarks import foreign, steps
from benchmarks.gpu_report.workers import Result
from benchmarks.timing import DEVICE, HALF, clock, product
from scm.runtime.hardware import DTYPES, card_of
from scm.tangent import choice
from scm.tangent.attention import attention
from scm.tangent.pair import Pair
from scm.training import doctor

ROOT = Path(__file__).parents[2]
HAS_GPU = DEVICE.type == "cuda" and card_of(DEVICE).name != "Simulated"
TINY_NETWORK = {} if HAS_GPU else {"net.width": 12, "net.multipliers": [1], "net.blocks": 1, "data.size": 8}
ROUND_COUNT = 5 if HAS_GPU else 1
ROUND_SECONDS = 0.2 if HAS_GPU else 0
KERNEL_KINDS = {  # the first pattern that matches a kernel's name gives its kind
    "attention": "flash|fmha|sdpa|attention|tangent_kernel",
    "our norm kernels": "^(forward|backward)_kernel",
    "kernels from torch.compile": "^triton_",
    "convolutions": "fprop|dgrad|wgrad|conv|cudnn",
    "matrix products": "nvjet|gemm|cutlass|cublas|mm$",
    "optimizer and EMA": "multi_tensor|foreach|adam",
    "other": "",
}
Phases = Iterator[Result | None]


def scale_batch(batch_size: int) -> int:
    """`batch_size` is for a GPU of 80 GB."""
    if not HAS_GPU:
        return 2
    return max(1, batch_size // 2 ** max(0, (2**36 // torch.cuda.mem_get_info()[1]).bit_length()))


def time_calls(run: Callable[[], Any], item_count: int) -> Result:
    clock(run)
    call_count = max(1, round(ROUND_SECONDS / clock(run)))
    seconds = [clock(run, call_count) for _ in range(ROUND_COUNT)]
    median = statistics.median(seconds)
    return {"seconds": median, "spread": (max(seconds) - min(seconds)) / median, "item_count": item_count}


def describe_machine() -> Phases:
    yield None
    result = doctor.machine(DEVICE) | {"has_gpu": HAS_GPU}
    if HAS_GPU:
        matrix_product = product()
        result["product_tflops"] = matrix_product.flops / time_calls(matrix_product.run, 1)["seconds"] / 1e12
    yield result


def run_kernel_test(part: str) -> Phases:
    """Without a GPU, in Triton's interpreter."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}
    environment["TRITON_INTERPRET"] = str(int(not HAS_GPU))
    subprocess.run([sys.executable, ROOT / "tests/kernel_checks.py", part], env=environment, check=True)
    yield None
    yield {}


def time_step(batch_size: int, profile: bool = False, **overrides: Any) -> Phases:
    """The paper's CIFAR-10 sCT step, with the optimizer and the EMA."""
    trainer = steps.trainer("cifar10", batch=scale_batch(batch_size), **TINY_NETWORK | overrides)
    trainer.warm_up_shapes(0)
    yield None
    step_numbers = count()

    def run() -> None:
        trainer.step(next(step_numbers))

    result = time_calls(run, trainer.config.batch)
    result |= {"cuda_graph": trainer.decision.reason, "kernel_trials": [*map(vars, choice.verdicts.values())]}
    yield result | (profile_kernels(run) if profile else {})


def time_baseline_step(batch_size: int, channels_last: bool, compiled: bool = False) -> Phases:
    layout = torch.channels_last if channels_last else torch.contiguous_format
    contender = steps.plain("cifar10", "", layout, compiled, batch=scale_batch(batch_size), **TINY_NETWORK)
    if compiled:
        contender.run()
    yield None
    yield time_calls(contender.run, contender.items)


def profile_kernels(run: Callable[[], Any]) -> Result:
    """The seconds of one call, by kind of kernel and for the slowest kernels. Without a GPU, operators stand in."""
    activity = torch.profiler.ProfilerActivity.CUDA if HAS_GPU else torch.profiler.ProfilerActivity.CPU
    with torch.profiler.profile(activities=[activity]) as profiler:
        clock(run)
    by_name: Counter[str] = Counter()
    for event in profiler.key_averages():
        by_name[event.key] += (event.self_device_time_total if HAS_GPU else event.self_cpu_time_total) / 1e6
    by_kind: Counter[str] = Counter()
    for name, seconds in by_name.items():
        by_kind[next(kind for kind, pattern in KERNEL_KINDS.items() if re.search(pattern, name))] += seconds
    return {"profile": dict(by_kind.most_common()), "slowest_kernels": dict(by_name.most_common(50))}


def time_transformer(case: str, compiled: bool = False) -> Phases:
    """Both passes of a DiT on 4,096 tokens, without an optimizer. `case` names one of `foreign.contenders`."""
    side, width, block_count = (128, 1024, 12) if HAS_GPU else (8, 64, 1)
    contenders = foreign.contenders(side, scale_batch(4), width, block_count, compiled, make=foreign.dit)
    contender = next(contender for contender in contenders if contender.name == case)
    if compiled or case == "sct":
        contender.run()
    yield None
    yield time_calls(contender.run, contender.items)


def time_attention(head_width: int) -> Phases:
    """Forward and backward pass at 4,096 tokens: ours with the tangent, and PyTorch's without."""
    shape = (4, 4096, 1024 // head_width, head_width) if HAS_GPU else (1, 32, 1, head_width)
    q, k, v, dq, dk, dv, gradient = (
        torch.randn(shape, device=DEVICE).to(DTYPES[HALF]).transpose(1, 2) for _ in range(7)
    )
    values = [x.requires_grad_() for x in (q, k, v)]

    def run_ours() -> None:
        torch.autograd.grad(attention(*map(Pair, values, (dq, dk, dv))).value, values, gradient)

    def run_library() -> None:
        torch.autograd.grad(functional.scaled_dot_product_attention(*values), values, gradient)

    run_ours()
    yield None
    yield time_calls(run_ours, shape[0]) | {"library_seconds": time_calls(run_library, shape[0])["seconds"]}


def time_sampling(size: str) -> Phases:
    """One sample of 2 steps, from the call to a tensor on the CPU."""
    steps.trainer(size, compile=False, **TINY_NETWORK).model().save(steps.HOME / "model")
    eager, compiled = (scm.load(steps.HOME / "model", compile=flag) for flag in (False, True))
    compiled.sample(1, steps=2)
    yield None
    eager_seconds = time_calls(lambda: eager.sample(1, steps=2), 1)["seconds"]
    yield time_calls(lambda: compiled.sample(1, steps=2), 1) | {"eager_seconds": eager_seconds}
