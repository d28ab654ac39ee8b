"""TrigFlow, and its conversions to and from other diffusion processes.

    x_t = cos t x0 + sin t z,   z ~ N(0, sd^2 I),   t in [0, pi/2],   dx/dt = sd F(x_t / sd, t)

Samples are N x ..., and `t` has one value a sample.
"""

from scm.trigflow.conversions import DDPM, EDM, Conversion, Prediction, Process, RectifiedFlow
from scm.trigflow.process import (
    LATEST,
    SIGMA_DATA,
    SIGMA_MAX,
    SIGMA_MIN,
    cos_sin,
    denoise,
    diffuse,
    karras_position,
    karras_sigma,
    max_time,
    per_sample,
    step_back,
)

__all__ = [
    "DDPM",
    "EDM",
    "LATEST",
    "SIGMA_DATA",
    "SIGMA_MAX",
    "SIGMA_MIN",
    "Conversion",
    "Prediction",
    "Process",
    "RectifiedFlow",
    "cos_sin",
    "denoise",
    "diffuse",
    "karras_position",
    "karras_sigma",
    "max_time",
    "per_sample",
    "step_back",
]
