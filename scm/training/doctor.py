"""What this machine has, which fast paths pass on it, and how fast each shipped network trains."""

import math
import platform
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from scm.data.dataset import Dataset
from scm.data.form import Form
from scm.errors import UserError, brief, require
from scm.runtime import processes
from scm.runtime.hardware import arithmetic, card_of, choose_precision, release_memory, timed, usable_memory
from scm.tangent import blocks, choice, compiling, probing
from scm.tangent.merge import Merge
from scm.tangent.pair import Pair
from scm.training.planning.plan import make_plan
from scm.training.step import Trainer

TIMED_SECONDS = 1.0  # for each network
Report = dict[str, Any]


class Network(NamedTuple):
    shape: tuple[int, ...]
    gpu_batch: int
    cpu_batch: int | None  # none for a recipe that no CPU would finish, where one step takes gigabytes
    settings: dict[str, Any]


# That of google/ddpm-cifar10-32, which `cifar10-fast` would download.
DDPM = {"layout": "ddpm", "multipliers": [1, 2, 2, 2], "blocks": 2, "conditioning": "add", "groups": 32}
NETWORKS = {
    "toy": Network((2,), 512, 512, {}),
    "demo": Network((3, 16, 16), 32, 32, {}),
    "fashion-mnist": Network((1, 28, 28), 32, 32, {}),
    "images": Network((3, 64, 64), 64, 4, {}),
    "cifar10-fast": Network((3, 32, 32), 128, None, {f"net.{key}": value for key, value in DDPM.items()}),
    "cifar10-sct": Network((3, 32, 32), 128, None, {}),
    "imagenet64-sct": Network((3, 64, 64), 16, None, {"data.labels": False, "precision": "auto"}),
}


def machine(device: torch.device) -> Report:
    card = card_of(device)
    gpus = range(torch.cuda.device_count())
    found: Report = {"device": card.name, "capability": card.capability or None, "gpus": len(gpus)}
    found |= {"memory_gib": round(usable_memory(device) / 2**30, 1), "threads": torch.get_num_threads()}
    found |= {"precision": choose_precision("auto", device), "python": platform.python_version()}
    for package in ("scm", "torch", "triton", "accelerate"):
        found[package] = None
        with suppress(PackageNotFoundError):
            found[package] = version(package)
    return found


def checks(device: torch.device) -> Iterator[Report]:
    """`passed` is null for a path that this machine does not have."""
    trials: dict[str, tuple[bool, Callable[[torch.device], str | None]]] = {
        "fp32 keeps its digits": (True, _fp32),
        "half precision agrees with fp32": (choose_precision("auto", device) != "fp32", _half_precision),
        "a step that is not finite is skipped": (True, _bad_step),
        "a compiled block agrees": (True, _compiler),
        "a CUDA graph matches ordinary steps": (device.type == "cuda", _graph),
        "cards exchange gradients": (torch.cuda.device_count() > 1, _exchange),
    }
    for name, (applies, check) in trials.items():
        try:
            problem = check(device) if applies else None
        except Exception as error:  # whatever a compiler or a driver raises
            problem = brief(error)
        yield {"name": name, "passed": not problem if applies else None, "problem": problem}


def networks(device: torch.device, compiled: bool) -> Iterator[Report]:
    for name, network in NETWORKS.items():
        row: Report = {"recipe": name, "batch": network.cpu_batch if device.type == "cpu" else network.gpu_batch}
        try:
            require(row["batch"], "this recipe is for a GPU")
            row |= _speed(_trainer(name, device, batch=row["batch"], compile=compiled)) | {"problem": None}
        except UserError as error:  # such as too little memory
            row |= {"images_per_s": None, "problem": str(error)}
        release_memory()
        yield row


def verdicts() -> list[Report]:
    return [vars(verdict) for verdict in choice.verdicts.values()]


def _trainer(name: str, device: torch.device, **settings: Any) -> Trainer:
    """sCT on random pixels, from random weights."""
    shape = NETWORKS[name].shape
    data = Dataset(np.random.default_rng(0).integers(256, size=(64, *shape), dtype=np.uint8), None, Form(shape), "")
    plain = {"init_from": None, "objective.name": "sct", "eval.every": 0, "compile": False}
    with tempfile.TemporaryDirectory() as out:
        overrides = plain | NETWORKS[name].settings | settings | {"out": out}
        return Trainer(make_plan(name, overrides, device, loaded=(data, None)), processes.accelerator())


def _speed(trainer: Trainer) -> Report:
    steps = count()
    known = len(choice.verdicts)

    def step() -> None:
        trainer.step(next(steps) % trainer.config.steps)

    step()
    seconds = timed(step, trainer.device).seconds
    if seconds < TIMED_SECONDS:
        seconds = timed(step, trainer.device, math.ceil(TIMED_SECONDS / seconds)).seconds
    tried = verdicts()[known:]
    return {
        "parameters": sum(parameter.numel() for parameter in trainer.averaged.net.parameters()),
        "precision": trainer.config.precision,
        "images_per_s": trainer.config.batch / seconds,
        "kernel_shapes": len(tried),
        "kernels_chosen": sum(verdict["tiling"] is not None for verdict in tried),
        "cuda_graph": trainer.decision.replay is not None,
        "cuda_graph_reason": trainer.decision.reason,
    }


def _fp32(device: torch.device) -> str | None:
    x = torch.randn(8, 64, 16, 16)
    weight = torch.randn(64, 64, 3, 3)
    with arithmetic("fp32", device):
        found = functional.conv2d(x.to(device), weight.to(device)).cpu()
    return probing.fault([found], [functional.conv2d(x.double(), weight.double())], 2e-5)


def _half_precision(device: torch.device) -> str | None:
    def gradient(precision: str) -> Tensor:
        trainer = _trainer("demo", device, batch=8, precision=precision, **{"objective.warmup": 0})
        with probing.apart(device), probing.without_zeros(trainer.objective.net):
            trainer.gather_gradients(0, None)
        gradients = torch.cat([gradient.flatten() for gradient in trainer.optimizer.gradients])
        return gradients / (trainer.loss_scale if precision == "fp16" else 1)

    return probing.fault([gradient(choose_precision("auto", device))], [gradient("fp32")], 0.1)


def _bad_step(device: torch.device) -> str | None:
    trainer = _trainer("demo", device, batch=8, cuda_graph=False)
    trainer.step(0)
    state = [x for name, x in trainer.state().items() if name not in ("skips", "loss_scale")]
    before = [x.clone() for x in state]
    trainer.feed.spread.fill_(math.nan)
    trainer.step(1)
    return None if all(map(torch.equal, before, state)) else "it changed the weights or the optimiser"


def _compiler(device: torch.device) -> str | None:
    trainer = _trainer("demo", device)
    net: Any = trainer.objective.net
    block = net.middle[1]
    x = torch.zeros(8, block.conv0.in_channels, 8, 8, device=device).to(memory_format=torch.channels_last)
    emb = x.new_zeros(8, block.condition.in_features)
    with blocks.compiled(net):
        block(Merge(Pair(x.clone().requires_grad_(), x)), Pair(emb.clone().requires_grad_(), emb), None, False)
    return next(filter(None, compiling.faults.values()), None)


def _graph(device: torch.device) -> str | None:
    trainer = _trainer("demo", device, batch=8, cuda_graph=True, **{"net.dropout": 0.1})
    trainer.prepare(0)
    return None if trainer.decision.replay else trainer.decision.reason


def _exchange(device: torch.device) -> str | None:
    from torch.cuda import nccl

    parts = [torch.ones(2**20, device=f"cuda:{index}") for index in range(torch.cuda.device_count())]
    nccl.all_reduce(parts)
    return None if all(bool((part == len(parts)).all()) for part in parts) else "NCCL gave a wrong sum"
