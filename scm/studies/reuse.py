"""A study reuses a stored result only for the settings and the teacher that made it."""

from pathlib import Path

from scm.config.schema import flatten, is_free
from scm.models import standing
from scm.models.model import Model
from scm.runtime.console import say
from scm.runtime.files import digest, weights_digest
from scm.runtime.settings import plain
from scm.studies.results import DIVERGED
from scm.training.folder import RunFolder
from scm.training.planning.plan import Plan


def identity(plan: Plan) -> str:
    """Equal for plans that train the same model."""
    settings = {key: value for key, value in flatten(plain(plan.config)).items() if not is_free(key)}
    return digest(
        settings,
        plan.config.steps,
        plan.record["relative"].get("precision", plan.config.precision),
        plan.record["digests"],
    )


def check(folder: RunFolder, plan: Plan) -> None:
    """Other settings are refused as in any run, unless the run diverged: changing them is then the cure."""
    if not (folder.path / DIVERGED).exists():
        folder.check_same(plan.config, plan.record, plan.idle)


def clear_if_stale(folder: RunFolder, plan: Plan, steps: int) -> None:
    """A run may go on for more steps or in another precision, but is then not what its variant says."""
    if folder.is_run() and folder.has_results():
        if not _is_stale(folder, plan, steps):
            return
        say(f"{folder.path} was trained otherwise, and starts anew. What it held is in {folder.set_aside()}")
    (folder.path / DIVERGED).unlink(missing_ok=True)


def _is_stale(folder: RunFolder, plan: Plan, steps: int) -> bool:
    stored = folder.settings()
    record = folder.record()
    automatic = "precision" in plan.record["relative"] and "precision" in record.get("relative", ["precision"])
    if stored["steps"] != steps or (stored["precision"] != plan.config.precision and not automatic):
        return True
    starts = plan.record["digests"]
    if plan.first and (home := Path(plan.first.config.out)).joinpath("model", "config.json").exists():
        trained = weights_digest(
            Model.open(standing.meant(home).folder, plan.config.trust_code or plan.config.net.name).net.state_dict()
        )
        starts = {"init_from": trained, "teacher": trained} | starts
    other_start = any(
        record["digests"].get(role, hashed) != hashed for role, hashed in starts.items() if role != "data"
    )
    return other_start or bool(folder.changes(plan.config, plan.record, plan.idle))
