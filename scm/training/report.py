"""The report on one run or several: a verdict, samples beside the teacher's and real ones, copies, and curves."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from scm.data import conds
from scm.data.form import Form
from scm.evaluation import verdicts, words
from scm.evaluation.examining import Findings
from scm.evaluation.inspection import Look
from scm.evaluation.verdicts import Finding
from scm.models import standing
from scm.models.info import Info
from scm.models.standing import Score
from scm.reporting import pages, pictures, plots
from scm.runtime.console import counted
from scm.runtime.files import write_text
from scm.training.folder import RunFolder
from scm.training.published_fid import add_published_fid

METRICS = "fd", "pr"
COLUMNS = {"precision": "Precision", "recall": "Recall", "copies": "Copies", "follows": "Follow their condition"}


@dataclass(frozen=True)
class Subject:
    name: str
    folder: Path  # of the model; its run, if it has one, lies around it
    info: Info
    findings: Findings | None = None  # without which the run's logs are all that is known

    @property
    def run(self) -> Path:
        return self.folder if self.folder.is_file() else self.folder.parent  # an EDM snapshot has no run

    def usual(self) -> tuple[Score, Look]:
        """At the model's own number of steps."""
        assert self.findings
        pairs = zip(self.findings.scores, self.findings.looks)
        return next(pair for pair in pairs if pair[0]["steps"] == self.info.steps)


def steps_of(info: Info) -> list[int]:
    return sorted({1, 2, 4, info.steps}) if info.sampler.knows_every_time else [1]


def write(subjects: list[Subject], out: Path) -> None:
    examined = [subject for subject in subjects if subject.findings]
    scores = [subject.usual()[0] for subject in examined]
    page = pages.render(
        "report.html",
        name=", ".join(subject.name for subject in subjects),
        verdicts={subject.name: verdict(subject) for subject in subjects},
        comparison=comparison(examined),
        table=_table(examined) if examined else None,
        published={one.name: table for one in subjects if (table := compare_with_published(one))},
        protocols=list(dict.fromkeys(map(words.protocol_line, scores))),
        galleries={subject.name: _gallery(subject) for subject in examined},
        neighbours={subject.name: rows for subject in examined if (rows := _neighbours(subject))},
        grids={one.name: grid for one in subjects if not one.findings and (grid := pages.grid_of(one.folder))},
        plots=_curves(subjects),
    )
    write_text(out, page)


def verdict(subject: Subject) -> list[Finding]:
    history = standing.log(subject.run, "scores")
    score = subject.usual()[0] if subject.findings else history[-1]["scores"][-1]
    found = verdicts.findings(score) if "real" in score or "statistics" in score["protocol"] else []
    if not subject.findings:  # a good score may then be that of copies
        found = [finding for finding in found if finding.tone == "bad"]
    if standing.meant(subject.run).why:
        best = f"its best one, of step {_best_step(subject.run):,}, which the run's folder now means"
        return [Finding("bad", f"The run collapsed: its last model is far worse than {best}."), *found]
    trend = verdicts.trend(history)
    return [*found, trend] if trend else found


def compare_with_published(subject: Subject) -> dict[str, Any] | None:
    """Table rows for the scores that have the paper's protocol, and notes. None if the recipe has no published FID.

    A report takes few samples, so the run's logged scores count too: the best step's for `best/`, else the last.
    """
    history = standing.log(subject.run, "scores")
    if subject.folder.name == "best" and history:
        history = [line for line in history if line["step"] == _best_step(subject.run)]
    groups = {f"logged at training step {line['step']:,}": line["scores"] for line in history[-1:]}
    groups |= {"this report": subject.findings.scores} if subject.findings else {}
    groups = {
        origin: add_published_fid(scores, RunFolder(subject.run), subject.info) for origin, scores in groups.items()
    }
    if not any("published" in scores[0] for scores in groups.values()):
        return None
    comparable = {
        f"{counted(score['steps'], 'step')}, {origin}": score
        for origin, scores in groups.items()
        for score in scores
        if score["published"]["fid"]
    }
    rows = {name: [words.value("fd", score), f"{score['published']['fid']:.2f}"] for name, score in comparable.items()}
    explained_scores = list(comparable.values()) or list(groups.values())[-1]
    return {"rows": rows, "notes": words.describe_published(explained_scores)}


def _best_step(run: Path) -> int:
    return (standing.best(run) or standing.lowest(standing.log(run, "scores")))["step"]


def comparison(subjects: list[Subject]) -> str | None:
    if len(subjects) < 2:
        return None
    first, *others = sorted(subjects, key=lambda subject: standing.distance(subject.usual()[0]))
    level = [one.name for one in others if not standing.clearly_worse(one.usual()[0], first.usual()[0])]
    but = f", but these samples cannot tell it from {', '.join(level)}" if level else ""
    return f"Each at its usual steps, {first.name} is nearest the data{but}."


def _table(subjects: list[Subject]) -> dict[str, Any]:
    rows: dict[str, Score] = {}
    for subject in subjects:
        assert subject.findings
        prefix = f"{subject.name}, " * (len(subjects) > 1)
        rows |= {f"{prefix}{counted(score['steps'], 'step')}": score for score in subject.findings.scores}
        if teacher := subject.usual()[0]["teacher"]:
            rows[f"{prefix}teacher, {counted(teacher['steps'], 'step')}"] = teacher
    first, _ = subjects[0].usual()
    if "real" in first:
        rows["real data"] = first["real"]
    columns = {"fd": words.metric_name("fd", first)} | COLUMNS
    columns = {key: title for key, title in columns.items() if any(key in score for score in rows.values())}
    cells = {name: [words.value(key, score) for key in columns] for name, score in rows.items()}
    return {"columns": columns.values(), "rows": cells}


def _tiles(samples: Tensor, form: Form) -> list[str]:
    return [pages.inline(pictures.to_image(pixels)) for pixels in pictures.tiles(samples, form)]


def _gallery(subject: Subject) -> dict[str, Any]:
    """A column has one noise and one condition. Vectors and sequences have a plot for each row."""
    assert subject.findings
    findings = subject.findings
    data = findings.inspector.data
    form = data.form
    rows = findings.inspector.rows[: findings.inspector.shown]
    sets = {counted(score["steps"], "step"): look.samples for score, look in zip(findings.scores, findings.looks)}
    if findings.teachers_look:
        sets["teacher"] = findings.teachers_look.samples
    real = data.samples(rows) if len(data) else None
    if plots.suits(form):
        return {"plots": {name: pages.inline(plots.of(samples, form, real)) for name, samples in sets.items()}}
    strips = {name: _tiles(samples, form) for name, samples in (sets | {"real": real}).items() if samples is not None}
    if data.cond and conds.fold(form):
        strips = {"cond": _tiles(data.cond.samples(rows), data.cond.form)} | strips
    labels = [] if data.labels is None else [form.classes[label] for label in data.labels[rows]]
    return {"strips": strips, "labels": [data.captions[row] for row in rows] if data.captions else labels}


def _neighbours(subject: Subject) -> dict[str, list[str]]:
    assert subject.findings
    inspector = subject.findings.inspector
    form = inspector.data.form
    score, look = subject.usual()
    if plots.suits(form) or look.nearest is None:
        return {}
    strips = {counted(score["steps"], "step"): _tiles(look.samples, form)}
    for name, rows in zip(("nearest", "second", "third"), look.nearest.T.numpy()):
        strips[name] = _tiles(inspector.training.samples(rows), form)
    return strips


def _curves(subjects: list[Subject]) -> list[pages.Plot]:
    runs = {subject.run.resolve(): subject for subject in reversed(subjects)}
    scores: dict[str, Any] = {}
    protocols = {}
    sizes = []
    for subject in reversed(runs.values()):
        prefix = f"{subject.name}, " * (len(runs) > 1)
        for line in standing.log(subject.run, "scores"):
            protocols[subject.name] = f"{prefix}{words.protocol_line(line['scores'][-1])}"
            for score in line["scores"]:
                scores.setdefault(prefix + counted(score["steps"], "step"), []).append((line["seconds"], score["fd"]))
        if metrics := standing.log(subject.run, "metrics"):
            bands = metrics[0]["g_by_band"]
            curves = {f"t {band}": [(line["step"], line["g_by_band"][band]) for line in metrics] for band in bands}
            axes = pages.axes_with(curves, "step", "raw ||g||", log=True, ordered=True)
            note = "Before normalisation. A jump in the lowest band marks a collapse. In diffusion, g is the residual."
            sizes.append(pages.Plot(f"{prefix}||g|| by band of t", axes, note))
    if not scores:
        return sizes
    axes = pages.axes_with(scores, "seconds of training", "Frechet distance", log=True)
    note = f"As each run scored itself: {'. '.join(protocols.values())}."
    return [pages.Plot("The distance during training", axes, note), *sizes]
