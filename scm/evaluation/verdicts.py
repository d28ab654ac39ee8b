"""What a model's scores mean, in sentences."""

import math
import statistics
from typing import Any, Literal, NamedTuple

from scm.evaluation.words import value
from scm.models.standing import Score, clearly_worse
from scm.runtime.console import counted

COLLAPSED = 0.25  # of the variance that the data's features have
FAR = 0.2  # of that variance too: the distance beyond real samples', from which a model is bad
MOST = 0.5  # of real samples' precision or recall, under which a model is bad
PART = 0.8  # likewise, under which it is not called good
NEAR_TEACHER = 2.0  # times its distance
COPYING = 0.15  # of the samples
CHANGE = 0.1  # of the distance, from a run's middle third to its last


class Finding(NamedTuple):
    tone: Literal["good", "fair", "bad"]
    text: str


def findings(score: Score) -> list[Finding]:
    """A model with a fault gets no praise."""
    quality = _quality(score)
    if quality.tone != "bad" and (lack := _lack(score)):
        quality = Finding("fair", f"{quality.text} {lack}")
    copying = _copying(score)
    if quality.tone == "good" and copying and copying.tone != "good":  # copies of the data score well too
        quality = Finding("fair", quality.text)
    found = list(filter(None, [quality, copying, _following(score)]))
    return [finding for finding in found if finding.tone == "bad"] or found


def _fault(score: Score, real: Score | None) -> str | None:
    """`real` is None if the reference was a statistics file."""
    if score["fd"] is None:
        return "its samples are not finite"
    if score["variety"] is not None and score["variety"] < COLLAPSED:
        return f"it has collapsed or has not learned, and its samples vary {score['variety']:.0%} as much as the data"
    if not real:
        return None
    least = score["fd"] - 2 * min(score["fd_error"], score["fd"] / 4)
    if least - real["fd_unscaled"] > FAR * real["variance"] > 0:
        distances = f"{score['fd']:.4g} to real ones' {real['fd']:.4g}"
        return f"its {score['protocol']['samples']:,} samples are far from the data, at a distance of {distances}"
    return _shortfall(score, real, MOST, "most")


def _lack(score: Score) -> str | None:
    """What a distance between means and covariances cannot show, such as a haze between modes."""
    lack = _shortfall(score, score["real"], PART, "some", score.get("teacher")) if "real" in score else None
    return lack and f"But {lack}."


def _shortfall(score: Score, real: Score, share: float, much: str, teacher: Score | None = None) -> str | None:
    """Where precision or recall lies clearly under this share of real samples'."""
    meanings = {"precision": f"{much} of its samples are unlike the data", "recall": f"it misses {much} of the data"}
    for key, meaning in meanings.items():
        if key in score and score[key] + 2 * score[f"{key}_error"] < share * real[key] - 2 * real[f"{key}_error"]:
            theirs = f" and its teacher's {teacher[key]:.2f}" if teacher and key in teacher else ""
            return f"{meaning}, with a {key} of {score[key]:.2f} to real samples' {real[key]:.2f}{theirs}"
    return None


def _quality(score: Score) -> Finding:
    real = score.get("real")
    teacher = score.get("teacher")
    steps = counted(score["steps"], "step")
    if fault := _fault(score, real):
        too = " Its teacher is bad too, so mend that first." if teacher and _fault(teacher, real) else ""
        return Finding("bad", f"This model is bad in {steps}: {fault}.{too}")
    count = f"{score['protocol']['samples']:,} samples"
    if not teacher or teacher["fd"] is None:
        if not real:
            return Finding("fair", f"In {steps}, its distance to the reference statistics is {score['fd']:.4g}.")
        if not clearly_worse(score, real):
            return Finding("good", f"In {steps}, {count} cannot tell its distance from that of real data.")
        return Finding("fair", f"In {steps}, its distance is {score['fd']:.4g}, to real data's {real['fd']:.4g}.")
    theirs = f"its teacher in {teacher['steps']}"
    if clearly_worse(teacher, score):
        return Finding("good", f"In {steps}, it is nearer the data than {theirs}.")
    if not clearly_worse(score, teacher):
        return Finding("good", f"In {steps}, it is as near the data as {theirs}, as far as {count} can tell.")
    times = score["fd"] / teacher["fd"] if teacher["fd"] > 0 else math.inf
    how = "close to" if times < NEAR_TEACHER else "well behind"
    return Finding(
        "good" if times < NEAR_TEACHER else "fair",
        f"In {steps}, it is {how} {theirs}: {times:.1f} times as far from the data.",
    )


def has_copies(score: Score) -> bool:
    return score["copies"] - 2 * score["copies_error"] >= COPYING


def _copying(score: Score) -> Finding | None:
    if problem := score.get("copies_unchecked"):
        return Finding("fair", f"The check for copies cannot tell whether its samples are new: {problem}.")
    if score.get("copies") is None:
        return None
    closer = f"{value('copies', score)} of its samples lie closer to a training sample than unseen real ones do"
    if not has_copies(score):
        # The standard error is 0 at a share of 0, where the 95% upper bound is 3 / n.
        upper_bound = max(score["copies"] + 2 * score["copies_error"], 3 / score["protocol"]["samples"])
        if upper_bound < COPYING:
            return Finding("good", "It makes new samples.")
        limit = f"which is within the sampling error of the {COPYING:.0%} limit"
        return Finding("fair", f"The check for copies is inconclusive: {closer}, {limit}.")
    advice = "Its other scores then say little. Give it more data, or fewer steps"
    return Finding("bad", f"This model copies its training data: {closer}. {advice}.")


def _following(score: Score) -> Finding | None:
    if "follows" not in score:
        return None
    chance = score["follows_by_chance"]
    others = {"real data": score.get("real", {}), "teacher": score.get("teacher") or {}}
    scale = {name: other["follows"] for name, other in others.items() if "follows" in other}
    beside = ", ".join(f"{name} {share:.0%}" for name, share in (scale | {"chance": chance}).items())
    text = f"{value('follows', score)} of its samples follow their condition ({beside})"
    if score["follows"] + 2 * score["follows_error"] < (chance + max(scale.values(), default=chance)) / 2 - 0.05:
        return Finding("bad", f"Only {text}.")
    return Finding("good" if score["follows"] - 2 * score["follows_error"] > chance else "fair", f"{text}.")


def trend(history: list[dict[str, Any]]) -> Finding | None:
    """From the lines of a run's `scores.jsonl`, which all have the same noise."""
    if not history:
        return None
    protocol = history[-1]["scores"][-1]["protocol"]
    scores = [line["scores"][-1] for line in history if line["step"] and line["scores"][-1]["protocol"] == protocol]
    third = len(scores) // 3
    late = scores[-2 * third :]
    if not third or any(score["fd"] is None for score in late):
        return None
    before, last = (statistics.fmean(score["fd"] for score in part) for part in (late[:third], late[third:]))
    noise = statistics.fmean(score.get("fd_error", 0) for score in late) * 2 / math.sqrt(third)
    change = f"a distance of {before:.3g} in its middle third and {last:.3g} in its last"
    if abs(last - before) <= max(noise, CHANGE * before):
        return Finding("fair", f"The run had stopped improving, as far as its own scores can tell, with {change}.")
    if last < before:
        return Finding("fair", f"The run was still improving, with {change}. More steps should help.")
    return Finding("fair", f"The run was getting worse, with {change}. Try a lower lr.")
