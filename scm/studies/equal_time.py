"""`equal_time`: the steps that each variant of a study takes in the base's time."""

import json
import statistics
from pathlib import Path
from typing import Any

from scm.runtime import processes
from scm.runtime.files import write_text
from scm.studies import reuse
from scm.studies.study import Study
from scm.training import loop, pacing
from scm.training.planning.plan import Plan, make_plan

ROUNDS = 5  # in each of which every variant is timed, so that a busy spell of the machine decides nothing
TURN = 0.5  # seconds


def equal_steps(study: Study, overrides: dict[str, dict[str, Any]], plans: dict[str, Plan]) -> dict[str, int]:
    """Timed once and stored, so that a resumed study keeps them while the variant and the base stay as they are."""
    files = study.path / "steps.json", study.path / ".timed.json"
    steps, timed_as = map(_stored, files)
    base = next(iter(overrides))
    identities = {variant: reuse.identity(plans[base]) + reuse.identity(plan) for variant, plan in plans.items()}
    missing = [
        name for name, identity in identities.items() if name not in steps or timed_as.get(name, identity) != identity
    ]
    if missing:
        names = dict.fromkeys([base, *missing])
        recipe = study.settings.recipe
        rounds = [{name: _step_seconds(recipe, overrides[name]) for name in names} for _ in range(ROUNDS)]
        for name in missing:
            pace = statistics.median(seconds[base] / seconds[name] for seconds in rounds)
            steps[name] = max(1, round(pace * plans[base].config.steps))
    for path, content in zip(files, (steps, timed_as | identities)):
        write_text(path, json.dumps(content, indent=2) + "\n")
    return {variant: steps[variant] for variant in overrides}


def _stored(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}


def _step_seconds(recipe: str, overrides: dict[str, Any]) -> float:
    """The variant is built anew for each turn, since two might not fit the device together."""
    plan = make_plan(recipe, overrides, processes.accelerator().device, excused=overrides)
    loop.load_origins(plan, resuming=False)
    return pacing.step_seconds(plan, TURN)
