"""From a recipe or a run to its stages, each with its settings as they were asked for.

A recipe may start from another one, which is then trained first, as a stage of its own.
"""

import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from scm import timesteps
from scm.config.schema import Config, section, to_config
from scm.errors import UserError, require
from scm.objectives.objective import ObjectiveSettings
from scm.runtime import processes
from scm.training.folder import RunFolder
from scm.training.planning import origins
from scm.training.planning import request as requests
from scm.training.planning.request import Request


@dataclass(frozen=True)
class Stage:
    request: Request
    config: Config
    excused: Collection[str]  # keys that need have no effect
    stored: dict[str, Any]  # the settings of the run that it resumes, if any
    earlier: dict[str, Any]  # that run's record
    parent: "Stage | None"  # the stage that it is trained for

    @property
    def folder(self) -> RunFolder:
        return RunFolder(self.config.out)

    @property
    def top(self) -> Path:
        """The folder of the last stage, which is the one that the user asked for."""
        return self.parent.top if self.parent else self.folder.path

    def blamed(self) -> Any:
        return _in_first_stage() if self.parent else nullcontext()


def read(recipe: str, overrides: Mapping[str, Any], excused: Collection[str], anew: bool = False) -> list[Stage]:
    """The last stage first. With `anew`, a recipe is taken as if its folder were empty."""
    stages = [_checked(requests.of(recipe, overrides), excused, None, anew)]
    seen = []
    while source := _source_before(stages[-1]):
        parent = stages[-1]
        require(source not in seen, f"the recipe {parent.request.name} starts from itself")
        seen.append(source)
        recipe, overrides = source
        given = section(parent.request.own, "pretrain").keys()
        users = given - section(dict.fromkeys(parent.excused), "pretrain").keys()
        with _in_first_stage():
            request = requests.of(recipe, overrides, parent.config)
            stages.append(_checked(request, overrides.keys() - users, parent, anew))
    return stages


def time_settings(time: dict[str, Any], objective: ObjectiveSettings) -> dict[str, Any]:
    """The objective's own distribution of t, unless the recipe names one."""
    return time if "name" in time else timesteps.read_spec(objective.default_time) | time


def _checked(request: Request, excused: Collection[str], parent: Stage | None, anew: bool) -> Stage:
    config = to_config(request.values)
    require(config.out.strip(), "out must name a folder")
    require(config.batch >= processes.count(), f"batch={config.batch} is less than one for each process")
    stored, earlier = ({}, {}) if anew and not request.stored else RunFolder(config.out).stored()
    timesteps.build(time_settings(config.time, config.objective), "time.", tokens=256)
    origins.recipe_among(config)
    return Stage(request, config, excused, stored, earlier, parent)


def _source_before(stage: Stage) -> tuple[str, dict[str, Any]] | None:
    """What to train first, with its overrides. A stored run keeps its own, whatever has become of the recipe."""
    recipe = origins.recipe_among(stage.config)
    request = stage.request
    if not recipe or (request.stored and stage.stored):
        return None
    home = origins.home(stage.config)
    if not (request.stored and RunFolder(home).is_run()):
        return recipe, stage.config.pretrain
    passed = {key: value for key, value in request.given.items() if requests.reaches_stored_stage(key)}
    return os.path.join(os.curdir, home), passed | section(request.given, "pretrain")


@contextmanager
def _in_first_stage() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{error} (in the first stage)") from error
