"""Compiling a block that knows nothing of pairs.

The compiler cannot follow dual tensors. So the block's forward mode is first traced into a graph of plain operations,
in which value and tangent are two tensors, and that graph is compiled.
"""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from scm.runtime.hardware import autocast, compute_precision
from scm.runtime.randomness import forked
from scm.tangent import compiling, kernels, probing
from scm.tangent.draws import DECOMPOSITIONS, take_draws
from scm.tangent.outline import taken_apart

_graphs: WeakKeyDictionary[nn.Module, dict[Any, "_Graph"]] = WeakKeyDictionary()


def call(block: nn.Module, function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, which runs `block` on pairs, compiled if that is sound."""
    tensors, outline = taken_apart(args, Tensor)

    def plain(*tensors: Tensor) -> Any:
        return function(*outline.filled(tensors))

    modes = [part.training for part in block.modules()], [p.requires_grad for p in block.parameters()]
    precision = compute_precision(tensors[0].device)
    key = repr((outline, modes, precision, torch.is_grad_enabled())), probing.signature(tensors)
    graphs = _graphs.setdefault(block, {})
    if key not in graphs:
        graph = graphs[key] = _Graph()
        compiling.judge(graph.key, plain, lambda *tensors: graph(block, plain, tensors), block, tensors)
    graph = graphs[key]
    return plain(*tensors) if compiling.faults.get(graph.key) else graph(block, plain, tensors)


class _Graph:
    def __init__(self) -> None:
        self.key = object()
        self.compiled: Callable[..., Any] | None = None

    def __call__(self, block: nn.Module, plain: Callable[..., Any], tensors: Any) -> Any:
        device = tensors[0].device
        inputs = [*tensors, *block.parameters(), *block.buffers()]
        if self.compiled is None:
            with forked(device), kernels.allowed(False):  # the compiler fuses the kernels' twins
                self.compiled = compiling.compile_function(
                    self._traced(plain, inputs, len(tensors)), fallback_random=True
                )
        with autocast("fp32", device):  # the graph has its casts in it
            return pytree.tree_unflatten(self.compiled(*inputs, *self.draw()), self.structure)

    def _traced(self, plain: Callable[..., Any], inputs: list[Tensor], count: int) -> Callable[..., Any]:
        """The weights are inputs of the graph, since the block uses these very tensors."""
        from torch.fx.experimental.proxy_tensor import make_fx

        constant: list[bool] = []  # whether each output has no gradient, as a tangent, which the trace forgets

        def flat(*inputs: Tensor) -> list[Any]:
            outputs, self.structure = pytree.tree_flatten(plain(*inputs[:count]))
            constant.extend(isinstance(y, Tensor) and not y.requires_grad for y in outputs)
            return outputs

        graph = make_fx(flat, DECOMPOSITIONS)(*inputs)
        for node in graph.graph.find_nodes(op="call_function", target=torch.ops.aten.view.default):
            node.target = torch.ops.aten.reshape.default  # the compiler may lay a tensor out otherwise
        self.draw = take_draws(graph)
        return lambda *inputs: [y.detach() if is_constant else y for y, is_constant in zip(graph(*inputs), constant)]
