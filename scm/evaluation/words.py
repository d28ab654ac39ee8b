"""Scores as text. A number has the digits that its error bears out."""

import math
from collections.abc import Sequence

from scm.evaluation.metrics import METRICS
from scm.models.standing import Score
from scm.runtime.console import counted


def with_margin(value: float, margin: float | None, sign: str = "") -> str:
    """The margin has two digits, and the value ends where it does. `sign` is "+" for a difference."""
    if not margin:
        return f"{float(f'{value:.3g}'):{sign}g}"
    places = 1 - math.floor(math.log10(float(f"{margin:.2g}")))
    value, margin = round(value, places) + 0.0, round(margin, places)
    return f"{value:{sign}.{max(places, 0)}f} ± {margin:.{max(places, 0)}f}"


def metric_name(key: str, score: Score) -> str:
    return "FID" if key == "fd" and "fid" in score else METRICS[key]


def value(key: str, score: Score) -> str:
    """With its standard error, or a metric's own spread over subsets."""
    if score.get(key) is None:
        return "not checked" if f"{key}_unchecked" in score else ""
    if key not in METRICS:
        return f"{score[key]:.0%}"
    return with_margin(score[key], score.get(f"{key}_error", score.get(f"{key}_std")))


def _with_scale(key: str, score: Score) -> str:
    others = {"real data": score.get("real"), "teacher": score.get("teacher")}
    scale = [f"{name} {other[key]:.4g}" for name, other in others.items() if other and other.get(key) is not None]
    if key == "fd" and (published := score.get("published", {}).get("fid")):
        scale.append(f"published {published:.2f}")
    return f"{metric_name(key, score)} {value(key, score)}" + (f" ({', '.join(scale)})" if scale else "")


def summary(score: Score) -> str:
    """A score as one line, beside what real samples and the teacher's score."""
    parts = [_with_scale(key, score) for key in METRICS if score.get(key) is not None]
    if score.get("copies") is not None:
        parts.append(f"copies {value('copies', score)}")
    elif parts and "copies_unchecked" in score:
        parts.append("copies not checked")
    title = "Samples" if score["steps"] is None else counted(score["steps"], "step")
    return f"{title}: {', '.join(parts) or 'samples are not finite'}"


def describe_published(scores: Sequence[Score]) -> list[str]:
    """The source of the published FIDs, and why any score is not compared with them."""
    steps_by_text: dict[str, list[str]] = {}
    for score in scores:
        if published := score.get("published"):
            if published["mismatches"]:
                text = f"is not comparable with {published['source']}: {'; '.join(published['mismatches'])}."
            else:
                text = f"has the protocol of {published['source']}. {published['note'] or ''}".rstrip()
            steps_by_text.setdefault(text, []).append(counted(score["steps"], "step"))
    return [f"Published FID: the score at {' and '.join(steps)} {text}" for text, steps in steps_by_text.items()]


def protocol_line(score: Score) -> str:
    protocol = score["protocol"]
    reference = "{references} of data {data}" if protocol["references"] else "statistics {data}"
    text = f"features {{features}}; {{samples}} samples against {reference}".format(**protocol)
    if "sampler" not in protocol:  # saved samples
        return text
    solver = f"; {protocol['sampler']}" if protocol["sampler"] not in ("consistency", "dpm") else ""
    guidance = "" if protocol["guidance"] is None else f"; guidance {protocol['guidance']:g}"
    return f"{text}; seed {protocol['seed']}; {protocol['precision']}{solver}{guidance}"
