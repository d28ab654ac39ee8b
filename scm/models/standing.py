"""How a run's last model stands against its best one and its start, and so which of them `RUN` means."""

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

from scm.errors import require
from scm.models.snapshots import Snapshots

Score = dict[str, Any]
UNSTATED_ERROR = 0.2  # of its distance, for a score of format 1
LENIENCE = 3.0  # times the start's distance; a few sound steps from a poor start can double it
BEST_SCORE = "score.json"  # in `best/`: that model's step and score, and the start's score


def distance(score: Score) -> float:
    return math.inf if score["fd"] is None else score["fd"]


def clearly_worse(score: Score, than: Score) -> bool:
    """By over two standard errors of the difference. A wild model cannot hide behind its own wild error."""
    its, theirs = (one.get("fd_error", UNSTATED_ERROR * distance(one)) for one in (score, than))
    return distance(score) > distance(than) + 2 * math.hypot(min(its, 10 * theirs), theirs)


def log(run: Path, name: str) -> list[dict[str, Any]]:
    """The whole lines of a log."""
    path = run / f"{name}.jsonl"
    lines = path.read_text(encoding="utf-8").split("\n")[:-1] if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("}")]


def _read(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}


def record(run: Path) -> dict[str, Any]:
    """Empty for a folder that is no run."""
    return _read(run / "run.json")


def has_best(run: Path) -> bool:
    return all((run / "best" / name).exists() for name in ("config.json", "model.safetensors"))


def best(run: Path) -> dict[str, Any]:
    """Empty if there is no best model, or no record of its score."""
    return _read(run / "best" / BEST_SCORE) if has_best(run) else {}


def lowest(lines: list[dict[str, Any]]) -> dict[str, Any]:
    """The best of a log's scores under its last protocol, where `best/` has no record of its own."""
    protocol = lines[-1]["scores"][-1]["protocol"]
    found = [{"step": line["step"], "score": line["scores"][-1]} for line in lines if line["step"]]
    return min((one for one in found if one["score"]["protocol"] == protocol), key=lambda one: distance(one["score"]))


class Meant(NamedTuple):
    folder: Path
    why: str | None = None  # if it is not the last model
    snapshot: int | None = None  # the step whose weights take the place of that folder's


def meant(run: Path) -> Meant:
    """The model that `RUN` means."""
    known = record(run)
    saved = math.inf if known.get("saved") is None else known["saved"]
    lines = [line for line in log(run, "scores") if 0 < line["step"] <= saved]
    if not lines or not has_best(run) or not known.get("scored", True):
        return Meant(run / "model")
    last = lines[-1]["scores"][-1]
    top = best(run) or lowest(lines)
    if last["protocol"] != top["score"]["protocol"] or not clearly_worse(last, top["score"]):
        return Meant(run / "model")
    why = (
        f"{run} means its best model, {run / 'best'}, of step {top['step']:,}: the run ends far worse"
        f" ({distance(last):.4g} against {distance(top['score']):.4g}). The last one is {run / 'model'}."
    )
    return Meant(run / "best", why)


def at_step(run: Path, step: int) -> Meant:
    """The model that `RUN@STEP` means. A snapshot is in half precision, so a saved model of that step comes first."""
    saved = {best(run).get("step"): run / "best", record(run).get("saved"): run / "model"}
    if step in saved:
        return Meant(saved[step])
    kept = sorted(filter(None, {*saved, *Snapshots(run).files()}))
    require(step in kept, f"{run} has kept no model of step {step}, but these: {', '.join(map(str, kept)) or 'none'}")
    return Meant(run / "model", snapshot=step)


def shortfall(run: Path, lenient: bool) -> str | None:
    """Why a finished run has gained nothing. A `lenient` judge asks only that it has not collapsed."""
    top = best(run)
    lines = log(run, "scores")
    if not top:
        never_finite = lines and lines[-1]["scores"][-1]["fd"] is None and not has_best(run)
        return "its samples are not finite" if never_finite else None
    start = top["start"]
    score = top["score"]
    if not start or distance(score) < distance(start):
        return None
    if "real" in score and distance(score) <= distance(score["real"]):  # there is nothing to gain
        return None
    if not lenient or (clearly_worse(score, start) and distance(score) > LENIENCE * distance(start)):
        return f"its best score is {distance(score):.4g}, and it started at {distance(start):.4g}"
    return None
