"""Adam, RAdam and Muon, with a state for each trained parameter. Whether a step is skipped is decided on the device.

It calls `torch.optim`'s functions, and not its classes: building one of those imports the compiler, which would double
the time to a run's first step.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import batched
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from scm.optimizing.muon import muon
from scm.optimizing.roles import outer_weights
from scm.optimizing.schedule import OptimizerSettings
from scm.runtime.processes import local, whole

NARROWEST_MATRIX = 8  # that Muon takes
MUON_VALUES = 2**26  # in one batch of matrices, which every process holds whole


@dataclass
class Group:
    """Parameters that one call updates, with their state."""

    part: str  # the module's child that has a rate of its own, or "" for the rest
    weight_decay: float
    muon_shape: tuple[int, ...]  # of each, if Muon takes them
    weights: list[Tensor] = field(default_factory=list)
    means: list[Tensor] = field(default_factory=list)
    squares: list[Tensor] = field(default_factory=list)  # Adam's
    counts: list[Tensor] = field(default_factory=list)  # of the steps taken, which Adam keeps for each weight


class Optimizer:
    def __init__(self, module: nn.Module, settings: OptimizerSettings, parts: Collection[str] = ()) -> None:
        """`parts` name the children of `module` that have a learning rate of their own."""
        self.settings = settings
        self.parameters = {name: p for name, p in module.named_parameters() if p.requires_grad}
        self.means = {name: torch.zeros_like(p) for name, p in self.parameters.items()}
        self.squares: dict[str, Tensor] = {}
        self.counts = torch.zeros(len(self.parameters), device=self.weights[0].device)
        outer = outer_weights(module)
        groups: dict[Any, Group] = {}
        for name, p in self.parameters.items():
            child, _, _ = name.partition(".")
            is_hidden = p.ndim > 1 and p not in outer and min(len(p), p.shape[1:].numel()) >= NARROWEST_MATRIX
            traits = (
                child if child in parts else "",
                settings.weight_decay if p.ndim > 1 else 0.0,
                tuple(p.shape) if settings.name == "muon" and is_hidden else (),
            )
            group = groups.setdefault(traits, Group(*traits))
            group.weights.append(p)
            group.means.append(self.means[name])
            if not group.muon_shape:
                group.counts.append(self.counts[len(self.squares)])
                self.squares[name] = torch.zeros_like(p)
                group.squares.append(self.squares[name])
        self.groups = list(groups.values())

    @property
    def weights(self) -> list[Tensor]:
        return [p.detach() for p in self.parameters.values()]

    @property
    def gradients(self) -> list[Tensor]:
        return _gradients(self.parameters.values())

    def zero_grad(self) -> None:
        if self.counts.is_cuda:  # a CUDA graph writes to fixed addresses
            torch._foreach_zero_(self.gradients)
        else:  # which saves adding to zeros
            for parameter in self.parameters.values():
                parameter.grad = None

    def measure_and_clip(self) -> Tensor:
        """The gradient's norm, as it was before clipping."""
        norm = whole(torch.linalg.vector_norm(torch.stack(torch._foreach_norm(self.gradients))))
        if self.settings.clip:
            torch._foreach_mul_(self.gradients, (self.settings.clip / norm).clamp(max=1))
        return norm

    @torch.no_grad()
    def step(self, rates: Mapping[str, Tensor], skip: Tensor) -> None:
        """`rates` has the learning rate of each part, and of "", unless it rests.

        `skip` is 1 to leave everything as it is, else 0.
        """
        if not skip.is_cuda and skip:  # asking costs little here, and fused Adam ignores `found_inf` on some devices
            return
        taken = 1 - skip
        for group in (group for group in self.groups if group.part in rates):
            state = group.weights, _gradients(group.weights), group.means
            lr = rates[group.part]
            if group.muon_shape:
                at_once = max(1, MUON_VALUES // group.weights[0].numel())
                for some in zip(*(batched(tensors, at_once) for tensors in state)):
                    muon(*some, lr=lr, momentum=self.settings.momentum, weight_decay=group.weight_decay, taken=taken)
                continue
            weights, gradients, means = (list(map(local, tensors)) for tensors in state)
            adam(
                weights,
                gradients,
                means,
                exp_avg_sqs=list(map(local, group.squares)),
                max_exp_avg_sqs=[],
                state_steps=group.counts,
                lr=lr if skip.is_cuda else float(lr),
                beta1=self.settings.betas[0],
                beta2=self.settings.betas[1],
                eps=self.settings.eps,
                weight_decay=group.weight_decay,
                decoupled_weight_decay=True,
                found_inf=skip if skip.is_cuda else None,
                fused=True,
                amsgrad=False,
                maximize=False,
            )

    def state(self) -> dict[str, Tensor]:
        state = {f"mean/{name}": mean for name, mean in self.means.items()}
        state |= {f"square/{name}": square for name, square in self.squares.items()}
        return state | {"counts": self.counts}

    def adopt(self) -> None:
        """After its state was restored. A matrix that Muon had under format 1 starts Adam from its mean's square."""
        for name, square in self.squares.items():
            if square.ndim > 1 and not whole(square.any()):
                square.copy_(self.means[name].square())


def _gradients(parameters: Iterable[Tensor]) -> list[Tensor]:
    """Zeros for a parameter that the loss did not use."""
    return [_zero_gradient(parameter) if (gradient := parameter.grad) is None else gradient for parameter in parameters]


def _zero_gradient(parameter: Tensor) -> Tensor:
    parameter.grad = torch.zeros_like(parameter)
    return parameter.grad
