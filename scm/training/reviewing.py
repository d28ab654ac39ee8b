"""Examining models for a report: stored ones under one protocol, or that of a run which has just ended."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from scm.data.dataset import Dataset
from scm.errors import require
from scm.evaluation import examining, features
from scm.evaluation.reference_statistics import has_real_samples, read_statistics
from scm.evaluation.references import load_scoring_data
from scm.evaluation.scores import FEWEST, Scorer
from scm.evaluation.training_data import TrainingData, find_training_data
from scm.models import loading, standing
from scm.reporting.privacy import number_duplicates, shorten_path
from scm.runtime import processes
from scm.runtime.console import say
from scm.runtime.hardware import release_memory
from scm.training import report
from scm.training.planning.plan import Plan
from scm.training.planning.resolving import PASSES_A_STEP
from scm.training.provenance import Provenance
from scm.training.report import Subject

SAMPLES = 512
FEW = 64
SHARE = 0.05  # of a run's arithmetic, that its last page takes, roughly
CALLS = 40  # of a network, for each sample of a report


def subjects(
    sources: Sequence[str],
    *,
    data: str | None = None,
    cond: str | None = None,
    n: int | None = None,
    network: str | None = None,
    weights: str | None = None,
    seed: int = 0,
    guidance: float | None = None,
    reference_count: int | None = None,
    trust_code: bool = False,
) -> list[Subject]:
    """All are scored against the first one's data, unless other is given. Each is checked before any is scored."""
    require(len(set(sources)) == len(sources), "a model is named twice")
    device = processes.start()
    models = [loading.load(source, "cpu", trust_code) for source in sources]
    pasts = [Provenance.of(source) for source in sources]
    statistics = read_statistics(data)
    has_data = has_real_samples(statistics)
    metrics = report.METRICS if has_data else ["fd"]
    cond = cond or pasts[0].cond(data if has_data else None)
    data = data or pasts[0].data or models[0].info.source
    first_source = pasts[0].pictures or models[0].info.source
    found = []
    for model in models:
        model.guided(guidance)
        model_cond = cond if model.info.form.cond or len(models) == 1 else None
        found.append(load_scoring_data(model, data, statistics, first_source, model_cond, inspect=True))
    same = len({one.digest for one in found}) == 1
    require(same, "these models make samples of different sizes, which no score can compare: report on each apart")
    judge = features.chosen(network, weights, models[0].info.form, device, statistics)
    if n is None:
        n = FEW if any(model.vae for model in models) else SAMPLES
    examined = []
    names = number_duplicates(map(shorten_path, sources))
    for name, source, model, past, reference in zip(names, sources, models, pasts, found):
        scorer = Scorer(reference, judge, metrics, device, reference_count, statistics)
        training = TrainingData(reference)
        if len(reference):
            searched_source = data if has_data else first_source
            model = past.attach_sample_digest(model, searched_source)
            training = find_training_data(model, past.pictures, searched_source, reference)
        steps = report.steps_of(model.info)
        teacher = past.teacher(model.to(device), trust_code)
        findings = examining.examine(model, teacher, scorer, training, steps, n, seed=seed, guidance=guidance)
        examined.append(Subject(name, loading.locate(source), model.info, findings))
        model.to("cpu")
        del teacher
    return examined


def write_logs_page(plan: Plan) -> None:
    """`curves.html`, from what the run has logged."""
    _write(plan, Subject(plan.name, standing.meant(Path(plan.config.out).expanduser()).folder, plan.info))


def samples_for_page(trained: int) -> int:
    """A power of two, so that a count near `SAMPLES` becomes it, and `scm report` finds the teacher's score cached."""
    affordable = SHARE * PASSES_A_STEP * trained / CALLS
    return min(SAMPLES, 2 ** round(math.log2(affordable))) if affordable >= FEW else 0


def write_page(plan: Plan) -> None:
    """`curves.html`, as a whole report of as many samples as add little to the run's time."""
    config = plan.config
    assert plan.scorer
    n = samples_for_page(config.batch * config.steps)
    large = config.sharded or config.in_place  # so that it may not fit the device beside its teacher
    if not n or large or len(plan.data) < FEWEST:
        return write_logs_page(plan)
    network, device = plan.scorer.network, plan.scorer.device
    statistics = plan.scorer.file_statistics
    plan.shed()
    release_memory()
    folder = standing.meant(Path(config.out).expanduser()).folder
    trust = config.trust_code or config.net.name
    model = loading.load(folder, device, trust)
    teacher = Provenance.of(folder).teacher(model, trust)
    data = _as_samples(plan.data)
    if statistics:  # the training data is then only inspected, and not embedded as the reference
        scorer = Scorer(data, network, ["fd"], device, None, replace(statistics, has_images=False))
    else:
        scorer = Scorer(data, network, report.METRICS, device, config.eval.reference_count)
    steps = report.steps_of(model.info)
    findings = examining.examine(
        model, teacher, scorer, TrainingData(data), steps, n, seed=config.seed, guidance=config.eval.guidance
    )
    _write(plan, Subject(plan.name, folder, model.info, findings))


def _as_samples(data: Dataset) -> Dataset:
    """Pictures, in place of their latents."""
    if not data.images:
        return data
    form = replace(data.images.form, classes=data.form.classes, shares=data.form.shares)
    return replace(data.images, form=form, labels=data.labels, held=data.held)


def _write(plan: Plan, subject: Subject) -> None:
    if processes.rank() == 0:
        page = subject.run / "curves.html"
        report.write([subject], page)
        say("\n".join([*(finding.text for finding in report.verdict(subject) if subject.findings), f"See {page}"]))
