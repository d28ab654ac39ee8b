"""Watching a run: log lines, previews, scores, snapshots, and its best model."""

import math
import time
from typing import Any

import numpy as np
import torch
from torch import Tensor

from scm.config.schema import flatten
from scm.data import conds
from scm.errors import Diverged
from scm.evaluation.words import describe_published, summary
from scm.models import standing
from scm.models.model import Model
from scm.models.standing import Score
from scm.optimizing.averages import SECOND_EVERY
from scm.pipelines.text import Prompts
from scm.reporting import pictures, plots
from scm.runtime import processes
from scm.runtime.console import say
from scm.runtime.hardware import wait_for
from scm.runtime.randomness import in_seeded_order
from scm.training import card, sharding
from scm.training.best import Best
from scm.training.folder import RunFolder
from scm.training.planning.plan import Plan
from scm.training.published_fid import add_published_fid
from scm.training.step import Trainer

PATIENCE = 20  # non-finite steps in a row that stop a run
UNLOGGED = "steps", "protocol", "real"  # of a score


def due(step: int, every: Any, last: int) -> bool:
    return bool(every) and (step % every == 0 or step == last)


class Monitor:
    def __init__(self, plan: Plan, trainer: Trainer, folder: RunFolder, start: int, seconds: float) -> None:
        self.plan = plan
        self.config = plan.config
        self.trainer = trainer
        self.folder = folder
        self.first = processes.rank() == 0
        self.history = folder.lines("scores")
        self.note = ""
        self.seconds = seconds  # of training, without scores and checkpoints
        self.clock = time.perf_counter()
        self.logged = (start, seconds)
        self.sampling: dict[str, Any] = {"seed": plan.config.seed, "guidance": plan.config.eval.guidance}
        self.grid: Tensor | None = None
        self.snapshot_every = 0
        if trainer.second:
            self.snapshot_every = SECOND_EVERY * math.ceil(self.config.steps / self.config.ema.snapshots / SECOND_EVERY)
        self.best = Best(plan, folder, lambda model: self.measure(model, int(self.config.eval.steps[-1])))

    def resume_clock(self) -> None:
        self.clock = time.perf_counter()

    def stop_clock(self) -> None:
        wait_for(self.trainer.device)
        self.seconds += time.perf_counter() - self.clock
        self.resume_clock()

    def after(self, step: int) -> None:
        """Do what is due once `step` steps are done."""
        config = self.config
        log = due(step, config.log_every, config.steps)
        score = due(step, config.eval.every, config.steps)
        preview = due(step, config.preview_every, config.steps)
        snapshot = due(step, self.snapshot_every, config.steps)
        if log or score or preview or snapshot or due(step, PATIENCE, config.steps):
            self.check(step)
        if not (log or score or preview or snapshot):
            return
        self.stop_clock()
        if snapshot:
            averages = {profile: sharding.on_first(weights) for profile, weights in self.trainer.averages(step).items()}
            if self.first:
                self.folder.snapshots.add(step, averages, config.ema.snapshots)
        scores = self.score(step) if score else []
        if preview:
            self.preview(step, scored=score)
        if config.log_every and (log or score):
            self.log(step, scores)
        self.resume_clock()

    def check(self, step: int) -> None:
        streak = int(self.trainer.tally.skipped_in_a_row)
        if streak >= PATIENCE or (step == self.config.steps and streak > step // 3):
            raise Diverged(
                f"training diverged: steps {step - streak + 1} to {step} were all skipped, as"
                f" {self.trainer.tally.at_fault()}. Try a lower lr, a longer objective.warmup, precision=fp32,"
                " or keeping t out of that band with time.min_t or time.max_t"
            )

    def log(self, step: int, scores: list[Score]) -> None:
        speed = (step - self.logged[0]) * self.config.batch / (self.seconds - self.logged[1])
        self.logged = step, self.seconds
        line = {"step": step, **self.trainer.tally.read(), "lr": self.trainer.rate(step - 1)}
        line |= {"images_per_s": speed, "seconds": self.seconds}
        if self.config.precision == "fp16":
            line["loss_scale"] = float(self.trainer.loss_scale)
        for score in scores:
            line |= {f"{key}_{score['steps']}": x for key, x in score.items() if key not in UNLOGGED}
        distance = self.history and self.history[-1]["scores"][-1]["fd"]
        self.note = f"{speed:,.1f} images/s" + (f", distance {distance:.4g}" if distance else "")
        if self.first:
            self.folder.append("metrics", line)
        self.trainer.accelerator.log({key: x for key, x in flatten(line).items() if x is not None}, step=step)

    def measure(self, model: Model, steps: int, watch: Any = None) -> Score:
        assert self.plan.scorer
        return self.plan.scorer.score(model, int(self.config.eval.n), steps, **self.sampling, watch=watch)

    def score(self, step: int) -> list[Score]:
        model = self.trainer.model()
        scores = []
        seen = []

        def watch(rows: range, samples: Tensor) -> None:
            if rows.start < self.grid_size():
                seen.append(samples.cpu())

        for steps in self.config.eval.steps if step else self.starting_steps():
            seen.clear()
            scores.append(self.measure(model, int(steps), watch))
        self.grid = torch.cat(seen)[: self.grid_size()] if processes.count() == 1 else None
        if step and self.best.offer(model, step, scores[-1], self.start_score(scores[-1])) and self.first:
            card.write(self.folder.best, self.plan, step, scores, self.grid)
        self.history.append({"step": step, "seconds": self.seconds, "scores": scores})
        if self.first:
            self.folder.append("scores", self.history[-1])
        return scores

    def starting_steps(self) -> Any:
        """An untrained solver returns the prior, whose mean and spread are the data's: all that `raw` features see."""
        blind = not self.config.init_from and self.plan.info.sampler.is_velocity and self.config.eval.features == "raw"
        return (1,) if blind else self.config.eval.steps

    def start_score(self, like: Score) -> Score | None:
        if not self.history or self.history[0]["step"]:
            return None
        start = self.history[0]["scores"][-1]
        expected = like["protocol"] | {"steps": len(self.trainer.averaged.times(int(self.starting_steps()[-1])))}
        return start if start["protocol"] == expected else None

    def grid_size(self) -> int:
        if self.plan.info.lineage and self.plan.info.form.mean:  # a pipeline's latents, each of which takes long
            return 16
        return 64 if len(self.plan.info.form.shape) == 3 else 2048

    def preview(self, step: int, scored: bool) -> None:
        """From fixed noise: the first samples of a score, which are reused if one was just made."""
        model: Model = self.trainer.model()
        if not scored or self.grid is None:
            self.grid = model.sample(self.grid_size(), int(self.config.eval.steps[-1]), **self.sampling)
        if self.first:
            annotations = self.beside(model, len(self.grid))
            picture = pictures.overview(self.grid, model.info.form, **annotations)
            path = self.folder.path / "samples" / f"{step:07d}.png"
            pictures.save(picture, path)
            if "captions" in annotations:
                pictures.save_captions(annotations["captions"], path)
            self.track(np.asarray(picture.convert("RGB")), step)

    def track(self, picture: np.ndarray, step: int) -> None:
        """accelerate's trackers take pictures in three forms, and some take none."""
        for tracker in self.trainer.accelerator.trackers:
            if tracker.name == "tensorboard":
                tracker.log_images({"samples": picture}, step, dataformats="HWC")
            elif tracker.name in ("wandb", "swanlab"):
                tracker.log_images({"samples": [picture]}, step)
            elif tracker.name in ("aim", "clearml"):
                tracker.log_images({"samples": picture}, step)

    def beside(self, model: Model, n: int) -> dict[str, Any]:
        """What a preview shows with its samples: their prompts, real samples with their conds, or their pictures."""
        form = model.info.form
        table = model.table(n, self.config.seed)
        if isinstance(table, Prompts):
            return {"captions": table.written()}
        if plots.suits(form):
            rows = in_seeded_order(np.arange(len(self.plan.data)), n, self.config.seed)
            return {"real": self.plan.data.samples(rows)}
        return {"conds": table.own(slice(None))} if table and conds.fold(form) else {}

    def last_scores(self) -> list[Score]:
        scores = self.history[-1]["scores"] if self.history and self.history[-1]["step"] == self.config.steps else []
        return add_published_fid(scores, self.folder, self.plan.info)

    def write_card(self) -> None:
        card.write(self.folder.model, self.plan, self.config.steps, self.last_scores(), self.grid)

    def conclude(self) -> None:
        """Say how the run ended."""
        steps = self.config.steps
        scores = self.last_scores()
        if skipped := int(self.trainer.tally.skipped):
            say(f"{skipped} of {steps} steps were skipped, since they were not finite.")
        if not scores:
            return
        features = scores[0]["protocol"]["features"]
        say(f"{'; '.join(map(summary, scores))} (features {features}, {self.config.eval.n} samples)")
        for line in describe_published(scores):
            say(line)
        if why := standing.meant(self.folder.path).why:
            say(f"Warning: {why}")
