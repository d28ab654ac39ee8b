"""A run's best model. It gives way only to one that scores better under the same protocol."""

import json
from collections.abc import Callable
from pathlib import Path

from scm.models import standing
from scm.models.model import Model
from scm.models.standing import Score, distance
from scm.runtime import processes
from scm.runtime.console import say
from scm.runtime.files import write_text
from scm.training import sharding
from scm.training.folder import RunFolder
from scm.training.planning.plan import Plan


class Best:
    def __init__(self, plan: Plan, folder: RunFolder, score: Callable[[Model], Score]) -> None:
        """`score` measures a model as the run now does."""
        self.plan = plan
        self.folder = folder
        self.score = score
        self.entry = standing.best(folder.path)
        if standing.has_best(folder.path) and not self.entry:
            lines = [line for line in folder.lines("scores") if line["step"]]
            self.entry = {"step": standing.lowest(lines)["step"] if lines else 0, "score": None, "start": None}

    def offer(self, model: Model, step: int, score: Score, start: Score | None) -> bool:
        """Keep `model` if it is the best so far. `start` is the score of step 0, if that was measured alike."""
        if self.entry and (not self.entry["score"] or self.entry["score"]["protocol"] != score["protocol"]):
            self._measure_again(model)
        if distance(score) >= (distance(self.entry["score"]) if self.entry else float("inf")):
            return False
        self.entry = {"step": step, "score": score, "start": start or self.entry.get("start")}
        if processes.rank() == 0:
            announce_tuned_times(self.folder.best)
            (self.folder.best / standing.BEST_SCORE).unlink(missing_ok=True)
        sharding.save(model, self.folder.best)
        self._write()
        return True

    def _measure_again(self, like: Model) -> None:
        stored = Model.open(self.folder.best, self.plan.config.trust_code or self.plan.config.net.name)
        before = self.entry["score"]
        start = self.entry["start"]
        now = self.score(like.but(net=stored.net).to(like.device))
        if start and start["fd"] is not None and now["fd"] is not None and before["fd"] > 0:
            # The start is gone, so it is taken to stand to the best as it did.
            start = {key: start[key] * now["fd"] / before["fd"] for key in ("fd", "fd_error") if key in start}
        self.entry |= {"score": now, "start": start}
        self._write()

    def _write(self) -> None:
        if processes.rank() == 0:
            write_text(self.folder.best / standing.BEST_SCORE, json.dumps(self.entry, indent=2) + "\n")


def announce_tuned_times(folder: Path) -> None:
    """Before other weights take the place of this model's."""
    path = folder / "config.json"
    if path.exists() and (tuned := json.loads(path.read_text(encoding="utf-8-sig")).get("times")):
        times = "; ".join(", ".join(f"{time:.4g}" for time in times) for times in tuned.values())
        say(f"The tuned times of {folder} ({times}) were for its old weights, and are dropped: run scm tune again.")
