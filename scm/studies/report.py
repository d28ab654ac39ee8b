"""A study's report: one page, with its table and its figures as files beside it."""

import math
import os
import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

import torch

from scm import timesteps, trigflow
from scm.data.feed import Feed
from scm.evaluation.words import protocol_line
from scm.models.model import Model
from scm.objectives.objective import norms
from scm.reporting import pages
from scm.reporting.pages import Plot, axes_with
from scm.reporting.privacy import number_duplicates, remove_directories, shorten_nested_paths, shorten_path
from scm.runtime.console import counted
from scm.runtime.files import write_text
from scm.runtime.hardware import best_device
from scm.runtime.randomness import Draws
from scm.studies import results, scales, tables
from scm.studies.results import Arm
from scm.studies.study import Study
from scm.tangent import kernels
from scm.tangent.proof import jvp
from scm.timesteps.compare import density_curves
from scm.training.planning import cost
from scm.training.planning.plan import Plan
from scm.training.tally import BANDS

Points = list[tuple[float, float]]
CAPTION = (
    "Means over {}, with 95% intervals. A difference is from the first row, seed by seed, and is bold if its interval"
    " excludes zero. The first run's protocol: {}."
)


def write(study: Study, plans: dict[str, Plan]) -> Path:
    names = dict(zip(study.variants, number_duplicates(map(remove_directories, study.variants))))
    plans = {names[variant]: plan for variant, plan in plans.items()}
    arms = {
        names[variant]: [_remove_private_paths(arm, names[variant]) for arm in group]
        for variant, group in results.collect(study).items()
    }
    write_text(study.path / "results.csv", results.table(arms))
    finished = [arm for group in arms.values() for arm in group if not arm.problem]
    shown = [
        next(arm for arm in finished if arm.variant == name) for name in dict.fromkeys(a.variant for a in finished)
    ]
    protocols = list(dict.fromkeys(protocol_line(arm.history[-1]["scores"][-1]) for arm in shown))
    found = tables.of(arms, scales.of(arms, plans))
    caption = CAPTION.format(counted(len(study.settings.seeds), "seed"), "; ".join(protocols[:1]))
    write_text(study.path / "results.md", tables.markdown(found, caption))
    write_text(study.path / "results.tex", tables.latex(found, caption))
    plots = _plots(study, plans, arms)
    for name, plot in plots.items():
        plot.save(study.path / f"{name}.pdf")
    page = pages.render(
        "study.html",
        name=study.name,
        recipe=shorten_path(study.settings.recipe).rpartition("/")[2],
        seeds=study.settings.seeds,
        settings=shorten_nested_paths([("all", study.common)])
        + [(names[variant], shorten_nested_paths(changes)) for variant, changes in study.variants.items()],
        tables=found,
        protocols=protocols,
        diverged=[arm for group in arms.values() for arm in group if arm.problem],
        plots=plots.values(),
        grids={f"{arm.variant}, seed {arm.seed}": grid for arm in shown if (grid := pages.grid_of(arm.folder.model))},
    )
    write_text(study.path / "report.html", page)
    return study.path / "report.html"


def _remove_private_paths(arm: Arm, public_name: str) -> Arm:
    """A grid variant's directory name can hold a percent-encoded path."""
    problem = arm.problem and remove_directories(unquote(arm.problem.replace(f"{arm.folder.path}{os.sep}", "")))
    return replace(arm, variant=public_name, problem=problem)


def _averaged(points: Iterable[tuple[float, float | None]]) -> Points:
    values: dict[float, list[float]] = defaultdict(list)
    for x, y in points:
        if y is not None:
            values[x].append(y)
    return [(x, statistics.fmean(values[x])) for x in sorted(values)]


def _plots(study: Study, plans: dict[str, Plan], arms: dict[str, list[Arm]]) -> dict[str, Plot]:
    """By the names of their files."""
    scores = {}
    sizes = {}
    for variant, group in arms.items():
        lines = [line for arm in group for line in arm.history]
        scores[variant] = _averaged((line["step"], line["scores"][-1]["fd"]) for line in lines)
        logs = [arm.folder.lines("metrics") for arm in group]
        late = [line for log in logs for line in log[len(log) // 2 :]]
        bands = (pair for line in late for pair in enumerate(line["g_by_band"].values()))
        sizes[variant] = _averaged(((band + 0.5) * math.pi / 2 / BANDS, size) for band, size in bands)
    densities = {
        variant: timesteps.build(plan.config.time, **plan.info.form.context) for variant, plan in plans.items()
    }
    distances = axes_with(scores, "step", "Frechet distance", log=True)
    plots = {
        "distance": Plot("The distance during training, as a mean over seeds", distances),
        "densities": Plot("The densities of t", axes_with(density_curves(densities, "t"), "t", "density")),
        "g": Plot("The raw ||g|| against t, in the second half of training", axes_with(sizes, "t", "||g||", log=True)),
    }
    if "tangent" in study.settings.plots:
        parts = {name: _tangent_parts(model, plans[name]) for name, model in _starts(arms, plans).items()}
        for index, (part, formula) in enumerate({"x": "dF/dx dx/dt", "t": "dF/dt"}.items()):
            curves = {name: both[index] for name, both in parts.items()}
            title = f"The tangent's part from {part}, in each model that training starts from"
            plots[f"tangent-{part}"] = Plot(title, axes_with(curves, "t", f"||sin t sd {formula}||", log=True))
    if "arithmetic" in study.settings.plots:
        flops = {name: cost.measure(p.config, p.info, torch.device("meta")).flops for name, p in plans.items()}
        spent = {name: flops[name] * plans[name].config.batch / 1e12 for name in plans}
        curves = {name: [(step * spent[name], fd) for step, fd in scores[name] if step] for name in plans}
        axes = axes_with(curves, "TFLOP of training", "Frechet distance", log=True)
        axes.set_xscale("log")
        plots["arithmetic"] = Plot("The distance against arithmetic", axes)
    return plots


def _starts(arms: dict[str, list[Arm]], plans: dict[str, Plan]) -> dict[str, Model]:
    """Each shared teacher, under its first variant's name. With no such teacher, the variant's own model."""
    homes = {v: Path(p.first.config.out) if p.first else arms[v][0].folder.path for v, p in plans.items()}
    names: dict[Path, str] = {}
    for variant, home in homes.items():
        if (home / "model").exists():
            names.setdefault(home / "model", variant)
    return {variant: Model.open(model, plans[variant].config.net.name) for model, variant in names.items()}


@torch.no_grad()
def _tangent_parts(model: Model, plan: Plan) -> tuple[Points, Points]:
    """The two terms of sin t sd dF/dt along the model's own ODE, as mean norms at each t."""
    device = best_device()
    draws = Draws(0, 0, 16)
    sd = model.sd
    x0, cond = Feed(plan.data, 0, False, device)(draws)
    cond = model.conditioning.blank(len(x0), device) | cond
    net = model.to(device).net
    z = sd * draws.normal("z", x0)
    from_x = []
    from_t = []
    for time in [*torch.linspace(0.05, 1.5, 9).tolist(), 1.55, model.info.t_max]:
        t = x0.new_full((len(x0),), time)
        x_t, _ = trigflow.diffuse(x0, z, t)
        x = x_t / sd
        with kernels.allowed(False):  # too little work to repay their trials
            F, along_t = jvp(net, x, t, torch.zeros_like(x), torch.ones_like(t), cond)
            _, along_x = jvp(net, x, t, F, torch.zeros_like(t), cond)
        from_x.append((time, math.sin(time) * sd * float(norms(along_x).mean())))
        from_t.append((time, math.sin(time) * sd * float(norms(along_t).mean())))
    return from_x, from_t
