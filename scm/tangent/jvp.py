"""A network's output and its derivative along (dx, dt), in one forward pass."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, nn

from scm.conditions.bundle import unbundled
from scm.errors import UserError
from scm.runtime.randomness import forked, global_generator
from scm.tangent import difference
from scm.tangent.forward_mode import Checkpointing, NoRule, Watch, on_pairs
from scm.tangent.modules import PairNet, is_hooked
from scm.tangent.pair import Pair

_apart: WeakKeyDictionary[nn.Module, bool] = WeakKeyDictionary()  # whether its value needs a plain pass of its own
differenced: WeakSet[nn.Module] = WeakSet()


def uncompiled(net: nn.Module) -> nn.Module:
    """The module that `torch.compile` was given."""
    return getattr(net, "_orig_mod", net)


def call(net: nn.Module, x: Tensor, t: Tensor, cond: Any = None) -> Tensor:
    """F(x, t, cond) for any module. It may leave out `cond`, and may answer as diffusers' models do."""
    cond = unbundled(cond)
    output = net(x, t) if cond is None and not _requires_cond(uncompiled(net)) else net(x, t, cond)
    return (output if isinstance(output, Tensor) else output[0]).to(x.dtype)


def _requires_cond(net: nn.Module) -> bool:
    """Whether `forward` has a third argument with no default, which must be given even as None."""
    if isinstance(net, torch.jit.ScriptModule):
        forward: Any = net.forward
        return sum(not argument.has_default_value() for argument in forward.schema.arguments) > 3
    return _required(type(net).forward) > 3


@cache
def _required(forward: Callable[..., Any]) -> int:
    parameters = inspect.signature(forward).parameters.values()
    return sum(p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD for p in parameters)


def jvp(net: nn.Module, x: Tensor, t: Tensor, dx: Tensor, dt: Tensor, cond: Any = None) -> tuple[Tensor, Tensor]:
    """F = net(x, t, cond), which keeps its graph, and J = dF/dx dx + dF/dt dt, which has none."""
    inputs = Pair(x, dx.detach()), Pair(t, dt.detach())
    inner = uncompiled(net)
    if isinstance(inner, PairNet) and type(inner).forward is PairNet.forward and not is_hooked(inner):
        F = inner.run(*inputs, cond)
        return F.value, F.dense()
    source = global_generator(x.device)
    masks = None if inner in _apart else source.get_state()
    if not _apart.setdefault(inner, False):
        try:
            F = forward_mode(net, *inputs, cond)
        except (Checkpointing, NoRule):  # a checkpoint's backward pass runs the network again with no tangents
            _apart[inner] = True
            if masks is not None:  # or a resumed run's first step would draw other ones
                source.set_state(masks)
    if _apart[inner]:
        J = tangent_alone(net, *inputs, cond)
        F = Pair(call(net, x, t, cond), J)
    if F.tangent is None:
        raise UserError(f"the output of {type(inner).__name__} has no tangent: it is detached from x and t")
    return F.value, F.tangent


def tangent_alone(net: nn.Module, x: Pair, t: Pair, cond: Any, watch: Watch | None = None) -> Tensor | None:
    """With the dropout masks of the next pass."""
    inner = uncompiled(net)
    if inner not in differenced:
        try:
            with torch.no_grad(), forked(x.value.device):
                return forward_mode(net, x, t, cond, watch).tangent
        except NoRule as missing:
            difference.admit(inner, x.value, str(missing))
            differenced.add(inner)
    return difference.central(lambda x, t: call(net, x, t, cond), x, t)


def forward_mode(net: nn.Module, x: Pair, t: Pair, cond: Any, watch: Watch | None = None) -> Pair:
    inputs = [Pair(given.value.contiguous(), given.tangent) for given in (x, t)]
    return on_pairs(lambda x, t: call(net, x, t, cond), inputs, type(uncompiled(net)).__name__, watch)
