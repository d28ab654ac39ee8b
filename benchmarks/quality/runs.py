"""Training and scoring each row, and the table of their results. What is done already is not done again."""

import json
import math
import statistics
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

import scm
from benchmarks.quality.data import SIDE
from benchmarks.quality.judges import CPU, SAMPLES, Judges
from benchmarks.timing import Contender, race
from scm.config import recipes
from scm.config.schema import flatten
from scm.reporting import pictures
from scm.runtime.files import digest, write_text
from scm.training import loop, pacing
from scm.training.planning.plan import make_plan

ROWS = Path(__file__).with_name("rows.yaml")
QUIET = {"data.size": SIDE, "data.holdout": 0, "eval.every": 0, "preview_every": 0, "compile": False}
SOLVER_STEPS = 16  # of a diffusion model
PACING_TURNS = 60  # so many, since an error in the pace gives a row more time than the others
Overrides = dict[str, Any]
Result = dict[str, Any]


def read_rows(path: Path) -> dict[str, Overrides]:
    return {name: flatten(row) | QUIET for name, row in recipes.read_yaml(path).items()}


def paced(row: Overrides, base: Overrides, home: Path) -> Overrides:
    """`row`, with as many steps as take the time of `base`. All their stages are timed in turns, once."""
    nowhere = {"out": str(home / "unused")}
    stages = [make_plan("demo", overrides | nowhere, CPU).stages() for overrides in (base, row)]
    path = home / f"pace-{digest([[plan.config for plan in plans.values()] for plans in stages])}.json"
    if row != base and not path.exists():
        trainers = [pacing.trial_trainer(plan) for plans in stages for plan in plans.values()]
        field = [Contender("", lambda made=made: made.step(made.config.steps // 2)) for made in trainers]
        timings = race("", field, rounds=PACING_TURNS, memory=False)
        costs = [timing["ratio"] * made.config.steps for timing, made in zip(timings, trainers)]
        write_text(path, json.dumps(sum(costs[: len(stages[0])]) / sum(costs[len(stages[0]) :])))
    factor = 1 if row == base else json.loads(path.read_text())
    return row | {key: round(factor * plan.config.steps) for key, plan in stages[1].items()}


def results(rows: dict[str, Overrides], sources: dict[str, str], seeds: list[int], home: Path) -> Iterator[Result]:
    judges = {data: Judges(source, home / f"{data}-classifier.safetensors") for data, source in sources.items()}
    for data, judge in judges.items():
        yield {"row": "real data", "data": data, "seed": 0, "steps": 0, **judge.distances(judge.real)}
    for seed, data, (name, row) in product(seeds, sources, rows.items()):
        for score in _scores(row | {"data.source": sources[data], "seed": seed}, judges[data], home / data):
            yield {"row": name, "data": data, "seed": seed, **score}


def _scores(overrides: Overrides, judges: Judges, home: Path) -> list[Result]:
    """A run's folder is named by its settings, so rows that come to the same share it."""
    plan = make_plan("demo", overrides | {"out": str(home / "unused")}, CPU)
    out = home / digest(plan.config)
    path = out / "distances.json"
    if not path.exists():
        teacher = {"pretrain.out": str(home / digest(plan.first.config))} if plan.first else {}
        model = scm.load(loop.train("demo", overrides | teacher, out=out))
        scores = []
        for steps in [SOLVER_STEPS] if model.info.sampler.is_velocity else [1, 2]:
            samples = model.sample(SAMPLES, steps)
            pictures.save(pictures.overview(samples[:64], model.info.form), out / f"{steps}-steps.png")
            scores.append({"steps": steps, "run": str(out), **judges.distances(samples)})
        write_text(path, json.dumps(scores))
    return json.loads(path.read_text())


def table(found: list[Result]) -> str:
    """Each cell is the geometric mean over the seeds: the classifier's distance, and then the random network's."""
    names = list(dict.fromkeys(result["data"] for result in found))
    lines = [f"| | steps | {' | '.join(names)} | all | worst seed |", "|---" * (len(names) + 4) + "|"]
    for row, steps in dict.fromkeys((result["row"], result["steps"]) for result in found):
        own = [result for result in found if (result["row"], result["steps"]) == (row, steps)]
        groups = [[result for result in own if result["data"] == name] for name in names]
        worst = [max(_spread(group, judge) for group in groups) for judge in ("classifier", "random")]
        cells = [f"{_mean(group, 'classifier'):.3g} / {_mean(group, 'random'):.3g}" for group in (*groups, own)]
        lines.append(f"| {row} | {steps or ''} | {' | '.join(cells)} | {worst[0]:.2f} / {worst[1]:.2f} |")
    return "\n".join(lines)


def _mean(found: list[Result], judge: str) -> float:
    return math.exp(statistics.fmean(math.log(result[judge]) for result in found))


def _spread(found: list[Result], judge: str) -> float:
    """The worst seed over the median."""
    values = [result[judge] for result in found]
    return max(values) / statistics.median(values)
