"""Modules that are written on pairs, and how they meet those that are not."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as hooks

from scm.conditions.bundle import Bundle, Cond, bundled
from scm.errors import require
from scm.runtime.hardware import autocast, compute_dtype, precision_of
from scm.tangent.forward_mode import on_pairs, suspended
from scm.tangent.gradient_guard import guard_tangents
from scm.tangent.pair import Pair, dual_of, pair_of


class PairNet(nn.Module):
    """A network that is written on pairs. Called on dual tensors, as inside a user's network, it gives a dual one."""

    def pairs(self, x: Pair, t: Pair, cond: Bundle, dtype: torch.dtype) -> Pair:
        """F, with hidden activations in `dtype`. Time and its embedding stay in the precision of `x`."""
        raise NotImplementedError

    def run(self, x: Pair, t: Pair, cond: Cond) -> Pair:
        dtype = compute_dtype(x.value)
        with autocast("fp32", x.value.device):
            return self.pairs(x, t, bundled(cond), dtype).to(x.value.dtype)

    def forward(self, x: Tensor, t: Tensor, cond: Cond = None) -> Tensor:
        inputs = pair_of(x), pair_of(t)
        if all(given.tangent is None for given in inputs):
            return self.run(*inputs, cond).value
        with suspended():
            output = self.run(*inputs, cond)
        return dual_of(guard_tangents(output, (x, t)))


class PairBlock(nn.Module):
    """A block that takes and returns pairs. It draws no random numbers, and its `repr` tells all but its weights."""

    def is_as_built(self) -> bool:
        """Whether it holds only our own layers, and none of them is hooked."""
        return all(map(_is_as_built, self._modules.values()))


def _is_as_built(layer: nn.Module | None) -> bool:
    if layer is None:
        return True
    return _is_our_class(type(layer)) and not is_hooked(layer) and all(map(_is_as_built, layer._modules.values()))


def is_ours(module: nn.Module) -> bool:
    """Whether it is made of our classes and PyTorch's alone."""
    return all(_is_our_class(type(part)) for part in module.modules())


def _is_our_class(cls: type) -> bool:
    return cls.__module__.startswith(("scm.", "torch."))


def is_hooked(layer: nn.Module) -> bool:
    """Whether calling the layer does anything beside its class's `forward`."""
    return bool(
        layer._forward_pre_hooks
        or layer._forward_hooks
        or layer._backward_pre_hooks
        or layer._backward_hooks
        or hooks._global_forward_pre_hooks
        or hooks._global_forward_hooks
        or hooks._global_backward_pre_hooks
        or hooks._global_backward_hooks
        or "forward" in layer.__dict__
    )


def is_plain(layer: nn.Module, kind: type) -> bool:
    """Whether a rule for `kind` may stand in for calling the layer, since nothing could tell the two apart."""
    return type(layer) is kind and not is_hooked(layer)


def called(layer: Any, x: Pair) -> Pair:
    """Call any layer on a pair. It and its hooks see an ordinary tensor, which carries the tangent in forward mode."""
    name = type(layer).__name__
    with autocast(precision_of(x.value.dtype), x.value.device):
        y = Pair(layer(x.value)) if x.tangent is None else on_pairs(layer, [x], name)
    require(x.tangent is None or y.tangent is not None, f"{name} or a hook on it has detached its output's tangent")
    return y.to(x.value.dtype)
