"""The greedy search for sampling times of Song et al. (2023), and the search for the average's width."""

import copy
from dataclasses import dataclass
from functools import cache
from statistics import mean

from scm.errors import require
from scm.evaluation.scores import Scorer
from scm.models import standing
from scm.models.model import Model
from scm.models.snapshots import Snapshots
from scm.models.standing import Score

CONFIRMATIONS = 3  # other seeds, on every one of which what was found must win
WIDTHS = 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.15, 0.2  # of the average, as `ema.sigma_rel`


@dataclass(frozen=True)
class Tuned[T]:
    best: T
    before: list[float]  # the distance on each of the other seeds
    scores: list[Score]  # of what was found, on those

    @property
    def after(self) -> list[float]:
        return [standing.distance(score) for score in self.scores]

    @property
    def confirmed(self) -> bool:
        return all(new < old for new, old in zip(self.after, self.before))

    def summary(self) -> str:
        return (
            f"Distance on {len(self.after)} other seeds: {mean(self.before):.4g} before, {mean(self.after):.4g} after"
        )


def has_times(model: Model, steps: int) -> bool:
    return steps > 1 and model.info.sampler.knows_every_time and not model.info.sampler.is_velocity


def check(model: Model, steps: int) -> None:
    kind = model.info.kind
    require(not model.info.sampler.is_velocity, f"scm tune needs a consistency model, and this is a {kind} model")
    require(model.info.sampler.knows_every_time, f"this is a {kind} model, which has no times to tune")
    require(2 <= steps <= 64, f"scm tune searches the times of 2 to 64 steps, not {steps}")


def tune(model: Model, scorer: Scorer, steps: int, n: int, seed: int = 0, rounds: int = 8) -> Tuned[list[float]]:
    """Choose each further time by ternary search on the Frechet distance, with the noise held fixed."""
    check(model, steps)

    @cache
    def distance(times: tuple[float, ...], seed: int) -> float:
        return standing.distance(scorer.score(model, n, seed=seed, times=times))

    current = tuple(model.times(steps))
    times = (model.info.t_max,)
    for _ in range(steps - 1):
        low, high = 0.0, times[-1]
        for _ in range(rounds):
            # Cut at the golden section, not in thirds: one of the two points is then the last round's.
            left, right = (round(low + share * (high - low), 6) for share in (0.381966011250, 0.618033988750))
            if distance((*times, float(f"{left:.4g}")), seed) < distance((*times, float(f"{right:.4g}")), seed):
                high = right
            else:
                low = left
        times += ((low + high) / 2,)  # type: ignore[assignment]
    others = range(seed + 1, seed + 1 + CONFIRMATIONS)
    scores = [scorer.score(model, n, seed=other, times=times) for other in others]
    return Tuned(list(times), [distance(current, other) for other in others], scores)


def tune_average(model: Model, snapshots: Snapshots, scorer: Scorer, steps: int, n: int, seed: int = 0) -> Tuned[float]:
    """The best of `WIDTHS`, with the noise held fixed."""

    def distance(model: Model, seed: int) -> float:
        return standing.distance(scorer.score(model, n, steps, seed))

    best = min(WIDTHS, key=lambda width: distance(averaged(model, snapshots, width), seed))
    found = averaged(model, snapshots, best)
    others = range(seed + 1, seed + 1 + CONFIRMATIONS)
    scores = [scorer.score(found, n, steps, other) for other in others]
    return Tuned(best, [distance(model, other) for other in others], scores)


def averaged(model: Model, snapshots: Snapshots, width: float) -> Model:
    """A copy of the last snapshot's model, as an average of another width."""
    other = model.but(net=copy.deepcopy(model.net))
    other.put(snapshots.average(width))
    return other
