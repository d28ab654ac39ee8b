"""The objectives, by name. None knows of processes, files or logging."""

from collections.abc import Mapping
from typing import Any

from scm.errors import require, unknown
from scm.objectives.continuous import ConsistencyLoss, DistillationLoss
from scm.objectives.ct import CDLoss, CTLoss
from scm.objectives.diffusion import DiffusionLoss
from scm.objectives.ect import ECTLoss
from scm.objectives.flow import FlowLoss, ReflowLoss
from scm.objectives.ict import ICTLoss
from scm.objectives.native import NativeLoss
from scm.objectives.objective import Objective, ObjectiveSettings
from scm.objectives.vsd import VSDLoss
from scm.runtime.settings import imported, parse
from scm.sampling.samplers import SAMPLERS

_VELOCITIES = DiffusionLoss, FlowLoss, NativeLoss, ReflowLoss
_FEW_STEPS = ConsistencyLoss, DistillationLoss, CTLoss, CDLoss, ICTLoss, ECTLoss, VSDLoss
OBJECTIVES: dict[str, type[Objective]] = {cls.Settings.name: cls for cls in (*_VELOCITIES, *_FEW_STEPS)}


def objective_class(name: str) -> type[Objective]:
    if name in OBJECTIVES:
        return OBJECTIVES[name]
    if ":" not in name:
        # Different methods have similar names, so only a near-exact match is suggested.
        raise unknown("objective.name", name, [*OBJECTIVES, "package.module:Class"], min_similarity=0.85)
    cls = imported(name)
    require(isinstance(cls, type) and issubclass(cls, Objective), f"{name} is no subclass of scm.Objective")
    declared = isinstance(cls.Settings, type) and issubclass(cls.Settings, ObjectiveSettings)
    require(declared, f"the Settings of {name} are no subclass of scm.Objective.Settings")
    return cls


def objective_settings(values: Mapping[str, Any]) -> ObjectiveSettings:
    name = str(values.get("name", "sct"))
    settings = parse(objective_class(name).Settings, values, "objective.")
    for sampler in settings.sampler, *settings.other_samplers:
        if sampler not in SAMPLERS:
            raise unknown("sampler", sampler, SAMPLERS)
        fits = settings.second_time or not SAMPLERS[sampler].needs_second_time
        require(fits, f"the sampler '{sampler}' of {name} needs second_time = True")
    return settings
