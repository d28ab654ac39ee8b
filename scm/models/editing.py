"""Editing with no further training (Song et al. 2023). After each step, the known part y = A x is put back:

x = A^+ y + (I - A^+ A) x
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from scm.conditions.bundle import part_of
from scm.errors import require, unknown
from scm.models import sampler
from scm.models.model import Model
from scm.runtime.hardware import arithmetic
from scm.sampling.procedures import consistency
from scm.tangent import kernels

TASKS = ("inpaint", "colorize", "upscale", "stroke")
LUMA = (0.299, 0.587, 0.114)  # how a colour picture becomes a grey one
Linear = Callable[[Tensor], Tensor]


@torch.no_grad()
def edit(
    model: Model,
    images: Tensor,
    task: str,
    mask: Tensor | None = None,
    *,
    steps: int | None = None,
    strength: float | None = None,
    seed: int = 0,
    label: Any = None,
    cond: Any = None,
    guidance: float | None = None,
) -> Tensor:
    """Edit N x C x H x W images in [-1, 1].

    inpaint    `mask` is H x W or N x 1 x H x W, and true or above 0.5 where to fill
    colorize   the images are grey, or are taken as such
    upscale    the images are smaller than the model's, by a whole factor
    stroke     the images are sketches; `strength` is the share of pi/2 to which they are noised, 0.7 if None
    """
    shape = check(model, task, mask is not None)
    device = model.device
    require(images.ndim == 4 and images.shape[1] in (1, shape[0]), f"images must be N x {shape[0]} x H x W")
    require(images.is_floating_point() and images.abs().max() <= 1.001, "images must be floats in [-1, 1]")
    require(strength is None or task == "stroke", f"a strength is for stroke, and {task} has no use for one")
    strength = 0.7 if strength is None else strength
    require(0 < strength <= 1, f"the strength must be above 0 and at most 1, not {strength}")
    factor = _enlargement(images.shape[2:], shape, task)
    if mask is not None:
        fits = mask.shape[-2:] == shape[1:] and mask.numel() in (math.prod(shape[1:]) * k for k in (1, len(images)))
        require(fits, f"the mask is {tuple(mask.shape)}, and the images are {tuple(images.shape)}")
        mask = (mask > 0.5).reshape(-1, 1, *shape[1:]).expand(len(images), -1, -1, -1)
    if steps is None:
        steps = 2 if task == "stroke" else 16
    model.times(steps)
    top = min(model.info.t_max, strength * math.pi / 2 if task == "stroke" else math.pi)
    times = [top * (1 - i / steps) for i in range(steps)]
    F = model.guided(guidance)
    cond = model.condition(len(images), seed, label, cond, guidance)
    edited = []
    for rows in sampler.chunks(model, len(images)):
        part = slice(rows.start, rows.stop)
        y = _enlarged(images[part].to(device, torch.float32).expand(-1, shape[0], -1, -1), factor)
        known = _known(task, factor, None if mask is None else mask[part].to(device))
        with arithmetic(model.precision(), device), kernels.allowed(False):
            x = consistency(
                partial(F, cond=part_of(cond, rows, device)),  # type: ignore[call-arg]
                partial(sampler.noise, model, seed, rows),
                times,
                model.sd,
                start=y if task == "stroke" else known(y),
                correct=partial(_restored, y=y, known=known),
            )
        edited.append(model.restore(x).cpu())
    return torch.cat(edited)


def check(model: Model, task: str, masked: bool) -> tuple[int, ...]:
    if task not in TASKS:
        raise unknown("task", task, TASKS)
    form = model.info.form
    kind = model.info.kind
    require(not model.info.sampler.is_velocity, f"editing needs a consistency model, and this is a {kind} model")
    require(model.info.sampler.knows_every_time, f"editing needs every noise level, and this is a {kind} model")
    require(not form.mean, "editing needs a model of pixels, not of latents or float data")
    require(masked == (task == "inpaint"), "inpaint needs a mask, and the other tasks take none")
    require(task != "colorize" or form.shape[0] == 3, "colorize needs a model of colour images")
    return form.shape


def _enlargement(size: tuple[int, ...], shape: tuple[int, ...], task: str) -> int:
    factor = shape[1] // size[0] if task == "upscale" else 1
    fits = (size[0] * factor, size[1] * factor) == shape[1:] and (factor > 1 or task != "upscale")
    wanted = f"{shape[2]}x{shape[1]}"
    if task == "upscale":
        wanted += " divided by a whole number from 2"
    require(fits, f"each image is {size[1]}x{size[0]}, and {task} with this model needs {wanted}")
    return factor


def _enlarged(x: Tensor, factor: int) -> Tensor:
    return x.repeat_interleave(factor, 2).repeat_interleave(factor, 3)


def _known(task: str, factor: int, mask: Tensor | None) -> Linear:
    """A^+ A: the part of an image that the task knows."""
    if mask is not None:
        return lambda x: x * ~mask
    if task == "colorize":
        return lambda x: (x * x.new_tensor(LUMA)[:, None, None]).sum(1, keepdim=True).expand_as(x)
    if task == "upscale":
        return lambda x: _enlarged(functional.avg_pool2d(x, factor), factor)
    return torch.zeros_like


def _restored(x: Tensor, y: Tensor, known: Linear) -> Tensor:
    """The image within [-1, 1] whose known part is y's. Clipping disturbs a mean, so the two alternate."""
    target = known(y)
    for _ in range(200):
        x = (target + (x - known(x))).clamp(-1, 1)
        if (known(x) - target).abs().max() < 1e-6:
            break
    return x
