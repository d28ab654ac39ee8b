"""The training loop."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from scm import trigflow
from scm.config import recipes
from scm.config.schema import flatten, section
from scm.errors import Diverged, Interrupted, NothingGained, UserError, explained, require
from scm.models import loading, standing
from scm.models.model import Model
from scm.runtime import processes
from scm.runtime.console import progress, say
from scm.runtime.files import weights_digest
from scm.runtime.hardware import release_memory
from scm.runtime.settings import plain
from scm.tangent import kernels
from scm.training import checkpoints, reviewing, sharding
from scm.training.best import announce_tuned_times
from scm.training.folder import RunFolder
from scm.training.monitor import Monitor
from scm.training.pacing import paced_plan
from scm.training.planning import origins
from scm.training.planning.plan import Plan
from scm.training.planning.resolving import TRIAL
from scm.training.step import Trainer, accelerator_for

SAVE_INTERVAL = 60.0  # seconds at least, between `auto` checkpoints
SAVE_SHARE = 0.01  # of the time at most


def train(recipe: str | Path = "demo", overrides: Mapping[str, Any] | None = None, **top: Any) -> Path:
    """Train a recipe or resume a run, and return the run's folder. Overrides have dotted keys, or are nested."""
    given = flatten({**(overrides or {}), **top})
    given = {key: str(value) if isinstance(value, Path) else value for key, value in given.items()}
    source = os.path.join(os.curdir, recipe) if isinstance(recipe, Path) and recipe.is_dir() else str(recipe)
    for message in processes.describe_overridden_options():
        say(message)
    plan = paced_plan(source, given, processes.accelerator().device)
    folder = run(plan, reviewing.write_page)
    _judge(plan, lenient=plan.config.steps < TRIAL)
    return folder


def _judge(plan: Plan, lenient: bool) -> None:
    folder = RunFolder(plan.config.out)
    if plan.config.eval.every and (why := standing.shortfall(folder.path, lenient)):
        advice = "Try a lower lr, or more steps if it was still improving"
        raise NothingGained(f"{folder.path} ends with no model better than its start: {why}. {advice}")


def run(plan: Plan, page: Callable[[Plan], None] | None = None, tracked_in: Path | None = None) -> Path:
    """`page` is written once the trainer has gone. `tracked_in` is the run whose folder has this one's trackers."""
    folder = RunFolder(plan.config.out)
    if _advance(plan, folder, _accelerator(plan, tracked_in or folder.path)) and page and plan.scorer:
        page(plan)
    processes.gather(None)
    return folder.path


def _advance(plan: Plan, folder: RunFolder, accelerator: Any) -> bool:
    """False if there was nothing to do."""
    config = plan.config
    first = processes.rank() == 0
    with folder.locked() if first else nullcontext():
        folder.check_same(config, plan.record, plan.idle)  # again: another run may have come and gone
        stored, _ = folder.stored()
        saved = checkpoints.load(folder.checkpoints)
        start = saved.step if saved else 0
        agreed = len(set(processes.gather(start))) == 1
        require(agreed, f"the processes see different checkpoints: {folder.path} must be on a shared disk")
        advice = f"choose another out=, with init_from={folder.path} to go on from it"
        require(saved or not stored, f"{folder.path} has a model and no checkpoints to resume from: {advice}")
        require(start <= config.steps, f"{folder.path} is at step {start}, past steps={config.steps}")
        rescores = bool(saved) and _scored_otherwise(plan, stored)
        if start == config.steps and folder.model.exists() and not rescores:
            say(f"{folder.path} is finished; give more steps= to go on.")
            return False
        if saved:
            load_origins(plan, resuming=True)
        with _saving(folder):
            if first:
                _begin(plan, folder, start)
            processes.gather(None)
            if not saved:
                load_origins(plan, resuming=False)
            trainer = Trainer(plan, accelerator)
            seconds = saved.seconds if saved else 0.0
            if saved:
                trainer.restore(saved, _models_around(plan, folder))
            del saved
            monitor = Monitor(plan, trainer, folder, start, seconds)
            if start < config.steps:
                _train(plan, trainer, monitor, start)
            else:
                _complete(monitor, rescores)
            if first:
                monitor.conclude()
            processes.gather(None)
    return True


def _models_around(plan: Plan, folder: RunFolder) -> Iterator[Path]:
    """The folders of the models that may hold a resumed run's frozen weights."""
    for run in folder.path, origins.home(plan.config), plan.config.init_from:
        if run:
            yield from (Path(run, name).expanduser() for name in ("model", "best", ""))


def _scored_otherwise(plan: Plan, stored: dict[str, Any]) -> bool:
    now, before = (section(values, "eval") for values in (flatten(plain(plan.config)), stored))
    changed = any(before.get(key, value) != value for key, value in now.items() if key != "every")
    return bool(plan.scorer) and (changed or not before["every"])


def _begin(plan: Plan, folder: RunFolder, start: int) -> None:
    if start:
        plan.record["saved"] = start
        if folder.record()["digests"]["data"] != plan.record["digests"]["data"]:
            say("This run began under a release that read its data otherwise, so it goes on with unverified data.")
        if start < plan.config.steps:
            announce_tuned_times(folder.model)
    elif folder.is_run() and folder.has_results():
        again = folder.record().get("saved") == 0 and folder.settings() == flatten(plain(plan.config))
        if not again or folder.changes(plan.config, plan.record):
            say(f"What an earlier run left in {folder.path} is now in {folder.set_aside()}")
    folder.write(plan.config, plan.record)
    folder.rewind(start)


def _complete(monitor: Monitor, rescores: bool) -> None:
    """A finished run may lack its model, or its scores under new settings."""
    folder = monitor.folder
    if rescores:
        say(f"{folder.path} is finished, and is scored under the new settings.")
        with kernels.allowed(monitor.config.kernels):
            monitor.score(monitor.config.steps)
    if not processes.gather(folder.model.exists())[0]:
        sharding.save(monitor.trainer.model(), folder.model)
        say(f"Saved {folder.model} again, from the last checkpoint")
    if monitor.first:
        monitor.write_card()


def _accelerator(plan: Plan, home: Path) -> Any:
    from accelerate.tracking import get_available_trackers

    available = [str(tracker) for tracker in get_available_trackers()] if plan.config.trackers else []
    for tracker in plan.config.trackers:
        require(tracker in available, f"the tracker '{tracker}' is unknown or not installed; there are {available}")
    trackers = list(plan.config.trackers) or None
    return accelerator_for(plan.config, log_with=trackers, project_dir=home / "trackers")


def load_origins(plan: Plan, resuming: bool) -> None:
    """Train the recipe that comes first, if it is still needed, and load what is not yet loaded."""
    sources = origins.sources(plan.config)
    roles = [role for role in sources if role not in plan.models and (role == "teacher" or not resuming)]
    if staged := [role for role in roles if recipes.is_recipe(sources[role])]:
        model = _first_stage(plan, resuming)
        plan.models |= dict.fromkeys(staged, model)
        plan.record["digests"] |= origins.digests(dict.fromkeys(staged, model))
    plan.models |= origins.load_models(plan.config, {role: sources[role] for role in roles if role not in plan.models})


def _first_stage(plan: Plan, resuming: bool) -> Model:
    """A resumed run takes the very teacher that it has had."""
    home = RunFolder(origins.home(plan.config))
    trust = plan.config.trust_code or plan.config.net.name
    if resuming:
        known = plan.record["digests"].get("teacher")
        for folder in home.model, home.best:
            if (folder / "config.json").exists():
                model = Model.open(folder, trust)
                if known in (None, weights_digest(model.net.state_dict())):
                    return model
        advice = "restore it to resume, or choose another out="
        raise UserError(f"{home.path} no longer holds the teacher that {plan.config.out} has learned from: {advice}")
    assert plan.first
    if not all(processes.gather(home.is_finished(plan.first.config.steps))):  # else no lock: runs may share it
        top = Path(plan.config.out).expanduser()
        run(plan.first, reviewing.write_logs_page, top if home.path.is_relative_to(top) else None)
        plan.first.shed()
        release_memory()
    if plan.first.config.steps >= TRIAL:
        _judge(plan.first, lenient=True)
    return loading.load(home.path, "cpu", trust)


def _train(plan: Plan, trainer: Trainer, monitor: Monitor, start: int) -> None:
    config = plan.config
    accelerator = trainer.accelerator
    folder = monitor.folder
    say(
        f"{'Resuming' if start else 'Training'} {folder.path}: {config.objective.name},"
        f" {plan.cost.parameters:,} parameters, {config.precision} on"
        f" {processes.count()} x {trainer.device.type}{', sharded' * trainer.sharded},"
        f" steps {start + 1:,} to {config.steps:,}"
    )
    say("\n".join(plan.data.description()))
    if plan.info.t_max < trigflow.max_time(plan.info.form.sigma_data):
        say(f"Training and sampling end at t = {plan.info.t_max:.4f}, where the teacher's times or the run's own do.")
    with explained("cannot start the trackers"):
        accelerator.init_trackers(plan.name, {key: str(value) for key, value in flatten(plain(config)).items()})
    next_save = time.monotonic() + SAVE_INTERVAL
    with ExitStack() as stack:
        stack.callback(lambda: [tracker.finish() for tracker in accelerator.trackers])
        stack.enter_context(kernels.allowed(config.kernels))
        trainer.prepare(start)
        signals = stack.enter_context(_deferred_signals())
        if plan.scorer and not start:
            monitor.score(0)
        advance = stack.enter_context(progress(plan.name, config.steps, start))
        monitor.resume_clock()
        for step in range(start + 1, config.steps + 1):
            trainer.step(step - 1)
            monitor.after(step)
            advance(1, monitor.note)
            every = config.checkpoint_every
            due = time.monotonic() > next_save if isinstance(every, str) else every and step % every == 0
            stops, dues = zip(*processes.gather((max(signals, default=0), due)))
            last = step == config.steps
            if last or any(stops) or (any(dues) and not trainer.tally.skipped_in_a_row):
                monitor.stop_clock()
                began = time.monotonic()
                _save(trainer, monitor, step, last)
                next_save = time.monotonic() + max(SAVE_INTERVAL, (time.monotonic() - began) / SAVE_SHARE)
                monitor.resume_clock()
            if any(stops):
                raise Interrupted(f"Saved step {step} of {folder.path}; the same command resumes it.", max(stops))
    say(f"Saved {folder.model}")


def _save(trainer: Trainer, monitor: Monitor, step: int, last: bool) -> None:
    """The checkpoint comes last: whatever is there at its step is then complete."""
    folder = monitor.folder
    plan = monitor.plan
    sharding.save(trainer.model(), folder.model)
    if monitor.first:
        folder.checkpoints.mkdir(exist_ok=True)
        if last:
            monitor.write_card()
        folder.sync()
        folder.write(plan.config, plan.record)  # with its teacher's hash, before there is anything to resume
    frozen = trainer.frozen.unchanged() if monitor.first or trainer.sharded else {}
    checkpoints.save(folder.checkpoints, step, monitor.seconds, trainer.state(omitted=frozen), frozen)
    if monitor.first:
        plan.record["saved"] = step
        folder.write(plan.config, plan.record)
    processes.gather(None)


@contextmanager
def _saving(folder: RunFolder) -> Iterator[None]:
    """Say what is left of the run when it diverges or the disk fails."""
    try:
        yield
    except (OSError, SafetensorError, Diverged) as error:
        newest = checkpoints.newest_first(folder.checkpoints)
        kept = f"The last good checkpoint, {newest[0]}, is kept" if newest else "There is no checkpoint yet"
        if isinstance(error, NothingGained):
            raise
        if isinstance(error, Diverged):
            raise Diverged(str(error) if "checkpoint" in str(error) else f"{error}. {kept}") from error
        raise UserError(f"cannot write to {folder.path}: {error}. {kept}; the same command resumes") from error


@contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Collect Ctrl-C and SIGTERM, so that the step in hand is finished and saved first."""
    received: list[int] = []
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, lambda number, _: received.append(number)) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
