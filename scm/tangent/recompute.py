"""Activation checkpointing for pairs: the backward pass recomputes the value alone."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from scm.runtime.hardware import autocast, compute_precision
from scm.runtime.randomness import forked, global_generator
from scm.tangent.merge import Merge
from scm.tangent.outline import Outline, taken_apart
from scm.tangent.pair import Pair


def recomputed(function: Callable[..., Any], args: Any, parameters: Iterable[Tensor], random: bool) -> Any:
    """`function(*args)`, which keeps only the values of its arguments. `random` is whether it may draw numbers."""
    inputs, outline = _split(args)
    call = _Call(lambda pairs: _split(function(*outline.filled(pairs))), inputs, random)
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    values = _Recompute.apply(call, len(inputs), *[x.value for x in inputs], *trained)
    return call.result(values)


def _split(tree: Any) -> tuple[list[Pair], Outline]:
    """The pairs in nested arguments or results, and the way back. A merge is done, or three tensors would be kept."""
    tree = pytree.tree_map_only(Merge, lambda x: Merge(x.settled()), tree, is_leaf=lambda x: isinstance(x, Merge))
    return taken_apart(tree, Pair)


class _Call:
    """Holds the tangents, which pass autograd by, and what is needed to do the call again."""

    def __init__(self, function: Callable[[list[Pair]], Any], inputs: list[Pair], random: bool) -> None:
        self.function = function
        self.tangents = [x.tangent for x in inputs]
        self.device = inputs[0].value.device
        self.precision = compute_precision(self.device)
        self.generator = global_generator(self.device).get_state() if random else None

    def first(self, values: Sequence[Tensor]) -> tuple[Tensor, ...]:
        outputs, self.outline = self.function(list(map(Pair, values, self.tangents)))
        self.tangents = [y.tangent for y in outputs]
        return tuple(y.value for y in outputs)

    def result(self, values: Sequence[Tensor]) -> Any:
        pairs = list(map(Pair, values, self.tangents))
        self.tangents = []
        return self.outline.filled(pairs)

    def again(self, values: Sequence[Tensor]) -> list[Tensor]:
        with torch.enable_grad(), autocast(self.precision, self.device), ExitStack() as stack:
            if self.generator is not None:
                stack.enter_context(forked(self.device)).set_state(self.generator)
            outputs, _ = self.function([Pair(x) for x in values])
        return [y.value for y in outputs]


class _Recompute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.call = call
        ctx.parameters = tensors[count:]
        ctx.save_for_backward(*tensors[:count])
        ctx.set_materialize_grads(False)
        return call.first(tensors[:count])

    @staticmethod
    def backward(ctx: Any, *pulls: Tensor | None) -> tuple[Tensor | None, ...]:
        needed = ctx.needs_input_grad[2:]
        inputs = [x.detach().requires_grad_(needs) for x, needs in zip(ctx.saved_tensors, needed)]
        pulled = [(y, pull) for y, pull in zip(ctx.call.again(inputs), pulls) if pull is not None and y.requires_grad]
        roots, root_pulls = zip(*pulled)
        leaves = [x for x, needs in zip((*inputs, *ctx.parameters), needed) if needs]
        gradients = iter(torch.autograd.grad(roots, leaves, root_pulls, allow_unused=True))
        return None, None, *[next(gradients) if needs else None for needs in needed]
