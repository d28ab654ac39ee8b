"""A pipeline's noise, on TrigFlow with sd = 1, and the stock scheduler that samples as a consistency model does."""

import copy
import inspect
import math
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from scm import trigflow
from scm.errors import explained, optional, require
from scm.trigflow import Prediction

SD = 1.0  # with which the first step's input is the pipeline's own noise, unscaled
EDGE = 1e-6  # from pi/2, which is pure noise
PREDICTIONS: dict[str, Prediction] = {"epsilon": "eps", "v_prediction": "v", "sample": "x0"}
THEIR_NAMES = {ours: theirs for theirs, ours in PREDICTIONS.items()}
FEW_STEPS = "LCMScheduler"
LCM_LEVELS = 50  # among which that scheduler chooses, unless it is told otherwise
Stock = tuple[Any, dict[str, Any]]  # a scheduler, and the keywords of the call that go with it


def _set_timesteps(scheduler: Any, steps: int, arguments: dict[str, Any]) -> Any:
    """Return a copy of `scheduler` with its timesteps set."""
    scheduler = copy.deepcopy(scheduler)
    with explained(f"{type(scheduler).__name__} cannot take steps={steps}"), torch.device("cpu"):
        scheduler.set_timesteps(steps, **arguments)
    return scheduler


def _get_clipping_options(scheduler: Any) -> dict[str, float]:
    """How `scheduler` limits its estimate of x0. A config may hold keys that its class ignores."""
    options = {key: scheduler.config[key] for key in inspect.signature(type(scheduler)).parameters}
    if options.get("thresholding"):
        return {key: float(options[key]) for key in ("dynamic_thresholding_ratio", "sample_max_value")}
    return {"clip_sample_range": float(options["clip_sample_range"])} if options.get("clip_sample") else {}


def make_x0_clipper(options: dict[str, float]) -> Callable[[Tensor], Tensor]:
    """From a schedule's `clipping` options."""
    if limit := options.get("clip_sample_range"):
        return partial(torch.clamp, min=-limit, max=limit)
    return optional("diffusers", "diffusers").DDPMScheduler(**options)._threshold_sample


class Steps:
    """A DDPM's whole steps, from its diffusers `scheduler`."""

    time_scale = 1.0

    def __init__(self, scheduler: Any) -> None:
        name = type(scheduler).__name__
        require(hasattr(scheduler, "betas"), f"{name} has no beta_schedule")
        named = scheduler.config.get("prediction_type", "epsilon")
        require(named in PREDICTIONS, f"prediction_type={named} is not one of {list(PREDICTIONS)}")
        self.scheduler = scheduler
        self.prediction = PREDICTIONS[named]
        self.few_steps = name == FEW_STEPS
        self.clipping = _get_clipping_options(scheduler)
        self.betas = scheduler.betas.tolist()
        self.alphas_cumprod = scheduler.alphas_cumprod
        self.levels = self.process().log_sigmas.double().exp().atan()  # the t of each step
        self.t_max = float(self.levels[-1])

    def process(self) -> trigflow.DDPM:
        return trigflow.DDPM(self.alphas_cumprod)

    def get_solver_times(self, steps: int, arguments: dict[str, Any], timestep_spacing: str | None) -> list[float]:
        """The scheduler's timesteps as t, without the intermediate calls of a higher-order method."""
        scheduler = self.scheduler
        if timestep_spacing:
            scheduler = type(scheduler).from_config(scheduler.config, timestep_spacing=timestep_spacing)
        timesteps = _set_timesteps(scheduler, steps, arguments).timesteps[:: scheduler.order].double()
        timesteps = timesteps.clamp(0, len(self.levels) - 1).unique().flip(0)
        return self.process().sigma(timesteps).atan().tolist()

    def consistency_times(self, steps: int) -> list[float]:
        require(steps <= len(self.levels), f"this model's scheduler has only {len(self.levels)} steps")
        scheduler = self._scheduler("v", steps)
        scheduler.set_timesteps(steps)
        return self.levels[scheduler.timesteps].tolist()

    def snapped(self, times: Sequence[float]) -> list[float]:
        return self.levels[self._nearest(times)].tolist()

    def stock(self, prediction: Prediction, times: Sequence[float], keywords: Collection[str]) -> Stock:
        own = times != self.consistency_times(len(times)) and "timesteps" in keywords
        return self._scheduler(prediction, len(times)), {"timesteps": self._nearest(times)} if own else {}

    def _nearest(self, times: Sequence[float]) -> list[int]:
        return list(dict.fromkeys(int((self.levels - t).abs().argmin()) for t in times))

    def _scheduler(self, prediction: Prediction, steps: int) -> Any:
        return optional("diffusers", "diffusers").LCMScheduler(
            num_train_timesteps=len(self.betas),
            trained_betas=self.betas,
            prediction_type=THEIR_NAMES[prediction],
            original_inference_steps=LCM_LEVELS if steps <= LCM_LEVELS <= len(self.betas) else len(self.betas),
            steps_offset=1,  # which it ignores, and Stable Diffusion's pipeline asks for
        )


class Flow:
    """A rectified flow, whose network is given 1,000 u."""

    prediction: Prediction = "flow"
    t_max = math.pi / 2 - EDGE

    def __init__(self, scheduler: Any) -> None:
        self.scheduler = scheduler
        self.time_scale = scheduler.config.num_train_timesteps
        self.few_steps = bool(scheduler.config.get("stochastic_sampling"))
        self.clipping = _get_clipping_options(scheduler)

    def process(self) -> trigflow.RectifiedFlow:
        return trigflow.RectifiedFlow()

    def get_solver_times(self, steps: int, arguments: dict[str, Any], timestep_spacing: str | None) -> list[float]:
        """The scheduler's sigmas as t. A flow starts at pure noise with any `timestep_spacing`."""
        sigmas = _set_timesteps(self.scheduler, steps, arguments).sigmas[: -1 : self.scheduler.order].tolist()
        return list(dict.fromkeys(min(self.t_max, math.atan2(u, 1 - u)) for u in sigmas if u > 0))

    def consistency_times(self, steps: int) -> list[float]:
        return [min(self.t_max, math.atan2(steps - i, i)) for i in range(steps)]

    def snapped(self, times: Sequence[float]) -> list[float]:
        return list(times)

    def stock(self, prediction: Prediction, times: Sequence[float], keywords: Collection[str]) -> Stock:
        """Left to itself, the scheduler spends its last step at u = 0.001."""
        scheduler = optional("diffusers", "diffusers").FlowMatchEulerDiscreteScheduler
        settings = {"num_train_timesteps": self.time_scale, "stochastic_sampling": True}
        if "sigmas" in keywords:
            return scheduler(**settings), {"sigmas": [round(1 / (1 + 1 / math.tan(t)), 5) for t in times]}
        return scheduler(**settings, shift_terminal=1 / len(times) if len(times) > 1 else None), {}
