"""The training step, sampling and attention, through the Python interface."""

import copy
import tempfile
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks import baseline
from benchmarks.timing import DEVICE, HALF, Contender
from scm.models.model import Model
from scm.models.sampler import Job, chunks
from scm.objectives import OBJECTIVES
from scm.objectives.continuous import SCTSettings
from scm.runtime import processes
from scm.runtime.hardware import DTYPES, autocast
from scm.sampling import procedures
from scm.tangent.attention import attention
from scm.tangent.pair import Pair
from scm.training.planning import cost
from scm.training.planning.plan import make_plan
from scm.training.step import Trainer

HOME = Path(tempfile.mkdtemp())
GPU = DEVICE.type == "cuda"
EDM2 = {"net.name": "edm2", "net.multipliers": [1, 2, 3, 4], "net.blocks": 3, "net.attention": [16, 8]}
PLAIN = {"optimizer.name": "adam", "optimizer.weight_decay": 0, "net.skip": None}  # as the baseline has them
PAPER = {"tangent": "normalize", "weighting": True, "anchor": 0, "detail": 0}
DEFAULT = {f"objective.{key}": getattr(SCTSettings, key) for key in (*PAPER, "references")}
SIZES: dict[str, tuple[str, dict[str, Any]]] = {
    "cifar10": ("cifar10-sct", {"batch": 256 if GPU else 16}),
    "demo": ("demo", PLAIN),
    "64px": ("images", PLAIN | {"batch": 64 if GPU else 4}),
    "128px": ("images", PLAIN | {"batch": 64 if GPU else 4, "data.size": 128}),
    "odd": ("cifar10-sct", {"batch": 101 if GPU else 7, "net.width": 72, "net.blocks": 2, "data.size": 24}),
    "edm2": ("cifar10-sct", EDM2 | {"batch": 64 if GPU else 8, "net.width": 192 if GPU else 64}),
}
Races = Iterator[tuple[str, list[Contender]]]


def trainer(size: str, device: torch.device = DEVICE, **overrides: Any) -> Trainer:
    """With random weights, a copy of which is the teacher. As a long run does, it compiles on a GPU.

    sCT and sCD have the paper's loss, as the baseline does.
    """
    recipe, own = SIZES[size]
    settings = {"data.source": "shapes", "objective.name": "sct", "eval.every": 0, "compile": GPU, "init_from": None}
    settings |= own | overrides | {"out": str(HOME / "unused")}
    settings["micro_batch"] = settings.get("batch", "auto")
    objective = OBJECTIVES[settings["objective.name"]].Settings()
    if objective.name in ("sct", "scd"):
        paper = PAPER if objective.distils else PAPER | {"references": 0}
        settings = {f"objective.{key}": value for key, value in paper.items()} | settings
    if objective.distils:
        settings |= {"teacher": recipe, "pretrain.init_from": None, "pretrain.objective.name": "diffusion"}
    plan = make_plan(recipe, settings, device)
    if objective.distils:
        plan.models["teacher"] = Model(plan.config.net.build(plan.info.signature).eval(), plan.info)
    return Trainer(plan, processes.accelerator())


def ours(size: str, name: str, **overrides: Any) -> Contender:
    made, steps = trainer(size, **overrides), count(20_000)
    flops = cost.measure(made.config, made.averaged.info, torch.device("meta")).flops
    return Contender(
        name, lambda: made.step(next(steps) % made.config.steps), made.config.batch, flops * made.config.batch
    )


def plain(size: str, name: str, layout: torch.memory_format, compiled: bool = False, **overrides: Any) -> Contender:
    made = trainer(size, compile=False, **overrides)
    config, shape = made.config, made.averaged.info.form.shape
    net = baseline.Baseline(config.net, shape).to(DEVICE, memory_format=layout)
    average, optimizer = copy.deepcopy(net), torch.optim.Adam(net.parameters(), 1e-4, fused=True)
    x0 = torch.randn(config.batch, *shape, device=DEVICE).contiguous(memory_format=layout)
    forward = torch.compile(net, dynamic=False) if compiled else net

    def step() -> None:
        t = (torch.randn(len(x0), device=DEVICE).mul(1.4).sub(1).exp() / 0.5).atan()
        with autocast(config.precision, DEVICE):
            loss = baseline.sct_loss(net, x0, 0.5 * torch.randn_like(x0), t, forward=forward)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        with torch.no_grad():
            torch._foreach_lerp_(list(average.parameters()), list(net.parameters()), 0.001)

    return Contender(name, step, config.batch)


def training(sizes: list[str], compiled: bool) -> Races:
    for size in sizes:
        field = [ours(size, "sct"), ours(size, "diffusion", **{"objective.name": "diffusion"})]
        field += [plain(size, "baseline, NCHW", torch.contiguous_format)]
        field += [plain(size, "baseline, channels-last", torch.channels_last)]
        field.append(ours(size, "sct, the default loss", **DEFAULT))
        if size in ("cifar10", "edm2"):
            field.append(ours(size, "sct, checkpointing", **{"net.checkpointing": True}))
        if compiled:
            field.append(plain(size, "baseline, compiled", torch.channels_last, compiled=True))
            field.append(ours(size, "sct, eager" if GPU else "sct, compiled", compile=not GPU))
        if GPU:
            field.append(ours(size, "sct, without Triton kernels", kernels=False))
            field.append(ours(size, "sct, without a CUDA graph", cuda_graph=False))
        yield f"step: {size}", field


def objectives(sizes: list[str], compiled: bool) -> Races:
    names = sorted(OBJECTIVES, key=lambda name: name != "sct")
    field = [ours("odd", name, **{"objective.name": name}) for name in names]
    yield "objectives: odd", [*field, ours("odd", "sct, 256 levels", **{"objective.levels": 256})]


def samplers(sizes: list[str], compiled: bool) -> Races:
    for size in sizes:
        made = trainer(size)
        model = made.model()
        n = chunks(model, 10**4)[0].stop  # one batch of the size that a large job takes
        field = [Contender("2 steps", lambda model=model, n=n: model.sample(n, 2), n)]
        if compiled or GPU:
            work = Job(model, 10**12, 2), chunks(model, n)  # the first of as many as repay compiling
            field.append(Contender("2 steps, in a long job", lambda work=work: list(map(*work)), n))
        for name, layout in {"NCHW": torch.contiguous_format, "channels-last": torch.channels_last}.items():
            net = baseline.Baseline(made.config.net, model.info.form.shape).to(DEVICE, memory_format=layout).eval()
            field.append(Contender(f"baseline, {name}", lambda a=(net, model, n): _sample_plainly(*a), n))
        yield f"sampling: {size}", field


@torch.no_grad()
def _sample_plainly(net: torch.nn.Module, model: Model, n: int) -> Tensor:
    with autocast(HALF, DEVICE):
        noise = torch.randn(2, n, *model.info.form.shape, device=DEVICE)
        return procedures.consistency(lambda x, t: net(x, t.expand(n)), noise.__getitem__, model.times(2), model.sd)


def attentions(sizes: list[str], compiled: bool) -> Races:
    values, tangents = torch.randn(2, 3, 8 if GPU else 1, 4, 4096, 64, device=DEVICE).to(DTYPES[HALF])

    def formula() -> Any:
        return torch.func.jvp(lambda q, k, v: (q @ k.mT / 8).softmax(-1) @ v, tuple(values), tuple(tangents))

    pairs = Contender("pairs", lambda: attention(*map(Pair, values, tangents)))
    yield "attention: 4,096 tokens", [pairs, Contender("jvp of the formula", formula)]
