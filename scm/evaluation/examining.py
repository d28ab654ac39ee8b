"""All that is measured of a model: its scores, its teacher's, and a look at some samples of each."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from scm.errors import require
from scm.evaluation import features as networks
from scm.evaluation.inspection import Inspector, Look
from scm.evaluation.reference_statistics import check_statistics_output, has_real_samples, read_statistics
from scm.evaluation.references import (
    conditioned,
    get_sample_form,
    load_scoring_data,
    make_empty_dataset,
    reference_data,
)
from scm.evaluation.scores import Scorer, check_sample_count
from scm.evaluation.training_data import TrainingData, find_training_data
from scm.models.info import Info
from scm.models.model import Model
from scm.models.standing import Score
from scm.runtime import processes
from scm.runtime.console import say
from scm.runtime.files import cache_folder, digest, write_text
from scm.runtime.settings import plain

CONDITIONS = "label", "prompt", "cond"


@dataclass
class Findings:
    scores: list[Score]
    inspector: Inspector
    looks: list[Look]  # one for each score
    teachers_look: Look | None


def evaluate(
    model: Model,
    data: str | None = None,
    *,
    steps: Sequence[int] | None = None,
    n: int = 50_000,
    features: str | None = None,
    weights: str | None = None,
    metrics: Sequence[str] = ("fd",),
    teacher: Model | None = None,
    trained_on: str | None = None,
    reference_count: int | None = None,
    statistics_path: str | Path | None = None,
    **options: Any,
) -> list[Score]:
    """A score for each number of steps. `fd` is null if any sample was not finite.

    Copies are searched for in `trained_on`, the model's built-in data or `data`, whichever is its training data.
    `data` may be a statistics file; samples are then not inspected. `reference_count` limits the real samples that are
    embedded, and their statistics are written to `statistics_path`.
    """
    model = model.for_solver(options.get("solver"))
    form = model.info.form
    if not steps:
        steps = [model.info.steps] if model.info.sampler.is_velocity else range(1, model.info.steps + 1)
    for count in steps:
        model.times(count)
    model.guided(options.get("guidance"))
    if teacher:
        _check_teacher(model, teacher)
    folder = str(options.pop("cond")) if isinstance(options.get("cond"), str | os.PathLike) else None
    check_sample_count(n)
    check_statistics_output(statistics_path, data)
    statistics = read_statistics(data)
    if statistics:
        statistics.check_options(metrics, reference_count)
    network = networks.chosen(features, weights, form, model.device, statistics, prefer_inception=True)
    told = options.get("prompt") or (form.cond and options.get("cond") is not None)
    if not told:
        found = load_scoring_data(model, data, statistics, trained_on, folder)
    elif not has_real_samples(statistics):
        found = make_empty_dataset(get_sample_form(model))
    else:
        found = reference_data(model, data)
    scorer = Scorer(found, network, metrics, model.device, reference_count, statistics)
    scorer.log_workload(n * (len(steps) + bool(teacher)))
    if statistics_path:
        scorer.save_statistics(statistics_path)
    teacher = teacher and as_teacher_of(model, teacher)
    if told:  # of which the data knows nothing, so that there is nothing to inspect by
        scores = _scores(model, teacher, scorer, steps, n, options)
        return [score | {"copies_unchecked": "the conditions are not the data's"} for score in scores]
    if not scorer.has_real_samples:
        scores = _scores(conditioned(model, found), teacher and conditioned(teacher, found), scorer, steps, n, options)
        return [score | {"copies_unchecked": "the reference has statistics and no samples"} for score in scores]
    training = find_training_data(model, trained_on, data, found)
    return examine(model, teacher, scorer, training, steps, n, to_show=False, **options).scores


def _check_teacher(model: Model, teacher: Model) -> None:
    ours, theirs = model.info.form, teacher.info.form
    same = ours.pictures == theirs.pictures and (ours.shape == theirs.shape or model.info.lineage)
    require(same, f"the teacher makes samples of {theirs.description}, and the model of {ours.description}")
    require(len(theirs.classes) in (0, len(ours.classes)), "the teacher has other classes than the model")


def examine(
    model: Model,
    teacher: Model | None,
    scorer: Scorer,
    training: TrainingData,
    steps: Sequence[int],
    n: int,
    to_show: bool = True,
    **options: Any,
) -> Findings:
    """The scorer's data has the model's conditions. `options` are those of `Job`, and `batch`."""
    model = conditioned(model, scorer.data)
    teacher = teacher and conditioned(as_teacher_of(model, teacher), scorer.data)
    scores = _scores(model, teacher, scorer, steps, n, options)
    inspector = Inspector(scorer, training, n, options.get("seed", 0))
    options = {key: value for key, value in options.items() if key not in ("seed", *CONDITIONS)}
    looks = [inspector.look(model, count, **options) for count in steps]
    inspector.find_copies(looks)
    theirs = None
    if teacher and (to_show or inspector.conditional):
        theirs = inspector.look(teacher, None, inspector.conditional, **_for_teacher(model, teacher, options))
    for score, look in zip(scores, looks):
        score |= look.values
        if "real" in score:
            score["real"] |= inspector.real()
        if theirs:
            score["teacher"] = score["teacher"] | theirs.values
    return Findings(scores, inspector, looks, theirs)


def _scores(
    model: Model, teacher: Model | None, scorer: Scorer, steps: Sequence[int], n: int, options: dict[str, Any]
) -> list[Score]:
    scores = [scorer.score(model, n, count, **options) for count in steps]
    theirs = teacher and teachers_score(model, teacher, scorer, n, **options)
    return [score | {"teacher": theirs} for score in scores]


def as_teacher_of(model: Model, teacher: Model) -> Model:
    """A pipeline samples at its student's size."""
    form = replace(teacher.info.form, shape=model.info.form.shape)
    return teacher.but(info=replace(teacher.info, form=form)).to(model.device)


def students_guidance(info: Info, asked: float | None) -> float:
    return next(iter(info.guidance), 1.0) if asked is None else asked


def _for_teacher(model: Model, teacher: Model, options: dict[str, Any]) -> dict[str, Any]:
    """It samples by its own solver, at the guidance that its student has, if it can be guided."""
    kept = {key: value for key, value in options.items() if key not in ("solver", "times", "guidance")}
    scale = students_guidance(model.info, options.get("guidance"))
    return kept | {"guidance": scale if teacher.info.null_label and not teacher.info.guidance else None}


def teachers_score(model: Model, teacher: Model, scorer: Scorer, n: int, **options: Any) -> Score:
    """Of what `as_teacher_of` gives, at its usual steps. Those take long, so it is cached."""
    options = _for_teacher(model, teacher, options)
    data = scorer.data
    conditions = data.captions, data.cond and data.cond.digest, None if data.labels is None else data.labels.tobytes()
    sampling = n, options.get("seed", 0), options["guidance"], teacher.precision(options.get("precision", "auto"))
    identity = teacher.digest(), teacher.compute_config_digest(), teacher.times(), plain(teacher.info)
    key = digest(scorer.key, list(scorer.metrics), conditions, sampling, identity)
    path = cache_folder("scores") / f"{key}.json"
    usual = all(options.get(name) is None for name in CONDITIONS)
    if usual and all(processes.gather(path.exists())):
        return json.loads(path.read_text(encoding="utf-8"))
    say(f"Scoring the teacher on seed {options.get('seed', 0)}, which gives the scores their scale.")
    score = scorer.score(teacher, n, **options)
    score.pop("real", None)
    if usual:
        write_text(path, json.dumps(score))
    return score
