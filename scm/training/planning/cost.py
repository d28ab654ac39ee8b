"""What a step costs in parameters, memory and arithmetic, from a step on two samples and on three."""

import math
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from scm import timesteps
from scm.config.schema import Config
from scm.errors import explained, require
from scm.models.info import Info
from scm.models.model import Model
from scm.nets import DiTSettings, OwnSettings
from scm.objectives import Objective, objective_class
from scm.runtime import processes
from scm.runtime.hardware import autocast, usable_memory
from scm.runtime.randomness import forked
from scm.tangent import kernels
from scm.tangent.blocks import blocks_of
from scm.tangent.jvp import call
from scm.training.planning.imagined import AsOnDevice, Meter, backward

STATE_COPIES = 5  # of each parameter in fp32: itself, its gradient, the optimiser's two and the EMA
TRANSIENT = 1.25  # the peak over what is stored: tangents and gradients in flight
ROOM = 0.8  # of a device's memory, that a step may plan on
CPU_ACTIVATIONS = 2**30  # bytes at once; more gains nothing on a CPU
SLOW_ON_CPU = 3e10  # weights times pixels, from which a step takes longer than the meta device needs to start


@dataclass(frozen=True)
class Cost:
    parameters: int
    fixed_bytes: int
    sample_bytes: int
    flops: int  # for one sample; counted on the meta device
    divided_bytes: int  # of the weights and their state, if they are sharded
    undivided_bytes: int  # that each process then holds beside its part: a few blocks, whole

    def sharded(self, count: int) -> "Cost":
        """For each of `count` processes."""
        return replace(self, fixed_bytes=self.divided_bytes // count + self.undivided_bytes)

    def memory(self, micro_batch: int) -> int:
        return self.fixed_bytes + self.sample_bytes * micro_batch

    def micro_batch(self, batch: int, device: torch.device) -> int:
        """The size of the fewest equal parts of one device's `batch` that fit."""
        room = ROOM * usable_memory(device) - self.fixed_bytes
        most = max(1, int((min(room, CPU_ACTIVATIONS) if device.type == "cpu" else room) / self.sample_bytes))
        return math.ceil(batch / math.ceil(batch / most))


def make_objective(config: Config, info: Info, net: nn.Module, teacher: Model | None) -> Objective:
    return objective_class(config.objective.name)(
        net,
        config.objective,
        teacher=teacher,
        times=timesteps.build(config.time, **info.form.context),
        sigma_data=info.form.sigma_data,
        conditioning=info.conditioning,
    )


def measure(config: Config, info: Info, device: torch.device) -> Cost:
    """On the meta device nothing is allocated, and the arithmetic is counted too.

    The network stands in for its teacher, and twins for kernels.
    """
    may_not_fit = device.type == "meta" or processes.count() > 1
    imagined = config.in_place or (isinstance(config.net, DiTSettings) and may_not_fit)
    device = torch.device("meta") if imagined else device
    count_flops = device.type == "meta"
    if config.runs_users_code and device.type == "meta" and not config.in_place:  # that code may need real values
        device = torch.device("cpu")
    with forked(torch.device("cpu")), forked(device), kernels.allowed(False):
        with device if device.type == "meta" else nullcontext():
            net = config.net.build(info.signature).to(device)
        parameters = sum(p.numel() for p in net.parameters())
        slow = device.type == "cpu" and parameters * math.prod(info.form.shape[1:]) > SLOW_ON_CPU
        if slow and not config.runs_users_code:
            device, imagined = torch.device("meta"), isinstance(config.net, DiTSettings)
            net.to(device)
        teacher = None
        if config.objective.distils:
            teacher = Model(net, replace(info, kind="diffusion", guidance=(), null_label=True))
        objective = make_objective(config, info, net, teacher)
        with explained(f"{config.objective.name} on {config.net.name} fails on samples of shape {info.form.shape}"):
            if isinstance(config.net, OwnSettings):
                x, t, cond = info.signature.blank(2, device)
                shape = call(net, x, t, cond).shape
                require(shape == x.shape, f"{config.net.name} returns {tuple(shape)} for {tuple(x.shape)}")
            step = _peak if imagined else partial(_step, count_flops=count_flops)
            for_two, _ = step(objective, config, info, 2, device)
            for_three, flops = step(objective, config, info, 3, device)
    copies = STATE_COPIES + 1 if config.ema.keeps_snapshots(config.steps) else STATE_COPIES
    fixed = sum(4 * copies * p.numel() if p.requires_grad else p.nbytes for p in objective.parameters())
    if teacher:  # which shares a LoRA's frozen weights
        fixed += sum(p.nbytes for p in net.parameters() if p.requires_grad or not config.in_place)
    for_one = for_three - for_two
    sample_bytes = for_one if imagined else int(TRANSIENT * for_one)
    beside = for_two - 2 * for_one
    frozen = sum(p.nbytes for p in net.parameters() if not p.requires_grad)
    twins = copies - STATE_COPIES + 1 + bool(teacher and config.in_place)  # which share none when they are sharded
    gathered = _gathered(net, distils=bool(teacher))
    return Cost(parameters, fixed + beside, max(1, sample_bytes), flops // 3, fixed + twins * frozen, beside + gathered)


def _gathered(net: nn.Module, distils: bool) -> int:
    """The weights outside the blocks, and two blocks: each with its gradient and with FSDP's buffers."""
    sizes = [sum(p.nbytes for p in block.parameters()) for block in blocks_of(net)]
    outside = sum(p.nbytes for p in net.parameters()) - sum(sizes)
    return (3 + distils) * outside + 6 * max(sizes, default=0)


def _step(
    objective: Objective, config: Config, info: Info, n: int, device: torch.device, count_flops: bool
) -> tuple[int, int]:
    """The bytes that a step on `n` samples stores for its backward pass, and its arithmetic."""
    stored: dict[int, Any] = {}
    weights = {id(storage): storage for storage in map(Tensor.untyped_storage, objective.parameters())}

    def note(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        stored[id(storage)] = storage
        return tensor.detach()

    x, _, cond = info.signature.blank(n, device)
    counter = Meter()
    with counter if count_flops else nullcontext():
        with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x), autocast(config.precision, device):
            loss = objective(x, cond, step=getattr(config.objective, "retune", 0)).loss
        size = sum(storage.nbytes() for key, storage in stored.items() if key not in weights)
        if count_flops:
            loss.backward()
    return size, counter.flops


def _peak(objective: Objective, config: Config, info: Info, n: int, device: torch.device) -> tuple[int, int]:
    """The same for plain modules on the meta device. Recomputed blocks hold far more at their peak than they store."""
    for parameter in objective.parameters():
        parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None
    with AsOnDevice(), Meter() as meter:
        x, _, cond = info.signature.blank(n, device)
        with autocast(config.precision, device):
            loss = objective(x, cond, step=config.steps).loss
        backward(loss)
    return meter.peak, meter.flops
