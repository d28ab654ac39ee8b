"""Running a study: its teachers first, then each arm as an ordinary run."""

import multiprocessing
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import torch

from scm.config import recipes
from scm.config.schema import to_config
from scm.errors import Diverged, UserError, require
from scm.runtime import hardware, processes
from scm.runtime.console import say
from scm.runtime.files import write_text
from scm.studies import report, reuse
from scm.studies.equal_time import equal_steps
from scm.studies.results import DIVERGED
from scm.studies.study import RESERVED, Study, folder_name
from scm.training import checkpoints, loop
from scm.training.folder import RunFolder
from scm.training.planning import effects, origins
from scm.training.planning.plan import Plan, make_plan

Overrides = dict[str, Any]
Job = tuple[str, Overrides, bool]  # a recipe, its overrides, and whether to train its teacher alone


def run(study: Study) -> Path:
    """Train what is not yet trained, and return the report's path."""
    require("WORLD_SIZE" not in os.environ, "scm ablate starts its own process for each GPU: run it with no launcher")
    require(not RunFolder(study.path).settings_file.exists(), f"{study.path} holds a run: choose another out=")
    foreign = not (study.path / ".lock").exists() and (study.path.is_file() or any(study.path.glob("[!.]*")))
    require(not foreign, f"{study.path} is not empty, and is no study: choose another out=")
    recipe = study.settings.recipe
    seeds = study.settings.seeds
    overrides, plans = _planned(study)
    homes = {Path(plan.first.config.out): plan.first for plan in reversed(plans.values()) if plan.first}
    arms = {
        study.arm(v, seed): replace(plan, config=replace(plan.config, seed=seed))
        for seed in seeds
        for v, plan in plans.items()
    }
    for home, plan in (homes | arms).items():
        reuse.check(RunFolder(home), plan)
    hardware.release_memory()  # the first worker shares this process's GPU
    with RunFolder(study.path).locked(), _workers(study) as each:
        for home, plan in homes.items():
            reuse.clear_if_stale(RunFolder(home), plan, plan.config.steps)
        teachers = {values.get("pretrain.out"): values for values in reversed(overrides.values())}
        each([(recipe, values, True) for out, values in teachers.items() if out])
        if study.settings.equal_time:
            for variant, steps in equal_steps(study, overrides, plans).items():
                overrides[variant]["steps"] = steps
            hardware.release_memory()
        jobs = []
        for seed, variant in product(seeds, overrides):
            home = study.arm(variant, seed)
            steps = overrides[variant]["steps"] if study.settings.equal_time else plans[variant].config.steps
            reuse.clear_if_stale(RunFolder(home), arms[home], steps)
            jobs.append((recipe, overrides[variant] | {"seed": seed, "out": str(home)}, False))
        each(jobs)
        return report.write(study, plans)


def _planned(study: Study) -> tuple[dict[str, Overrides], dict[str, Plan]]:
    """Each variant's overrides and plan, as if nothing were stored. Whatever is wrong shows here, before training."""
    recipe = study.settings.recipe
    seed = study.settings.seeds[0]
    device = processes.accelerator().device
    overrides = {}
    plans = {}
    teachers = dict[str, str]()
    shared = dict[str, Any]()
    nowhere = study.path / ".planned"
    for variant, changes in study.variants.items():
        values = recipes.overlay({"eval.steps": [1, 2]} | shared | study.common, changes, shared=True)
        values |= {"seed": seed, "out": str(nowhere)}
        try:
            config = to_config(recipes.overlay(recipes.read(recipe), values))
            require(not config.minutes, "a study goes by steps, and not by minutes: see equal_time")
            values["eval.every"] = config.eval.every or 10**9  # a study needs the last score at least
            values.setdefault("ema.snapshots", 0)  # each of its many runs would take its share of the disk
            if origins.recipe_among(config):
                values = {"pretrain.seed": seed} | values | {"pretrain.out": str(nowhere / "teacher")}
            plan = make_plan(recipe, values, device, excused=values.keys() - changes.keys())
        except UserError as error:
            raise UserError(f"variant '{variant}': {error}") from error
        if plan.first:
            home = teachers.setdefault(reuse.identity(plan.first), str(study.path / RESERVED[0] / folder_name(variant)))
            values["pretrain.out"] = home
            plan.first.config = replace(plan.first.config, out=home)
        shared.setdefault("eval.n", plan.config.eval.n)  # a distance depends on the number of samples
        plan.shed()
        overrides[variant] = values
        plans[variant] = plan
    for key in study.common:
        users = [plans[variant] for variant, values in overrides.items() if key in values]
        require(users, f"{key} has no effect, since every variant's objective, network or times lack it: leave it out")
        if all(key in plan.idle for plan in users):
            raise UserError(effects.refusal(key, users[0].idle[key][1]))
    return overrides, plans


def _train(job: Job) -> None:
    recipe, overrides, teacher_only = job
    teacher = overrides.get("pretrain.out")
    arm = overrides["out"]
    folder = Path(teacher or arm) if teacher_only else Path(arm)
    if teacher and (Path(teacher) / DIVERGED).exists() and not teacher_only:
        folder.mkdir(parents=True, exist_ok=True)
        write_text(folder / DIVERGED, f"its teacher: {(Path(teacher) / DIVERGED).read_text(encoding='utf-8')}")
    if (folder / DIVERGED).exists():
        return
    hardware.release_memory()  # of the run before
    plan = make_plan(recipe, overrides, processes.accelerator().device, excused=overrides)
    plan = plan.first if teacher_only and plan.first else plan
    if RunFolder(folder).is_finished(plan.config.steps) and not checkpoints.newest_first(folder / "checkpoints"):
        return
    try:
        loop.run(plan)
    except Diverged as error:
        say(f"{folder}: {error}")
        write_text(folder / DIVERGED, f"{error}\n")


@contextmanager
def _workers(study: Study) -> Iterator[Callable[[list[Job]], object]]:
    gpus = torch.cuda.device_count()
    count = max(1, gpus) if isinstance(study.settings.workers, str) else study.settings.workers
    if count == 1:
        yield lambda jobs: list(map(_train, jobs))
        return
    context = multiprocessing.get_context("spawn")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus)))).split(",")
    devices = context.SimpleQueue()
    threads = max(1, torch.get_num_threads() // count)
    for worker in range(count):
        devices.put(visible[worker % max(1, gpus)])
    with ProcessPoolExecutor(count, context, _start_worker, (devices, threads)) as pool:
        try:
            yield lambda jobs: list(pool.map(_train, jobs))
        except BaseException:
            pool.shutdown(wait=False, cancel_futures=True)
            for worker_process in multiprocessing.active_children():
                worker_process.terminate()  # a run saves on this signal
            raise


def _start_worker(devices: Any, threads: int) -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = devices.get()
    os.environ["TTY_COMPATIBLE"] = "0"  # or the bars would collide
    hardware.tune_process()
    torch.set_num_threads(threads)
