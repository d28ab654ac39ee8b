"""The kinds of model, each known by how it is sampled. An objective names one, and a stored model keeps that name."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from scm.sampling import procedures
from scm.sampling.procedures import Field

Noise = Callable[[int], Tensor]  # the unit noise of each step


class Sampler:
    method: str  # as a score's protocol names it
    solvers: tuple[str, ...] = ()  # that a user may name
    steps = 2  # by default
    watched_steps = 2  # in the scores of a run
    is_velocity = False  # whether F is the ODE's velocity, so that it can teach, and needs many steps
    knows_every_time = True  # as editing and the search for times need
    needs_second_time = False

    def times(self, steps: int, t_max: float, sd: float, t_min: float, t_refine: float) -> list[float]:
        """The time of each network call."""
        raise NotImplementedError

    def gap(self, t: Tensor) -> Tensor:
        """The second time, for a network that has one, where only t is given."""
        return t

    def count_noise_draws(self, step_count: int) -> int:
        """How many times `run` asks for noise."""
        return 1

    def run(self, F: Field, noise: Noise, times: Sequence[float], sd: float, solver: str | None) -> Tensor:
        raise NotImplementedError


class Consistency(Sampler):
    """f maps any time to the data. Each further step adds noise and takes it away again."""

    method = "consistency"

    def times(self, steps: int, t_max: float, sd: float, t_min: float, t_refine: float) -> list[float]:
        return procedures.consistency_times(steps, t_max, t_refine)

    def count_noise_draws(self, step_count: int) -> int:
        return step_count

    def run(self, F: Field, noise: Noise, times: Sequence[float], sd: float, solver: str | None) -> Tensor:
        return procedures.consistency(F, noise, times, sd)


class OneStep(Consistency):
    """Trained at t_max alone, it could only spoil its sample at other times."""

    steps = watched_steps = 1
    knows_every_time = False

    def times(self, steps: int, t_max: float, sd: float, t_min: float, t_refine: float) -> list[float]:
        return [t_max]


class FlowMap(Sampler):
    """F jumps from t to any time below it, so further steps need no fresh noise."""

    method = "jumps"
    solvers = ("jumps",)
    needs_second_time = True

    def times(self, steps: int, t_max: float, sd: float, t_min: float, t_refine: float) -> list[float]:
        return [t_max * (1 - i / steps) for i in range(steps)]

    def run(self, F: Field, noise: Noise, times: Sequence[float], sd: float, solver: str | None) -> Tensor:
        return procedures.jump(F, sd * noise(0), times, sd)


class Diffusion(Sampler):
    """F is the velocity, which a solver follows."""

    method = "dpm"
    solvers = ("ddim", "dpm")
    steps = 32
    watched_steps = 8
    is_velocity = True

    def times(self, steps: int, t_max: float, sd: float, t_min: float, t_refine: float) -> list[float]:
        return procedures.solver_times(steps, t_max, sd, t_min)

    def gap(self, t: Tensor) -> Tensor:
        return torch.zeros_like(t)

    def run(self, F: Field, noise: Noise, times: Sequence[float], sd: float, solver: str | None) -> Tensor:
        return procedures.solve(F, sd * noise(0), times, sd, order=1 if solver == "ddim" else 2)


SAMPLERS = {"consistency": Consistency(), "one-step": OneStep(), "flow-map": FlowMap(), "diffusion": Diffusion()}
