"""Blocks under `torch.compile`. Each graph is compared with the plain block when it is first needed.

So the graphs that are checked are those that a run or a sampler uses, and a failure costs one block at one shape.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from scm.errors import brief
from scm.runtime.console import say
from scm.runtime.hardware import compute_dtype
from scm.runtime.randomness import seeded
from scm.tangent import kernels, probing

TOLERANCE = {torch.float64: 1e-6, torch.float32: 0.01, torch.float16: 0.02, torch.bfloat16: 0.05}
faults: dict[Any, str | None] = {}  # of each graph that this process has tried
_paused = False


@contextmanager
def paused() -> Iterator[None]:
    """For passes that are too few to repay compiling."""
    global _paused
    before = _paused
    _paused = True
    try:
        yield
    finally:
        _paused = before


def compile_function(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """`torch.compile`, for a function that meets many shapes and gets code for each."""
    import torch._dynamo
    import torch._functorch.config

    config: Any = torch._dynamo.config
    config.recompile_limit = config.accumulated_recompile_limit = 4096
    config.optimize_ddp = False  # it would cut a block up by DDP's buckets
    # Else each start derives every block's backward pass anew, which takes longer than all the rest.
    torch._functorch.config.autograd_cache_allow_custom_autograd_functions = True
    return torch.compile(function, dynamic=False, options=options or None)


compiled_version = cache(compile_function)


def may_compile() -> bool:
    return not _paused and not torch.compiler.is_compiling()


def call(block: nn.Module, kind: str, *args: Any) -> Any:
    """The `forward` of one of our blocks, compiled if that is sound. Blocks of one `kind` differ in weights alone."""
    forward = type(block).forward
    weight = next(block.parameters())
    key = kind, probing.signature(args), weight.requires_grad and torch.is_grad_enabled(), kernels.serve(weight)

    def compiled(*args: Any) -> Any:
        return compiled_version(forward)(block, *args)

    if key not in faults:
        judge(key, partial(forward, block), compiled, block, args)
    return forward(block, *args) if faults[key] else compiled(*args)


def judge(key: Any, plain: Callable[..., Any], compiled: Callable[..., Any], block: nn.Module, args: Any) -> None:
    """Note in `faults` how the two functions differ, if they do."""
    _announce()
    with forward_ad._set_fwd_grad_enabled(False):  # or a backward pass within forward mode would need a tangent too
        problem = _fault(plain, compiled, block, args)
    if problem and problem not in faults.values():
        shape = " x ".join(map(str, probing.tensors(args)[0].shape))
        say(f"A compiled block failed its check at {shape} ({problem}); plain blocks serve wherever one does.")
    faults[key] = problem


@cache
def _announce() -> None:
    say("Compiling, which takes minutes the first time.")


def _fault(plain: Callable[..., Any], compiled: Callable[..., Any], block: nn.Module, args: Any) -> str | None:
    first = next(x for x in probing.tensors(args) if x.is_floating_point())
    buffers = [buffer.data for buffer in block.buffers()]
    with probing.apart(first.device), probing.without_zeros(block), probing.restored(buffers):
        args = probing.randomised(args)
        leaves = [*probing.tensors(args), *block.parameters()]
        with seeded(first.device, "masks"):
            outputs = plain(*args)
        pulls = probing.pulls_for(outputs)
        expected = _pooled(probing.results(outputs, leaves, pulls), block, bool(pulls))
        try:
            with seeded(first.device, "masks"):
                outputs = compiled(*args)
            found = _pooled(probing.results(outputs, leaves, pulls), block, bool(pulls))
            return probing.fault(found, expected, TOLERANCE[compute_dtype(first)])
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # whatever a compiler or a driver raises
            return brief(error)


def _pooled(results: list[Tensor], block: nn.Module, with_gradients: bool) -> list[Tensor]:
    """With the weights' gradients as one vector, since some of them are zero but for rounding."""
    count = sum(parameter.requires_grad for parameter in block.parameters())
    if not (count and with_gradients):
        return results
    return [*results[:-count], torch.cat([gradient.flatten() for gradient in results[-count:]])]
