"""Each share becomes steps, and each `auto` a value."""

import math
import os
from dataclasses import replace
from typing import Any

import torch

from scm import timesteps
from scm.config.schema import Config, EvalSettings
from scm.data import holdout, sources
from scm.data.dataset import Dataset
from scm.data.form import Form
from scm.errors import require
from scm.evaluation import features
from scm.evaluation.reference_statistics import read_statistics
from scm.evaluation.scores import FEWEST
from scm.models.info import Info
from scm.models.pipeline import get_default_steps
from scm.nets import OwnSettings, PipelineSettings, UNetSettings
from scm.objectives.objective import latest_time
from scm.pipelines.base import Lineage
from scm.runtime import processes
from scm.runtime.hardware import choose_precision, usable_memory
from scm.runtime.settings import in_steps, plain
from scm.sampling.samplers import SAMPLERS
from scm.tangent import kernels
from scm.timesteps.distribution import Distribution
from scm.training.planning.cost import ROOM, Cost, measure
from scm.training.planning.stages import time_settings

TRIAL = 100  # steps; a shorter run only tries its settings, and need not improve on its start
FEW_DRAWS = 4000  # of t: too few to learn the times that they cover
FEW_AT_ONCE = 4  # samples; with fewer, a device is not kept busy
MONITOR_SHARE = 0.03  # of a run's arithmetic that its default scores may take
PASSES_A_STEP = 4  # forward passes that do a step's arithmetic
REPAYS_COMPILING = {"cuda": 1e13, "cpu": 5e11}  # bytes of activations in a run: 2 GPU minutes, 30 CPU minutes
# The same for a U-Net on the Triton norm: 20 GPU minutes, since compiling takes 80 s and then saves only 7%.
REPAYS_COMPILING_FUSED = 3e14


def resolved(
    config: Config,
    data: Dataset,
    origins: dict[str, Info],
    stored: dict[str, Any],
    device: torch.device,
    lineage: Lineage | None,
) -> tuple[Config, Info]:
    """All that does not depend on a step's cost, and the model that the run will make."""
    form = data.form
    require(config.lr != "auto", "lr=auto is for a pipeline's own network: give a number")
    objective = config.objective.fitted(takes_second_time=not (lineage or isinstance(config.net, OwnSettings)))
    config = replace(
        in_steps(config, config.steps),
        fit=False,  # the settings that a run stores are those that it chose
        precision=precision(config, stored, device),
        objective=in_steps(objective, config.steps),
        optimizer=in_steps(config.optimizer, config.steps),
        time=timesteps.completed(time_settings(config.time, objective), **form.context),
    )
    info = _model(config, form, origins)
    if lineage:
        info = _in_place(info, config, lineage)
    net = config.net.fitted(info.signature)
    config = replace(config, net=net, eval=_scores(config, data, info, resumes=bool(stored)))
    if config.preview_every == "auto":
        config = replace(config, preview_every=max(100, math.ceil(config.steps / 4)))
    return config, replace(info, net=plain(net), sample_digest=(data.images or data).digest or None)


def held_out(config: Config, data: Dataset, stored: dict[str, Any]) -> tuple[Config, Dataset]:
    """A resumed run holds out what it began with."""
    if not len(data):  # a dry run has not read it
        return config, data
    asked = stored.get("data.holdout") if config.data.holdout == "auto" else config.data.holdout
    count, rows = holdout.pick(data, asked)
    why = f"half of its different samples, leaving aside classes of under {holdout.SMALL_CLASS}"
    require(asked in (None, count), f"data.holdout={asked} is more than this data can spare, {count}: {why}")
    return replace(config, data=replace(config.data, holdout=count)), replace(data, held=rows)


def precision(config: Config, stored: dict[str, Any], device: torch.device) -> Any:
    if config.precision != "auto":
        return config.precision
    if "precision" in stored:
        return stored["precision"]
    launchers = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
    if launchers != "no":
        return choose_precision(launchers, device)
    return "fp32" if config.objective.subtracts_passes else choose_precision("auto", device)


def _model(config: Config, form: Form, origins: dict[str, Info]) -> Info:
    objective = config.objective
    teacher = origins.get("teacher")
    start = origins.get("init_from")
    keeps_jumps = bool(start and start.second_time and not SAMPLERS[objective.sampler].is_velocity)
    keeps_null = bool(start and start.null_label and SAMPLERS[objective.sampler].is_velocity and not objective.distils)
    conditional = bool(form.classes or form.cond) or config.data.captions
    require(not objective.scales or conditional, "objective.guidance needs labels or a cond: set data.labels=true")
    distribution = timesteps.build(config.time, "time.", **form.context)
    t_max = latest_time(distribution, teacher.t_max if teacher else None, form.sigma_data)
    return Info(
        objective.sampler,
        form,
        steps=SAMPLERS[objective.sampler].steps,
        t_max=t_max,
        t_min=min(_lowest_time(config, distribution, start), t_max / 2) if len(form.shape) == 3 else 0.0,
        t_refine=config.t_refine,
        guidance=objective.scales,
        null_label=conditional and (objective.learns_null or (config.in_place and keeps_null)),
        second_time=objective.second_time or keeps_jumps,
        other_kinds=objective.other_samplers,
        precision="fp32" if config.precision == "fp32" else "auto",
        source=config.data.source if config.data.source in sources.NAMES else None,
        held_out=0 if config.data.holdout == "auto" else config.data.holdout,
        credit=next((info.credit for info in (start, teacher) if info and info.credit), {}),
    )


def _in_place(info: Info, config: Config, lineage: Lineage) -> Info:
    """Its pipeline decides where sampling starts."""
    t_max = lineage.base.schedule.t_max
    high = timesteps.build(config.time, "time.", **info.form.context).high
    problem = f"this pipeline's first step is at t = {t_max:.4f}, and the run's times end at {high:.4f}"
    require(info.sampler.is_velocity or high >= t_max, problem)
    steps = get_default_steps(info.kind, lineage.base)
    return replace(info, steps=steps, t_max=t_max, t_min=0.0, caption=config.data.caption, lineage=lineage)


def _lowest_time(config: Config, distribution: Distribution, start: Info | None) -> float:
    """Below it, a network of images has seen too few samples, and a solver's calls there would leave grain."""
    share = min(FEW_DRAWS / (config.steps * config.batch), 0.1)
    return min(float(distribution.icdf(share)), start.t_min if start else math.inf)


def _scores(config: Config, data: Dataset, info: Info, resumes: bool) -> EvalSettings:
    asked = config.eval
    every = max(100, config.steps // 10) if isinstance(asked.every, str) else asked.every
    too_few = not asked.data and 0 < len(data) < FEWEST
    no_judge = len(info.form.shape) == 4 and asked.features == "auto"  # of videos
    if (too_few or no_judge) and (asked.every == "auto" or resumes):
        every = 0
    watched = info.sampler.watched_steps if info.sampler.is_velocity else info.steps
    steps = (watched,) if isinstance(asked.steps, str) else asked.steps
    require(steps, "eval.steps must name at least one number of steps")
    statistics = read_statistics(asked.data) if every else None
    kind: Any = features.resolve_name(asked.features, asked.weights, statistics) or features.offline(info.form)
    n = asked.n
    if n == "auto":
        affordable = MONITOR_SHARE * PASSES_A_STEP * config.batch * min(every, config.steps) / sum(steps)
        least = 16 if config.steps < TRIAL else 64
        few = min(2048, max(least, 2 ** int(math.log2(max(1, affordable)))))
        n = {"inception": 50_000, "raw": 2048}.get(kind, few)
    return replace(asked, every=every, steps=steps, features=kind, n=n)


def measured(config: Config, info: Info, device: torch.device, measured_on: torch.device) -> tuple[Config, Cost]:
    """A pipeline's blocks are recomputed if the device could not otherwise hold a few samples."""
    if not isinstance(config.net, PipelineSettings):
        return _with_sharding(config, measure(config, info, measured_on), device)
    asked = config.net.checkpointing
    few = min(FEW_AT_ONCE, math.ceil(config.batch / processes.count()))
    for checkpointing in (False, True) if asked == "auto" else (asked,):
        chosen = replace(config, net=replace(config.net, checkpointing=checkpointing))
        chosen, cost = _with_sharding(chosen, measure(chosen, info, torch.device("meta")), device)
        if all(processes.gather(cost.memory(few) < ROOM * usable_memory(device))):
            break
    return chosen, cost


def _with_sharding(config: Config, cost: Cost, device: torch.device) -> tuple[Config, Cost]:
    """With `shard` chosen, and the cost of one process. It is for a state that leaves no room for a sample."""
    count = processes.count()
    if config.shard == "auto":
        crowded = any(processes.gather(cost.memory(1) > ROOM * usable_memory(device)))
        gains = count > 1 and config.objective.can_shard and cost.sharded(count).fixed_bytes < cost.fixed_bytes
        config = replace(config, shard=crowded and gains)
    if config.shard:
        require(config.objective.can_shard, f"objective.name={config.objective.name} cannot be sharded")
        require(config.batch % count == 0, f"a sharded run needs a batch that its {count} processes share evenly")
    return config, cost.sharded(count) if config.sharded else cost


def fitted_to_device(config: Config, cost: Cost, stored: dict[str, Any], device: torch.device) -> Config:
    """With `micro_batch` and `compile` chosen. A resumed run keeps what it had, where it can."""
    share = math.ceil(config.batch / processes.count())
    if config.micro_batch == "auto":
        earlier = stored.get("micro_batch")
        keeps = earlier and cost.memory(earlier) < usable_memory(device)
        config = replace(config, micro_batch=stored["micro_batch"] if keeps else cost.micro_batch(share, device))
    if config.sharded:  # all must take the same number of passes
        config = replace(config, micro_batch=min(processes.gather(config.micro_batch)))
    if config.compile != "auto":
        return config
    if isinstance(config.net, OwnSettings):  # its blocks may depend on Python values, which a trace would freeze
        return replace(config, compile=False)
    if stored.get("steps") == config.steps and "compile" in stored:
        return replace(config, compile=stored["compile"])
    activations = cost.sample_bytes * share * config.steps
    is_fused = isinstance(config.net, UNetSettings) and config.kernels and kernels.INSTALLED and device.type == "cuda"
    threshold = REPAYS_COMPILING_FUSED if is_fused else REPAYS_COMPILING.get(device.type, math.inf)
    return replace(config, compile=activations > threshold)


def check_memory(config: Config, cost: Cost, device: torch.device) -> None:
    share = math.ceil(config.batch / processes.count())
    held = min(int(config.micro_batch), share)
    fitting = cost.micro_batch(share, device)
    needed = cost.memory(held) / 2**30
    total = usable_memory(device) / 2**30
    advice = f"use micro_batch={fitting}" if held > fitting else "use a smaller network, or shard it over more devices"
    require(needed < 1.2 * total, f"a step needs about {needed:.0f} GiB, and {total:.0f} can be had: {advice}")
