"""What a study's arms came to, and what its seeds can tell."""

import csv
import io
import math
import statistics
from dataclasses import dataclass
from typing import Any

from scm.evaluation.metrics import METRICS
from scm.studies.study import Study
from scm.training.folder import RunFolder

DIVERGED = ".diverged"  # a file in an arm's folder, with the message


@dataclass(frozen=True)
class Arm:
    variant: str
    seed: int
    folder: RunFolder
    history: list[dict[str, Any]]  # the lines of `scores.jsonl`
    problem: str | None

    @property
    def values(self) -> dict[tuple[str, int], float]:
        """The last scores, by metric and number of steps."""
        scores = [] if self.problem else self.history[-1]["scores"]
        return {(key, score["steps"]): score[key] for key in METRICS for score in scores if key in score}


@dataclass(frozen=True)
class Estimate:
    mean: float
    margin: float | None  # half of the 95% interval, by Student's t; one seed gives none

    @classmethod
    def of(cls, values: list[float]) -> "Estimate | None":
        from scipy.special import stdtrit

        if len(values) < 2:
            return cls(values[0], None) if values else None
        error = statistics.stdev(values) / math.sqrt(len(values))
        return cls(statistics.fmean(values), float(stdtrit(len(values) - 1, 0.975)) * error)

    @property
    def sign(self) -> int:
        """1 or -1 if the interval lies on one side of zero, else 0."""
        if self.margin is None or abs(self.mean) <= self.margin:
            return 0
        return 1 if self.mean > 0 else -1


def collect(study: Study) -> dict[str, list[Arm]]:
    def arm(variant: str, seed: int) -> Arm:
        folder = RunFolder(study.arm(variant, seed))
        history = folder.lines("scores")
        note = folder.path / DIVERGED
        if note.exists():
            return Arm(variant, seed, folder, history, note.read_text(encoding="utf-8").strip())
        finite = all(score["fd"] is not None for score in history[-1]["scores"])
        return Arm(variant, seed, folder, history, None if finite else "its samples are not finite")

    return {variant: [arm(variant, seed) for seed in study.settings.seeds] for variant in study.variants}


def columns(arms: dict[str, list[Arm]]) -> list[tuple[str, int]]:
    found = {column for group in arms.values() for arm in group for column in arm.values}
    return sorted(found, key=lambda column: (list(METRICS).index(column[0]), column[1]))


def paired(arms: list[Arm], base: list[Arm], column: tuple[str, int]) -> Estimate | None:
    """The difference from the base, seed by seed."""
    pairs = [(a.values, b.values) for a, b in zip(arms, base)]
    return Estimate.of([a[column] - b[column] for a, b in pairs if column in a and column in b])


def table(arms: dict[str, list[Arm]]) -> str:
    """A row for each arm. A leading apostrophe keeps a spreadsheet from taking a name for a formula."""
    shown = columns(arms)
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(["variant", "seed", "status", "steps", "seconds", *(f"{key}_{steps}" for key, steps in shown)])
    for variant, group in arms.items():
        name = f"'{variant}" if variant.lstrip()[:1] in tuple("=+-@") or variant[0] in "\t\r" else variant
        for arm in group:
            last = {} if arm.problem else arm.history[-1]
            spent = last.get("step"), last.get("seconds")
            writer.writerow(
                [name, arm.seed, "diverged" if arm.problem else "finished", *spent, *map(arm.values.get, shown)]
            )
    return text.getvalue()
