"""A diffusers pipeline's own network as F(x_t / sd, t), with its architecture and its time input unchanged."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from scm.conditions.bundle import Cond, bundled
from scm.nets.embedding import Signature
from scm.nets.foreign import Foreign
from scm.pipelines import clock, schedules, weights
from scm.pipelines.base import Lineage
from scm.pipelines.family import Family
from scm.runtime.hardware import autocast
from scm.runtime.settings import Auto, setting
from scm.tangent.blocks import Edge, blocks_of
from scm.trigflow import Conversion


@dataclass(frozen=True)
class PipelineSettings:
    name: str = "pipeline"
    checkpointing: Auto | bool = setting(
        "auto", "recompute each block in the backward pass; `auto` does if memory is short", free=True, in_weights=False
    )
    tokens: int | None = setting(None, "the pipeline's `max_sequence_length`; null is its own", least=1, most=4096)
    guidance: float | None = setting(None, "Flux: the scale that its network is told; null is 3.5", above=0)
    time_stride: float = setting(
        20.0,
        "steps of the pipeline's 1,000 over which time's features are differenced; 0 is exact, and unstable",
        least=0,
        most=200,
        in_weights=False,
    )

    def fitted(self, signature: Signature) -> Self:
        return self

    def idle(self) -> dict[str, str]:
        return {}

    def family(self, lineage: Lineage) -> Family:
        return lineage.base.family(self.tokens, self.guidance)

    def build(self, signature: Signature, start: "PipelineNet | None" = None) -> "PipelineNet":
        """From the pipeline's weights, or from those of `start`, with which it shares the frozen ones."""
        lineage = signature.lineage
        assert lineage
        if lineage.rank is None:
            module = (start.load_merged("fp32") if start else lineage.base.network("fp32")).requires_grad_()
        else:
            module = start.module if start else lineage.base.network(lineage.precision)
            module = weights.add_lora(module, lineage.rank) if lineage.rank else module
        net = PipelineNet(module, lineage, self)
        for block in blocks_of(net):  # whatever `start` did
            Edge.of(block).recompute = self.checkpointing is True
        return net


class PipelineNet(Foreign):
    """Its state is what the pipeline does not have: a LoRA, or weights that were trained."""

    edge = schedules.EDGE

    def __init__(self, module: nn.Module, lineage: Lineage, settings: PipelineSettings) -> None:
        schedule = lineage.base.schedule
        conversion = Conversion(schedule.process(), lineage.prediction, schedules.SD)
        super().__init__(module.eval(), conversion, schedule.time_scale)
        self.family = settings.family(lineage)
        self.lineage = lineage
        self.t_max = schedule.t_max
        self.precision = lineage.precision
        self.family.prepare_network(module)
        weights.settle(module, self.family.clock, lineage.precision)
        clock.steady(module, self.family.clock, settings.time_stride * self.family.config.get("timestep_scale", 1))
        self.exact_axes = ("x",) if settings.time_stride else ("x", "t")
        self.own = {name for name, weight in self.named_parameters() if weight.requires_grad or lineage.tuned}
        self.register_state_dict_post_hook(_keep_own)
        self.register_load_state_dict_post_hook(_miss_only_own)

    def load_merged(self, precision: str | None = None) -> nn.Module:
        """Load the pipeline's network in `precision`, or else in its stored dtype, and merge the trained weights in."""
        lineage = self.lineage
        stock = lineage.base.load_component(self.family.part, precision)
        weights.merge_into(stock, self.module, copy_weights=lineage.rank is None or lineage.tuned)
        return stock

    def train(self, mode: bool = True) -> Self:
        """The stock network stays as it samples. In training, each block of a DiT would hide other labels."""
        self.training = mode
        return self

    @contextmanager
    def compute_in_fp32(self, device: torch.device) -> Iterator[None]:
        """For finite differences, which half precision would round too coarsely."""
        self.precision = "fp32"
        try:
            with autocast("fp32", device), nullcontext() if self.lineage.precision == "fp32" else weights.UpcastMode():
                yield
        finally:
            self.precision = self.lineage.precision

    def predicted(self, x: Tensor, time: Tensor, cond: Cond) -> Tensor:
        with nullcontext() if self.precision == "fp32" else autocast(self.precision, x.device):
            return self.family.call(self.module, x, time.expand(len(x)), bundled(cond)).to(x.dtype)


def _keep_own(net: PipelineNet, state: dict[str, Any], prefix: str, _: Any) -> None:
    for key in [key for key in state if key.startswith(prefix) and key.removeprefix(prefix) not in net.own]:
        del state[key]


def _miss_only_own(net: PipelineNet, found: Any) -> None:
    found.missing_keys[:] = [key for key in found.missing_keys if key in net.own]
