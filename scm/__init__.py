"""Continuous-time consistency models. Names load on first use, so that `scm --help` does not import torch."""

from importlib import import_module
from typing import Any

_HOMES = {
    "load": "scm.models.loading",
    "wrap": "scm.models.foreign",
    "jvp": "scm.tangent.proof",
    "blockwise": "scm.tangent.blocks",
    "Objective": "scm.objectives.objective",
    "Outcome": "scm.objectives.objective",
    "setting": "scm.runtime.settings",
    "ConsistencyLoss": "scm.objectives.continuous",
    "DiffusionLoss": "scm.objectives.diffusion",
    "Model": "scm.models.model",
    "edit": "scm.models.editing",
    "train": "scm.training.loop",
    "evaluate": "scm.evaluation.examining",
    "UserError": "scm.errors",
}
__all__ = ["timesteps", "trigflow", *_HOMES]


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    if name in __all__:
        return import_module(f"scm.{name}")
    raise AttributeError(f"module 'scm' has no attribute {name!r}")
