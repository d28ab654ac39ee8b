"""Comparing two implementations of one function on pairs: random arguments like the real ones, and all that results.

Arguments are tensors, plain values, and tuples, lists, dictionaries or dataclasses of those.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import is_dataclass
from typing import Any

import torch
from torch import Tensor, nn

from scm.runtime.randomness import seeded


def mapped(change: Callable[[Tensor], Any], tree: Any) -> Any:
    if isinstance(tree, Tensor):
        return change(tree)
    if isinstance(tree, dict):
        return {key: mapped(change, item) for key, item in tree.items()}
    if isinstance(tree, tuple | list):
        return type(tree)(mapped(change, item) for item in tree)
    return type(tree)(*mapped(change, list(vars(tree).values()))) if is_dataclass(tree) else tree  # type: ignore[misc]


def tensors(tree: Any) -> list[Tensor]:
    found: list[Tensor] = []
    mapped(found.append, tree)
    return found


def signature(tree: Any) -> Any:
    """All but the values in the tensors, in a form that can be hashed and that the compiler can trace."""
    if isinstance(tree, Tensor):
        return tuple(tree.shape), tree.dtype, tree.device.type, tree.requires_grad and torch.is_grad_enabled()
    if isinstance(tree, (tuple, list)):
        return tuple([signature(item) for item in tree])
    if tree is None or isinstance(tree, (bool, int, float)):
        return tree
    return signature([getattr(tree, name) for name in type(tree).__match_args__])


def randomised(tree: Any) -> Any:
    """Real arguments are often zero at the start of a run, which would hide a fault."""

    def like(x: Tensor) -> Tensor:
        if not x.is_floating_point():
            return x
        extent = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride()))
        values = torch.randn(extent, dtype=x.dtype, device=x.device).add_(0.25)
        return values.as_strided(x.shape, x.stride()).detach().requires_grad_(x.requires_grad)

    return mapped(like, tree)


@contextmanager
def apart(device: torch.device) -> Iterator[None]:
    """Keep a trial from the generator of the run around it, and from its hooks on saved tensors."""
    with seeded(device, "trial"), torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach(), lambda x: x):
        yield


@contextmanager
def without_zeros(module: nn.Module) -> Iterator[None]:
    """A layer that starts at zero would hide all that lies before it."""
    zeros = [parameter.data for parameter in module.parameters() if not parameter.any()]
    try:
        for weight in zeros:
            weight.normal_(std=(weight.numel() / len(torch.atleast_1d(weight))) ** -0.5 / 2)
        yield
    finally:
        for weight in zeros:
            weight.zero_()


@contextmanager
def restored(tensors: list[Tensor]) -> Iterator[list[Tensor]]:
    """Yield copies of the tensors, and put those back on the way out."""
    copies = [x.detach().clone() for x in tensors]
    try:
        yield copies
    finally:
        put(tensors, copies)


@torch.no_grad()
def put(tensors: list[Tensor], values: list[Tensor]) -> None:
    if tensors:
        torch._foreach_copy_(tensors, values)


def pulls_for(outputs: Any) -> list[Tensor]:
    """A random gradient for each output that has one, small enough for fp16."""
    return [torch.randn_like(y).div_(16) for y in tensors(outputs) if y.requires_grad]


def results(outputs: Any, leaves: Sequence[Tensor], pulls: Sequence[Tensor]) -> list[Tensor]:
    """Each value and tangent, and then the gradient of each leaf that has one."""
    found = tensors(outputs)
    if pulls:
        roots, leaves = ([x for x in group if x.requires_grad] for group in (found, leaves))
        found += torch.autograd.grad(roots, leaves, pulls, materialize_grads=True)
    return [x.detach() for x in found]


def fault(found: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float) -> str | None:
    """How the results differ, if any does by more than this share of its norm."""
    if [x.shape for x in found] != [x.shape for x in expected]:
        return "its results have other shapes"
    pairs = [(a.float(), b.float()) for a, b in zip(found, expected)]
    worst = float(torch.stack([(a - b).norm() / b.norm().clamp(min=1e-30) for a, b in pairs]).max())
    return None if worst <= tolerance else f"a result is off by {worst:.1%}"
