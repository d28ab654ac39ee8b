"""From `minutes` to steps: each stage is timed, and all are stretched alike."""

import copy
import math
import statistics
import time
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from scm.errors import require
from scm.models.model import Model
from scm.runtime import processes
from scm.runtime.console import say
from scm.runtime.hardware import release_memory, timed
from scm.runtime.randomness import forked
from scm.training import sizing
from scm.training.folder import RunFolder
from scm.training.planning import request as requests
from scm.training.planning import stages
from scm.training.planning.plan import Plan, dry_plan, make_plan
from scm.training.planning.request import Request
from scm.training.step import Trainer, accelerator_for

STEPPING = 0.93  # of a run's time, beside its scores, previews and checkpoints
TIMED = 0.01  # of the minutes, for each stage
FEWEST_TIMED = 3  # steps


def paced_plan(source: str, given: Mapping[str, Any], device: torch.device) -> Plan:
    """As `make_plan`, with what `fit` and `minutes` choose. A run that has begun keeps what was chosen for it."""
    began = time.monotonic()
    require(not {"steps", "minutes"} <= {key for key in given if given[key]}, "give minutes or steps, and not both")
    if "steps" in given and not requests.is_run(source):  # which overrides a recipe's minutes
        given = {**given, "minutes": None}
    request = requests.of(source, given)
    require(not request.values.get("pretrain.minutes"), "minutes= covers every stage: leave out pretrain.minutes")
    if request.stored or not (request.values.get("minutes") or request.values.get("fit")):
        return make_plan(source, given, device)

    def planned(chosen: Mapping[str, Any]) -> Plan:
        return make_plan(source, {**chosen, **given}, device, excused=chosen.keys() - given.keys())

    folder = RunFolder(str(request.values["out"]))
    if folder.is_run() and any(stage.stored for stage in stages.read(source, given, excused=())):
        keys = set(sizing.KEYS) - request.written.keys() if request.values.get("fit") else set()
        stored = folder.settings()
        return planned({key: stored[key] for key in stored if key.replace("pretrain.", "") in ("steps", *keys)})

    plan = planned({})
    chosen = sizing.sized(plan, request, device) if request.values.get("fit") else {}
    if chosen:
        plan.shed()
        plan = planned(chosen)
    for compiled in (False, True):  # whether compiling pays depends on the steps, and they on it
        if not compiled or any(stage.config.compile for stage in plan.stages().values()):
            lengths, seconds = _lengths(plan, request, compiled, began)
            plan.shed()
            chosen |= lengths
            plan = planned(chosen)
    steps = ", then ".join(f"{stage.config.steps:,}" for stage in reversed(plan.stages().values()))
    minutes = max(1, round((time.monotonic() - began + seconds) / 60))
    say(f"It takes about {minutes:,} min: {steps} steps, with {plan.cost.parameters:,} parameters.")
    return plan


def sized_dry_plan(source: str, given: Mapping[str, Any], device: torch.device) -> Plan:
    """As `dry_plan`, with what `fit` chooses before anything is timed."""
    plan = dry_plan(source, given, device)
    request = requests.of(source, given)
    if not request.values.get("fit"):
        return plan
    return dry_plan(source, sizing.sized(plan, request, device) | dict(given), device)


def _lengths(plan: Plan, request: Request, compiled: bool, began: float) -> tuple[dict[str, int], float]:
    """The stages' steps, and the seconds that they then take. Without `minutes`, they are only ever cut.

    A stage keeps its length if that is the user's, or if it has begun for another run.
    """
    minutes = plan.config.minutes
    fixed = set(request.given if minutes else request.own)
    if "steps" in fixed:
        fixed |= plan.stages().keys()
    stretched = {}
    kept = stretchable = 0.0  # seconds
    for key, stage in plan.stages().items():
        folder = RunFolder(stage.config.out)
        if stage is not plan and folder.is_finished(stage.config.steps):
            break
        trial = replace(stage, config=replace(stage.config, compile=stage.config.compile and compiled))
        seconds = stage.config.steps * step_seconds(trial, max(1, TIMED * 60 * (minutes or 0)))
        if key in fixed or folder.stored()[0]:
            kept += seconds
        else:
            stretchable += seconds
            stretched[key] = stage.config.steps
    deadline = began + 60 * (minutes or sizing.LONGEST)
    left = STEPPING * min(processes.gather(deadline - time.monotonic())) - kept
    factor = min(left / stretchable, math.inf if minutes else 1) if stretchable else 0
    lengths = {key: round(factor * steps) for key, steps in stretched.items()}
    problem = f"minutes={minutes or sizing.LONGEST:g} leaves no time for a step of each stage: give more"
    require(all(steps >= 1 for steps in lengths.values()), problem)
    return lengths, (kept + factor * stretchable) / STEPPING


def step_seconds(plan: Plan, seconds: float) -> float:
    """The mean time of a step in the run's second half, from about `seconds` of them."""
    trainer = trial_trainer(plan)
    steps = range(plan.config.steps // 2, plan.config.steps)
    trainer.step(steps[0])
    times: list[float] = []
    while len(times) < FEWEST_TIMED or sum(times) < seconds:
        step = steps[len(times) % len(steps)]
        trainer.prepare(step)
        times.append(max(processes.gather(timed(partial(trainer.step, step), trainer.device).seconds)))
    del trainer
    release_memory()
    return statistics.fmean(times)


def trial_trainer(plan: Plan) -> Trainer:
    """To be timed. An untrained network stands in for a teacher that is yet to be trained."""
    models = dict(plan.models)
    if plan.first and plan.config.objective.distils and "teacher" not in models:
        info = plan.first.info
        with forked(torch.device("cpu")):
            models["teacher"] = Model(plan.first.config.net.build(info.signature).eval(), info)
    elif plan.config.sharded and "teacher" in models:  # which the trainer shards in place
        models["teacher"] = models["teacher"].but(net=copy.deepcopy(models["teacher"].net))
    return Trainer(replace(plan, models=models), accelerator_for(plan.config))
