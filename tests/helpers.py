import json
import math
import os
import socket
import subprocess
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn

from scm import trigflow
from scm.conditions.guidance import Scale
from scm.conditions.kind import Conditioning
from scm.conditions.labels import Labels
from scm.evaluation import features
from scm.evaluation.references import reference_data
from scm.evaluation.scores import Scorer
from scm.nets import net_settings
from scm.nets.embedding import Signature

ROOT = Path(__file__).parent.parent
SD = trigflow.SIGMA_DATA
TINY = {"steps": 6, "pretrain.steps": 6, "batch": 8, "pretrain.batch": 8, "precision": "fp32", "data.size": 8}
TINY |= {"net.width": 12, "net.multipliers": [1], "eval.n": 32, "log_every": 1, "data.holdout": 0}
TOY = {"steps": 8, "pretrain.steps": 4, "batch": 12, "net.width": 16, "eval.every": 0, "preview_every": 0}
TOY |= {"pretrain.preview_every": 0, "log_every": 1}
OBJECTIVES = ["diffusion", "flow", "reflow", "sct", "scd", "ct", "cd", "ict", "ect", "vsd"]
FLOW_MAP = {"objective.name": "sct", "objective.anchor": 0.3, "objective.between": 0.5}
PAPER = {"objective.tangent": "normalize", "objective.weighting": True, "objective.anchor": 0, "objective.detail": 0}
GENTLE = {"optimizer.name": "adam", "optimizer.decay_from": 0.5, "lr": 1e-3, "time.mean": -2.0}
RCM = {"name": "vsd", "scd": True, "scd_weight": 100, "rollout": 4, "divisor": True, "generator_every": 5}
VARIANTS = {"flow map": FLOW_MAP, "rcm": {f"objective.{key}": x for key, x in (RCM | {"weighting": False}).items()}}


def objective(name):
    """The settings of one of `OBJECTIVES` or `VARIANTS`."""
    return VARIANTS.get(name, {"objective.name": name})


def words(overrides):
    return [
        f"{key}={value if isinstance(value, str | Path) else json.dumps(value)}" for key, value in overrides.items()
    ]


def start(*arguments, env=None):
    """A Python process that finds the tests' modules."""
    env = os.environ | {"PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'tests'}"} | (env or {})
    command = [sys.executable, *map(str, arguments)]
    return subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def torchrun(*arguments):
    return start("-m", "torch.distributed.run", "--master_addr=127.0.0.1", *arguments, env={"GLOO_SOCKET_IFNAME": "lo"})


def finish(process):
    output, _ = process.communicate(timeout=1500)
    assert process.returncode == 0, output
    return output


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def last_checkpoint(run):
    return load_file(max(Path(run, "checkpoints").glob("step-*")))


def same_state(a, b):
    a, b = last_checkpoint(a), last_checkpoint(b)
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)


def error(found, expected):
    assert expected.norm() > 0
    return float(((found.double() - expected.double()).norm() / expected.double().norm()).detach())


def randomised(net):
    """With no layer at zero, since a test would pass on zeros."""
    for parameter in net.parameters():
        if not parameter.any():
            nn.init.normal_(parameter, std=0.1)
    return net


def make_net(shape=(3, 8, 8), classes=0, guided=False, second_time=False, **settings):
    kinds = [Labels.numbered(classes)] if classes else []
    if guided:
        kinds.append(Scale(0, 1))
    signature = Signature(shape, Conditioning(tuple(kinds)), second_time=second_time)
    return randomised(net_settings(settings).build(signature))


def scorer_for(model, source, network):
    return Scorer(reference_data(model, source), features.load(network, None, model.device), ["fd"], model.device)


def flat(tensors):
    return torch.cat([x.detach().flatten() for x in tensors])


class GaussianFlow(nn.Module):
    """The exact F of the diffusion model for data N(m, s^2 I)."""

    def __init__(self, m, s):
        super().__init__()
        self.m, self.s = m, s

    def consistent(self, x_t, t):
        cos, sin = trigflow.cos_sin(t, x_t)
        return self.m + self.s * (x_t - cos * self.m) / (cos**2 * self.s**2 + sin**2 * SD**2).sqrt()

    def forward(self, x, t, cond=None):
        cos, sin = trigflow.cos_sin(t, x)
        variance = cos**2 * self.s**2 + sin**2 * SD**2
        return (-sin * self.m + sin * cos * (SD**2 - self.s**2) / variance * (SD * x - cos * self.m)) / SD


class GaussianConsistency(GaussianFlow):
    """The F of its exact consistency function."""

    def forward(self, x, t, cond=None):
        cos, sin = trigflow.cos_sin(t, x)
        return (cos * SD * x - self.consistent(SD * x, t)) / (SD * sin)


class GaussianMap(GaussianFlow):
    """The F of its exact flow map, for N x 2 of the time and the gap."""

    def jumped(self, x_t, t, s):
        (cos_t, sin_t), (cos_s, sin_s) = trigflow.cos_sin(t, x_t), trigflow.cos_sin(s, x_t)
        ratio = (cos_s**2 * self.s**2 + sin_s**2 * SD**2) / (cos_t**2 * self.s**2 + sin_t**2 * SD**2)
        return cos_s * self.m + ratio.sqrt() * (x_t - cos_t * self.m)

    def forward(self, x, t, cond=None):
        t, h = t.unbind(1)
        still = h == 0
        cos, sin = trigflow.cos_sin(torch.where(still, 1, h), x)
        jump = (cos * SD * x - self.jumped(SD * x, t, t - h)) / (SD * sin)
        return torch.where(trigflow.per_sample(still, x), super().forward(x, t), jump)


class Own(nn.Module):
    """A user's network. Its output is NaN on the calls from `bad[0]` up to `bad[1]`, for t above 1.2."""

    def __init__(self, width=8, bad=(0, 0)):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, width), nn.LayerNorm(width), nn.Dropout(0.1), nn.Linear(width, 2))
        self.bad, self.calls = range(*bad), 0

    def forward(self, x, t):
        F = self.layers(torch.cat([x, t[:, None]], 1))
        self.calls += self.training
        return F * torch.where(t > 1.2, math.nan, 1)[:, None] if self.training and self.calls in self.bad else F


class Late:
    def __init__(self, power=2):
        self.power = power

    def icdf(self, p):
        return p ** (1 / self.power) * math.pi / 2
