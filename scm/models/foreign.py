"""A model to sample, score or distil, from any diffusion network."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from scm import trigflow
from scm.conditions.bundle import Cond
from scm.conditions.own import declared
from scm.data.form import Form
from scm.errors import require, unknown
from scm.models.info import Info
from scm.models.model import Model
from scm.nets.foreign import Foreign
from scm.trigflow import Conversion, Prediction

NATIVE: dict[str, Prediction] = {"edm": "x0", "ddpm": "eps", "flow": "flow"}
OURS = ("trigflow", "consistency")


def wrap(
    module: nn.Module,
    process: str,
    shape: Sequence[int],
    *,
    prediction: Prediction | None = None,
    alphas_cumprod: Tensor | None = None,
    time_scale: float = 1.0,
    classes: int = 0,
    null_label: bool = False,
    null: Cond = None,
    pixels: bool | None = None,
    t_max: float | None = None,
    sigma_data: float = trigflow.SIGMA_DATA,
) -> Model:
    """A model to sample, score or distil, from `module(x, time)` or `module(x, time, labels)`.

    process   x                       time                                   predicts by default
    "edm"     x0 + sigma eps          sigma                                  "x0"
    "ddpm"    a x0 + s eps            the index into `alphas_cumprod`        "eps"
    "flow"    (1 - u) x0 + u eps      u                                      "flow", which is eps - x0

    "trigflow" and "consistency" take an F(x_t / sd, t) as `DiffusionLoss` and `ConsistencyLoss` train it.
    The module gets `time * time_scale`. `shape` is one sample's. `null_label` says that the label `classes`
    means none, which guidance needs. For other conditions, `null` has the value of each that means none.
    Samples are clamped to [-1, 1] only if they are `pixels`, which by default
    are images of 1 or 3 channels. `t_max` is where sampling starts. The module is put in evaluation mode.
    """
    if process not in (*NATIVE, *OURS):
        raise unknown("process", process, [*NATIVE, *OURS])
    require(classes or not null_label, "null_label=True needs classes=, whose number is the label that means none")
    require(not (classes and isinstance(null, Tensor)), "beside classes=, null= must be a dictionary")
    own = declared(0, null)
    null_label = null_label if classes else bool(own)
    require(t_max is None or 0 < t_max <= trigflow.LATEST, f"t_max must be above 0 and at most pi/2, not {t_max}")
    if pixels is None:
        pixels = len(shape) == 3 and shape[0] in (1, 3)
    mean, std = ((), ()) if pixels else ((0.0,), (sigma_data,))  # anything else keeps its scale
    form = Form(tuple(shape), sigma_data, tuple(map(str, range(classes))), mean, std)
    info = Info("diffusion", form, steps=32, t_max=t_max or trigflow.max_time(sigma_data), null_label=null_label)
    if process in OURS:
        plain = prediction is None and alphas_cumprod is None and time_scale == 1
        require(plain, f"'{process}' is F(x_t / sd, t) itself, with no prediction, alphas_cumprod or time_scale")
        if process == "consistency":
            info = replace(info, kind="consistency", steps=2)
        return Model(module.eval(), info, own=own)
    require((alphas_cumprod is not None) == (process == "ddpm"), "alphas_cumprod is for 'ddpm', which needs it")
    kind: trigflow.Process = trigflow.EDM() if process == "edm" else trigflow.RectifiedFlow()
    sigma_max = trigflow.SIGMA_MAX
    if alphas_cumprod is not None:
        kind = trigflow.DDPM(torch.as_tensor(alphas_cumprod))
        sigma_max = min(sigma_max, float(kind.log_sigmas[-1].exp()))
    net = Foreign(module, Conversion(kind, prediction or NATIVE[process], sigma_data), time_scale).eval()
    return Model(net, replace(info, t_max=t_max or math.atan(sigma_max / sigma_data)), own=own)
