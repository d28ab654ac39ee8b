"""Refit a snapshot's time embedding from c_noise = ln(sigma) / 4, whose derivative is unbounded, to c_noise = t.

Only the first linear layer sees the time features. Its output is regressed onto `harmonic` features of t, so all
other weights, and the way labels enter, stay exact.
"""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from scm import trigflow
from scm.models.edm import build_network
from scm.models.model import Model
from scm.nets import net_settings
from scm.nets.edm2 import EDM2
from scm.nets.embedding import HARMONIC_COUNT, TimeFeatures
from scm.nets.unet import UNet
from scm.nets.unit_layers import RMS_OFFSET
from scm.runtime.randomness import generator
from scm.runtime.settings import plain
from scm.tangent.pair import Pair

MAX_SLOPE = 32.0  # of ln(sigma) with respect to t; ln tan t exceeds it within 1 / MAX_SLOPE of 0 and of pi/2
GRID_SIZE = 2048
RIDGE_PENALTIES = [10.0**exponent for exponent in range(-5, 3)]
REPORTED_SIGMAS = 0.02, 0.1, 0.5, 2.0, 10.0
REPORTED_SIDE = 16  # pixels of the inputs that measure the change; the networks are convolutional


def can_refit(model: Model) -> bool:
    """Whether `model` is a diffusion model with EDM's time input."""
    is_diffusion = model.info.kind == "diffusion" and not model.info.second_time
    return is_diffusion and isinstance(model.net, UNet | EDM2) and model.info.net["c_noise"] == "edm"


@torch.no_grad()
def refit_time_embedding(model: Model) -> Model:
    """A model with c_noise = t. It shares the memory of its other weights with `model`."""
    net: Any = model.net
    is_edm2 = isinstance(net, EDM2)
    changes = {"c_noise": "t", "embedding": "harmonic"} | ({"layout": "scm"} if is_edm2 else {})  # a faster pixel norm
    settings: Any = net_settings(model.info.net | changes)
    features = TimeFeatures(2 * HARMONIC_COUNT, settings, model.sd)
    prefix = "features" if is_edm2 else "embedding.features"
    inputs, targets = _build_regression(net.get_submodule(prefix), features, model.device)
    if is_edm2:
        targets = targets @ (net.time.weight / net.time.lengths()).cpu().double().T
        refitted = {"time.weight": _fit_unit_rows(inputs, targets)}
    else:
        targets = targets @ net.embedding.hidden.weight.cpu().double().T
        refitted = {"embedding.hidden.weight": _solve_ridge(inputs, targets, RIDGE_PENALTIES[0])}
    refitted |= features.state_dict(prefix=f"{prefix}.")
    info = replace(model.info, net=plain(settings))
    return Model(build_network(info, net.state_dict() | refitted).to(model.device), info, model.vae)


def _build_regression(source: TimeFeatures, features: TimeFeatures, device: torch.device) -> tuple[Tensor, Tensor]:
    """`features` and `source` on a grid of times: rows of values, then rows of tangents.

    Where its slope would exceed MAX_SLOPE, ln tan t is continued as a straight line. The tangents are scaled by
    sin t cos t, as in the consistency loss.
    """
    t = torch.linspace(0, math.pi / 2, GRID_SIZE, dtype=torch.float64)
    margin = math.asin(2 / MAX_SLOPE) / 2
    clamped = t.clamp(margin, math.pi / 2 - margin)
    slope = 1 / (clamped.sin() * clamped.cos())
    source_t = (clamped.tan().log() + slope * (t - clamped)).exp().atan()
    scale = t.sin() * t.cos()
    source_tangent = scale * slope * source_t.sin() * source_t.cos()
    inputs = features.pairs(Pair(t, scale))
    targets = source.pairs(Pair(source_t.to(device, torch.float32), source_tangent.to(device, torch.float32)))
    return _stack_rows(inputs), _stack_rows(targets)


def _stack_rows(x: Pair) -> Tensor:
    assert x.tangent is not None
    return torch.cat([x.value, x.tangent]).cpu().double()


def _solve_ridge(inputs: Tensor, targets: Tensor, penalty: float) -> Tensor:
    """The weight of a linear layer without bias."""
    gram = inputs.T @ inputs / len(inputs) + penalty * torch.eye(inputs.shape[1], dtype=inputs.dtype)
    return torch.linalg.solve(gram, inputs.T @ targets / len(inputs)).T.contiguous()


def _fit_unit_rows(inputs: Tensor, targets: Tensor) -> Tensor:
    """The weight of a `UnitLinear`, which normalizes each row.

    A row takes the smallest penalty at which its norm is below 1. The remainder of its norm goes to the feature
    sin(0 t), which is always zero.
    """
    weight = torch.full((targets.shape[1], inputs.shape[1]), math.inf, dtype=inputs.dtype)
    for penalty in RIDGE_PENALTIES:
        too_long = weight.norm(dim=1) >= 1
        weight[too_long] = (1 + RMS_OFFSET) * _solve_ridge(inputs, targets[:, too_long], penalty)
    weight[:, HARMONIC_COUNT] = (1 - weight.square().sum(1)).sqrt()
    return weight * math.sqrt(inputs.shape[1])


@torch.no_grad()
def describe_output_change(exact: Model, refitted: Model) -> str:
    """The relative L2 change of F, on one input of Gaussian noise at each of several noise levels."""
    sigmas = torch.tensor([*REPORTED_SIGMAS, trigflow.SIGMA_MAX])
    t = (sigmas / exact.sd).atan().to(exact.device)
    side = max(REPORTED_SIDE, exact.info.net["patch"] << len(exact.info.net["multipliers"]))
    x = torch.randn(len(t), exact.info.form.shape[0], side, side, generator=generator("refit")).to(exact.device)
    cond = exact.conditioning.blank(len(t), exact.device)
    expected, actual = (model(x, t, cond).flatten(1) for model in (exact, refitted))
    *changes, last_change = ((actual - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-12)).tolist()
    return (
        f"changes the output by up to {100 * max(changes):.2g}% at sigma from {REPORTED_SIGMAS[0]:g} to"
        f" {REPORTED_SIGMAS[-1]:g}, and by {100 * last_change:.3g}% at {trigflow.SIGMA_MAX:g}"
    )
