"""Low-latency sampling for `scm.load(..., compile=True)`: one compiled function, and on a GPU one CUDA graph."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from scm.conditions.bundle import Bundle
from scm.conditions.guidance import Field
from scm.errors import brief
from scm.runtime.console import say
from scm.runtime.cuda_graphs import capture_graph
from scm.runtime.hardware import autocast, compute_dtype
from scm.tangent import probing
from scm.tangent.compiling import TOLERANCE

MAX_UNROLLED_STEPS = 4  # compile time grows with each step, so a longer loop compiles only its network call
Loop = Callable[[Field, Tensor, Bundle], Tensor]  # samples from F, the noise of each step, and the condition
Runner = Callable[[Tensor, Bundle], Tensor]  # a loop with its F


class CompiledSampler:
    """One sampling loop at one batch size. It stays eager unless the compiled loop gives the same first result."""

    def __init__(self, loop: Loop, step_count: int, F: Field, net: nn.Module, noise: Tensor, cond: Bundle) -> None:
        self.weights = [*net.parameters(), *net.buffers()]
        self.weight_versions = self._get_weight_versions()
        self.run: Runner = partial(loop, F)
        expected = self.run(noise, cond)
        say(f"Compiling the sampler for a batch of {noise.shape[1]}.")
        try:
            if step_count <= MAX_UNROLLED_STEPS:
                compiled: Runner = LazyCompiledFunction(self.run)
            else:
                compiled = partial(loop, LazyCompiledFunction(F))
            if noise.is_cuda:
                compiled = _GraphRunner(compiled, noise, cond)
            mismatch = probing.fault([compiled(noise, cond)], [expected], TOLERANCE[compute_dtype(noise)])
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # any error of a compiler or a driver
            mismatch = brief(error)
        if mismatch:
            say(f"The compiled sampler failed its check ({mismatch}); sampling continues in eager mode.")
        else:
            self.run = compiled

    def is_stale(self) -> bool:
        """Whether a weight has been updated or reallocated since it was compiled in as a constant."""
        return self._get_weight_versions() != self.weight_versions

    def _get_weight_versions(self) -> list[tuple[int, int]]:
        return [(weight.data_ptr(), weight._version) for weight in self.weights]


class LazyCompiledFunction:
    """`function(*tensors, cond)`, compiled at its first call. Later calls must have the same shapes.

    The function is traced into one graph, in which the weights are constants, and that goes straight to Inductor.
    `torch.compile` would add guards to each call, and would not prepack the weights or fold the time embedding.
    """

    def __init__(self, function: Callable[..., Tensor]) -> None:
        self.function = function
        self.compiled: Callable[..., Tensor] | None = None

    def __call__(self, *arguments: Any) -> Tensor:
        *tensors, cond = arguments
        inputs = [x.contiguous() for x in (*tensors, *cond.values())]
        if self.compiled is None:
            count = len(tensors)
            self.compiled = _trace_and_compile(lambda *x: self.function(*x[:count], dict(zip(cond, x[count:]))), inputs)
        return self.compiled(*inputs)


def _trace_and_compile(function: Callable[..., Tensor], inputs: list[Tensor]) -> Callable[..., Tensor]:
    import torch._inductor
    from torch.fx.experimental.proxy_tensor import make_fx

    graph = make_fx(function)(*inputs)
    for node in graph.graph.nodes:  # torch 2.11 gives each input a fake mode of its own, which Inductor rejects
        node.meta.pop("val", None)
    options = {"freezing": True, "cpp_wrapper": inputs[0].is_cpu}  # on a GPU, the CUDA graph replaces the wrapper
    with autocast("fp32", inputs[0].device):  # the traced graph contains its casts
        return torch._inductor.compile(graph, list(inputs), options)


class _GraphRunner:
    """Replays `function(noise, cond)` as a CUDA graph."""

    def __init__(self, function: Runner, noise: Tensor, cond: Bundle) -> None:
        self.noise = noise.clone()
        self.cond = {name: values.clone() for name, values in cond.items()}
        run = partial(function, self.noise, self.cond)
        run()  # compiling and autotuning synchronize with the host
        self.graph, self.output = capture_graph(run, run, noise.device)

    def __call__(self, noise: Tensor, cond: Bundle) -> Tensor:
        self.noise.copy_(noise)
        for name, values in cond.items():
            self.cond[name].copy_(values)
        self.graph.replay()
        return self.output.clone()
