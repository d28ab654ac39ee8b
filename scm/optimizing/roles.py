"""Which weights lie between two hidden layers, as Muon needs. The others touch pixels, labels or time."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakTensorKeyDictionary

from scm.conditions.bundle import Bundle
from scm.tangent.forward_mode import eagerly
from scm.tangent.jvp import call

PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "convolution"}


def outer_weights(module: nn.Module) -> set[Tensor]:
    """Lookup tables, and the children or parameters that any module inside names in `outer_layers`."""
    found: set[Tensor] = set()
    for part in module.modules():
        if isinstance(part, nn.Embedding):
            found.add(part.weight)
        if names := getattr(part, "outer_layers", None):
            found |= {p for name, p in part.named_parameters() if name in names or name.partition(".")[0] in names}
    return found


def declare(net: nn.Module, x: Tensor, t: Tensor, cond: Bundle) -> None:
    """Give a user's network its `outer_layers`, from what one pass does with each matrix."""
    if hasattr(net, "outer_layers"):
        return
    training = {part: part.training for part in net.modules()}
    with _Flow(net, [x, t, *cond.values()]) as flow, torch.enable_grad():
        output = eagerly(call, net.eval(), x, t, cond)
    for part, mode in training.items():
        part.training = mode
    hidden = flow.inner - flow.latest.get(output, frozenset())
    net.outer_layers = {name for name, _ in net.named_parameters() if name not in hidden}  # type: ignore[assignment]


class _Flow(TorchDispatchMode):
    """Follows the inputs through a network, noting the matrices that each activation went through last."""

    def __init__(self, net: nn.Module, inputs: list[Tensor]) -> None:
        super().__init__()
        self.latest = WeakTensorKeyDictionary({x: frozenset() for x in inputs})
        self.made_of = WeakTensorKeyDictionary({p: {name} for name, p in net.named_parameters() if p.ndim > 1})
        self.inner: set[str] = set()  # the matrices that multiply what another one gave

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        given = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        before = [self.latest[x] for x in given if x in self.latest]
        weights = frozenset().union(*(self.made_of[x] for x in given if x in self.made_of))
        latest = frozenset().union(*before)
        if before and weights and func.overloadpacket.__name__ in PRODUCTS:
            if latest:
                self.inner |= weights
            latest = weights
        for y in tree_leaves(result):
            if isinstance(y, Tensor) and before:
                self.latest[y] = latest
            elif isinstance(y, Tensor):
                self.made_of[y] = weights
        return result
