"""Compile the kernels for real cards, with no GPU, and hold them against each card's limits.

python tests/kernel_limits.py CAPABILITY [RECIPE ...]     prints what every kernel needs
"""

import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch
import triton
from simulation import simulated_cuda
from triton.backends.compiler import GPUTarget

from scm.config import recipes
from scm.models.model import Model
from scm.runtime.hardware import autocast, choose_precision
from scm.tangent import probing, trial
from scm.training.doctor import DDPM
from scm.training.planning import cost
from scm.training.planning.plan import dry_plan

# From NVIDIA's tables: shared memory a block, in KiB, and the multiprocessors of a common card.
CARDS = {75: (64, 40), 80: (163, 108), 86: (99, 82), 89: (99, 128), 90: (227, 132), 100: (227, 148), 120: (99, 170)}
TENSOR_MEMORY = 512  # columns, on sm_100
RECIPES = sorted(path.stem for path in (Path(__file__).parent.parent / "configs").glob("*.yaml"))
RECIPES = [name for name in RECIPES if recipes.read(name).get("net.name") != "pipeline"]  # which bring no network


class Needs(NamedTuple):
    kernel: str
    shared: int
    tensor_memory: int
    registers: int
    spilled: int
    narrow: int  # loads and stores of two bytes or one
    traps: bool

    def faults(self, capability):
        broken = {
            "shared memory": self.shared > CARDS[capability][0] * 1024,
            "tensor memory": self.tensor_memory > TENSOR_MEMORY,
            "spills": self.spilled,
            "2-byte loads": self.narrow,
            "a trap": self.traps,
        }
        return [name for name, found in broken.items() if found]


def plan_of(recipe):
    """With no data and no teacher."""
    values, overrides = recipes.read(recipe), {"init_from": None}
    if recipe in ("cifar10-fast", "cifar10-finetune"):
        overrides |= {f"net.{key}": value for key, value in DDPM.items()}
    if "objective.distance" in values:  # whose network would be downloaded
        overrides["objective.distance"] = "l2"
    if values.get("objective.name") in ("scd", "cd"):
        overrides |= {"teacher": recipe, "pretrain.init_from": None, "pretrain.objective.name": "diffusion"}
    return dry_plan(recipe, overrides, torch.device("meta"))


def _shapes(plan):
    """Equal for recipes that launch the same kernels."""
    config = plan.config
    net = replace(config.net, dropout=0.5 * bool(config.net.dropout)) if hasattr(config.net, "dropout") else None
    objective = "two passes" if config.objective.subtracts_passes else config.objective.name
    return net, objective, config.objective.distils, config.batch, config.precision, plan.info.form.shape[1:]


def launches(capability, plans, devices=(1, 8)):
    """Every launch that any trial would make: in a step on each number of devices, and in sampling."""
    found = []

    def every_tiling(name, candidates, twin, args):
        if name == "attention" and capability < 80:
            assert not candidates
            return trial.Verdict(name, "", None)
        assert candidates, f"no {name} kernel for {probing.signature(args)}"
        args = probing.randomised(args)
        for launch in candidates.values():
            outputs = launch(*args)
            probing.results(outputs, probing.tensors(args), probing.pulls_for(outputs))
        return trial.Verdict(name, "", list(next(iter(candidates))))

    simulated = simulated_cuda(values=False, capability=capability, processors=CARDS[capability][1])
    with simulated as gpu, mock.patch.object(trial, "judge", every_tiling):
        gpu.on_launch = lambda *launch: found.append(launch)
        for plan in {_shapes(plan): plan for plan in plans}.values():
            config, info = plan.config, plan.info
            with torch.device("meta"):
                net = config.net.build(info.signature)
            teacher = Model(net, replace(info, guidance=(), null_label=True)) if config.objective.distils else None
            objective = cost.make_objective(config, info, net, teacher)
            asked = recipes.read(plan.name).get("precision", "fp32" if config.objective.subtracts_passes else "auto")
            for count in devices:
                x, _, cond = info.signature.blank(config.batch // count, gpu.device)
                with autocast(choose_precision(asked, gpu.device), gpu.device):
                    objective.train()(x, cond)
                    with torch.no_grad():
                        net.eval()(x, x.new_ones(1), cond)
    return found


def needs(capability, launched):
    """Of each distinct kernel among the launches."""
    target, built = GPUTarget("cuda", capability, 32), {}
    driver = SimpleNamespace(
        get_current_device=lambda: capability, get_current_stream=lambda _: 0, get_current_target=lambda: target
    )
    with mock.patch.object(type(triton.runtime.driver), "active", driver):
        for kernel, grid, args, options in launched:
            compiled = kernel.run(*args, grid=grid, warmup=True, **options)
            if compiled.hash not in built:
                numbers = options if "WIDTH" in options else args[-6:]
                built[compiled.hash] = _needs(
                    f"{kernel.__module__.rpartition('_')[2]} {kernel.__name__} {numbers}", compiled
                )
    return list(built.values())


def _needs(name, compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, spilled = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    ptx, metadata = compiled.asm["ptx"], compiled.metadata
    narrow = len(re.findall(r"\b(?:ld|st)\.global(?:\.(?!v\d)[\w:]+)*\.[bus](?:8|16)\s", ptx))
    tensor_memory = getattr(metadata, "tmem_size", 0) or 0
    return Needs(name, metadata.shared, tensor_memory, registers, spilled, narrow, bool(re.search(r"\btrap;", ptx)))


if __name__ == "__main__":
    capability = int(sys.argv[1])
    for found in needs(capability, launches(capability, [plan_of(recipe) for recipe in sys.argv[2:] or RECIPES])):
        print(*found[1:], found.kernel, *(f"FAULT: {fault}" for fault in found.faults(capability)))
