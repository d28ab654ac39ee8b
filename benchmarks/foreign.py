"""Transformers: both passes on one from diffusers and on ours, and whole steps of the recipes for pipelines."""

from collections.abc import Callable
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import scm
from benchmarks import baseline
from benchmarks.steps import GPU, HOME, Races
from benchmarks.timing import DEVICE, HALF, Contender
from scm.data import synthetic
from scm.nets.dit import DiTSettings
from scm.nets.embedding import Signature
from scm.pipelines import weights
from scm.runtime import processes
from scm.runtime.hardware import autocast
from scm.training.planning.plan import make_plan
from scm.training.step import Trainer

CHANNELS = 16
RANK = 16
TEXT = 32, 256  # tokens, and their width
SIDES = (64, 128) if GPU else (16, 32, 64)  # of the latents, which have a token for each 2 x 2


class SD3(nn.Module):
    def __init__(self, side: int, width: int, layers: int) -> None:
        from diffusers import SD3Transformer2DModel

        super().__init__()
        heads = {"attention_head_dim": 64, "num_attention_heads": width // 64}
        text = {"joint_attention_dim": TEXT[1], "caption_projection_dim": width, "pooled_projection_dim": TEXT[1]}
        self.inner = SD3Transformer2DModel(side, num_layers=layers, pos_embed_max_size=side, **heads, **text)  # type: ignore[arg-type,no-untyped-call]
        self.text = nn.Buffer(torch.randn(1, *TEXT))

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        text = self.text.expand(len(x), -1, -1)
        return self.inner(x, text, text[:, 0], t).sample


def _step(net: nn.Module, loss: Callable[[], Tensor]) -> None:
    with autocast(HALF, DEVICE):
        value = loss()
    value.backward()
    net.zero_grad()


def dit(side: int, width: int, layers: int) -> nn.Module:
    """Ours, with no layer at zero."""
    net = DiTSettings(width=width, blocks=layers, head_width=64, patch=2).build(Signature((CHANNELS, side, side)))
    for weight in net.parameters():
        if not weight.any():
            nn.init.normal_(weight, std=0.02)
    return net


def contenders(
    side: int, batch: int, width: int, layers: int, compiled: bool = False, rank: int | None = None, make: Any = SD3
) -> list[Contender]:
    net = make(side, width, layers)
    net = (weights.add_lora(net, rank) if rank else net).to(DEVICE)
    if compiled:
        scm.blockwise(net, compile=True)
    x0 = torch.randn(batch, CHANNELS, side, side, device=DEVICE)
    plain, ours = scm.DiffusionLoss(net).to(DEVICE), scm.ConsistencyLoss(net).to(DEVICE)
    t = torch.rand(batch, device=DEVICE) * 1.5
    losses = {
        "its plain step": lambda: plain(x0).loss,
        "sct": lambda: ours(x0).loss,
        "a forward pass and torch.func.jvp": lambda: baseline.sct_loss(net, x0, 0.5 * torch.randn_like(x0), t),
    }
    return [Contender(name, partial(_step, net, loss), batch) for name, loss in losses.items()]


def transformers(sizes: list[str], compiled: bool, make: Any = SD3) -> Races:
    width, layers, tokens = (1024, 12, 16_384) if GPU else (384, 6, 1024)
    for side in SIDES:
        each = side**2 // 4
        title = f"{make.__name__}: {each:,} tokens"
        field = partial(contenders, side, tokens // each, width, layers, make=make)
        yield title, field()
        if compiled:  # `torch.func.jvp` cannot cross a compiled block
            yield f"{title}, compiled", field(compiled)[:2]
        if make is SD3:
            yield f"{title}, a LoRA", field(rank=RANK)


def _dit_pipeline(width: int, layers: int) -> dict[str, Any]:
    """The keys of a run on one with random weights and 256 tokens."""
    import diffusers

    D: Any = diffusers
    net = D.DiTTransformer2DModel(width // 64, 64, 4, 8, num_layers=layers, sample_size=32, num_embeds_ada_norm=3)
    vae = D.AutoencoderKL(block_out_channels=(8,), norm_num_groups=4, mid_block_add_attention=False)
    D.DiTPipeline(net, vae, D.DDIMScheduler()).save_pretrained(HOME / "dit")
    images, labels, _ = synthetic.shapes(64, 32, 0)
    np.savez(HOME / "shapes.npz", images=images, labels=labels)
    return {"init_from": str(HOME / "dit"), "data.source": str(HOME / "shapes.npz"), "out": str(HOME / "unused")}


def recipes(sizes: list[str], compiled: bool) -> Races:
    """`distill` is guided, and past its retuning."""
    keys = _dit_pipeline(*(1024, 12) if GPU else (384, 6)) | {"batch": 64 if GPU else 4, "eval.every": 0}

    def stepping(recipe: str, rank: int | None) -> Contender:
        plan = make_plan(recipe, keys | {"lora.rank": rank, "compile": GPU or compiled}, DEVICE)
        made, steps = Trainer(plan, processes.accelerator()), cycle(range(plan.config.steps // 2, plan.config.steps))
        name = f"{recipe}, a LoRA" if rank else recipe
        return Contender(name, lambda: made.step(next(steps)), keys["batch"], plan.cost.flops * keys["batch"])

    yield "a DiT pipeline", [stepping(recipe, rank) for rank in (None, RANK) for recipe in ("finetune", "distill")]
